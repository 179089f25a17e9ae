#include <tuple>

#include "tests/support/backend.h"
#include "tests/support/text_models.h"

namespace lockstep::test {
namespace {

class TransformerPromise : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const auto& [model, precision] = GetParam();
    const std::string type = model.substr(0, model.find('_'));
    const std::string task = type == "classifier" ? "classify" : type == "masked" ? "masked-lm" : "causal-lm";
    if ((precision == "bf16" || precision == "tf32") && !has_bf16())
      GTEST_SKIP() << "the card has no " << precision;
    if (precision == "fp16") prefer_sm_75();
    if (task != "causal-lm") {
      write_small_bert(folder / "model");
    } else {
      type == "gpt2" ? write_small_gpt2(folder / "model") : write_small_llama(folder / "model", type);
    }
    // An epoch's last batch is short, and so is the last sample. Dropout is on by the models' own defaults.
    write_bytes(folder / "data.csv", reviews(task == "classify" ? 11 : 21));
    recipe = {.model = folder / "model",
              .data = folder / "data.csv",
              .batch_size = 8,
              .micro_batch = 2,
              .steps = 3,
              .lr = 0.01,
              .clip = 0.5,
              .task = task,
              .precision = precision};
    if (task == "masked-lm") recipe.seq_len = 18;
    if (!model.ends_with("_lora")) return;
    RunRecipe base = recipe;
    base.steps = 1;
    recipe.model = train({base, hardware(1), folder / "base"}).folder;
    recipe.lora_rank = 2;
    recipe.lora_dropout = 0.1;
  }

  std::string bytes_after(const TrainOptions& options) const {
    return read_bytes(train(options).folder + "/model.safetensors");
  }

  TempFolder folder;
  RunRecipe recipe;
};

TEST_P(TransformerPromise, HoldsOverDevicesAResumeAndShortMemory) {
  const std::string expected = bytes_after({recipe, hardware(1), folder / "one"});
  EXPECT_TRUE(bytes_after({recipe, hardware(2), folder / "two"}) == expected);

  train({recipe, hardware(3), folder / "resumed", false, 1});
  EXPECT_TRUE(bytes_after({{}, hardware(2), folder / "resumed", true}) == expected);

  Hardware tight = hardware(3);
  tight.placement.memory_limit = 1;
  tight.placement.memory_limit = plan_training(recipe, tight).devices[0].total();
  const RunSummary capped = train({recipe, tight, folder / "capped"});
  EXPECT_EQ(capped.placement.at("recompute"), Fact(true));
  EXPECT_EQ(capped.devices[0].peak_bytes, capped.devices[0].planned_bytes);
  EXPECT_TRUE(read_bytes(folder / "capped/model.safetensors") == expected);

  recipe.dropout = 0;
  EXPECT_FALSE(bytes_after({recipe, hardware(1), folder / "plain"}) == expected);
}

std::string name_of_case(const testing::TestParamInfo<TransformerPromise::ParamType>& test) {
  return std::get<0>(test.param) + "_" + std::get<1>(test.param);
}

INSTANTIATE_TEST_SUITE_P(Tasks, TransformerPromise,
                         testing::Combine(testing::Values("gpt2", "classifier", "masked", "llama"),
                                          testing::Values("fp32", "tf32", "bf16", "fp16")),
                         name_of_case);

INSTANTIATE_TEST_SUITE_P(Variants, TransformerPromise,
                         testing::Values(std::tuple{"qwen2", "portable"}, std::tuple{"qwen3", "bf16"},
                                         std::tuple{"llama_lora", "bf16"}, std::tuple{"qwen2_lora", "fp16"},
                                         std::tuple{"qwen3_lora", "fp32"}, std::tuple{"gpt2_lora", "fp32"},
                                         std::tuple{"classifier_lora", "fp32"}),
                         name_of_case);

}  // namespace
}  // namespace lockstep::test
