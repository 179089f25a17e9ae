#include <fmt/core.h>

#include <filesystem>
#include <tuple>

#include "lockstep/weights.h"
#include "runtime/core/json.h"
#include "runtime/core/numbers.h"
#include "tests/cuda_sim/control.h"
#include "tests/support/backend.h"
#include "tests/support/image_models.h"
#include "tests/support/models.h"
#include "tests/support/text_models.h"

// The simulator's arithmetic is the same on every machine, so its results can be pinned.
namespace lockstep::test {
namespace {

RunRecipe write_run(const std::string& model, const TempFolder& folder) {
  // Three micro-batches, with each model's own dropout, on data that no library decodes.
  RunRecipe recipe{.model = folder / "model",
                   .data = "synthetic",
                   .batch_size = 6,
                   .micro_batch = 2,
                   .steps = 2,
                   .clip = 0.5};
  recipe.warmup_steps = 0;
  if (model == "mlp") {
    recipe.optimizer = "sgd";
    recipe.momentum = 0.9;
  }
  if (model == "mlp" || model == "cnn") {
    recipe.model = model;
    recipe.data = folder / "data.safetensors";
    save_safetensors(*recipe.data,
                     {{"inputs", Tensor({6, 1, 12, 12}, random_floats(std::int64_t{6} * 12 * 12, 1))},
                      {"labels", Tensor({6}, std::vector<std::int64_t>{0, 1, 2, 0, 1, 2})}});
  } else if (model == "resnet") {
    write_image_run(folder);
    recipe.augment = true;
  } else if (model == "gpt2") {
    write_small_gpt2(folder / "model");
  } else if (model.starts_with("qwen3")) {
    write_small_llama(folder / "model", "qwen3");
    if (model == "qwen3_lora") recipe.lora_rank = 2;
  } else {
    write_small_bert(folder / "model");
    write_bytes(folder / "data.csv", reviews(12));
    recipe.data = folder / "data.csv";
    recipe.task = model == "bert_classifier" ? "classify" : "masked-lm";
  }
  return recipe;
}

class Fingerprints : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(Fingerprints, StayUntilTheNumericsVersionIsRaised) {
  const auto& [model, precision] = GetParam();
  if ((model == "cnn" || model == "resnet") && precision != "portable" && !has_convolutions())
    GTEST_SKIP() << "this build has no cuDNN";
  cuda_sim::reset({.arch = {precision == "fp16" ? 75 : 90}});
  const TempFolder folder;
  TrainOptions options{write_run(model, folder), {"cuda:0"}, folder / "run"};
  options.recipe.precision = precision;
  const std::string found = train(options).fingerprint;

  const std::string pinned = test_data(fmt::format("fingerprints/{}.json", detail::kNumericsVersion));
  ASSERT_TRUE(std::filesystem::exists(pinned))
      << "write " << pinned << " with this under " << model << " and " << precision << ": " << found;
  EXPECT_EQ(detail::Json::parse(read_bytes(pinned)).at(model).at(precision), found)
      << "the bits of training have changed: undo that, or raise kNumericsVersion and say so in CHANGELOG.md";
  if (precision != "portable") return;
  EXPECT_EQ(train({options.recipe, {"cpu:2"}, folder / "on-cpus"}).fingerprint, found);
}

INSTANTIATE_TEST_SUITE_P(Each, Fingerprints,
                         testing::Combine(testing::Values("mlp", "cnn", "resnet", "gpt2", "bert_classifier",
                                                          "bert_masked", "qwen3", "qwen3_lora"),
                                          testing::Values("portable", "fp32", "tf32", "bf16", "fp16")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

}  // namespace
}  // namespace lockstep::test
