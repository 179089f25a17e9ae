#include <filesystem>

#include "lockstep/diagnostics.h"
#include "lockstep/weights.h"
#include "runtime/core/json.h"
#include "tests/support/backend.h"
#include "tests/support/compare.h"
#include "tests/support/text_models.h"

namespace lockstep::test {
namespace {

class LoraRun : public testing::Test {
 protected:
  LoraRun() {
    std::filesystem::copy(test_data("transformers/qwen2"), folder / "base");
    recipe.lora_rank = 2;
    recipe.lora_targets = "q_proj,mlp.down_proj";
  }

  Tensor logits_of(const std::string& model) const {
    return predict({.model = folder / model, .data = recipe.data}, hardware(1)).logits;
  }
  detail::Json json_in(const std::string& file) const {
    return detail::Json::parse(read_bytes(folder / file));
  }
  std::string resume_error() const {
    return error_of([&] { train({{}, hardware(1), folder / "run", true}); });
  }

  TempFolder folder;
  RunRecipe recipe{.model = folder / "base",
                   .data = test_data("transformers/qwen2-data.safetensors"),
                   .batch_size = 2,
                   .steps = 2,
                   .lr = 0.1,
                   .precision = "fp32"};
};

TEST_F(LoraRun, LeavesAMergedModelAndAdaptersThatAllPredictAlike) {
  recipe.eval_split = 0.2;
  recipe.keep_best = true;
  const RunSummary summary = train({recipe, hardware(2), folder / "run"});
  EXPECT_EQ(summary.fingerprint,
            fingerprint(load_safetensors(folder / "run/adapter/adapter_model.safetensors")));
  const detail::Json config = json_in("run/adapter/adapter_config.json");
  EXPECT_EQ(config["base_model_name_or_path"], folder / "base");
  EXPECT_EQ(config["lora_alpha"], 4);
  EXPECT_EQ(config["target_modules"].size(), 4);
  EXPECT_EQ(json_in("run/checkpoint-2/manifest.json")["format_version"], 2);
  EXPECT_THAT(names_in(folder / "run/checkpoint-2"), testing::Not(testing::Contains("model.safetensors")));

  const Tensor merged = logits_of("run");
  EXPECT_GT(distance(merged, logits_of("base")), 1e-2);
  for (const char* adapter : {"run/adapter", "run/checkpoint-2", "run/best"})
    EXPECT_EQ(distance(logits_of(adapter), merged), 0) << adapter;
  EXPECT_TRUE(all_passed(replay(folder / "run", {}, hardware(1))));

  train({{.steps = 3}, hardware(1), folder / "run", true});
  EXPECT_EQ(summary.fingerprint,
            fingerprint(load_safetensors(folder / "run/final-2/adapter/adapter_model.safetensors")));
}

TEST_F(LoraRun, ResumesOnItsBaseWhereverThatLiesAndOnNoOther) {
  const std::string unbroken = train({recipe, hardware(1), folder / "unbroken"}).fingerprint;
  train({recipe, hardware(1), folder / "run", false, 1});
  std::filesystem::rename(folder / "base", folder / "moved");
  EXPECT_THAT(resume_error(), Mentions({"a LoRA checkpoint leaves them out", folder / "base", "`model`"}));

  std::filesystem::copy(folder / "moved", folder / "base");
  flip_byte(folder / "base/model.safetensors",
            std::filesystem::file_size(folder / "base/model.safetensors") - 4);
  EXPECT_THAT(resume_error(), Mentions({"have changed"}));
  EXPECT_THAT(error_of([&] { logits_of("run/checkpoint-1"); }), Mentions({"another base", "`weights`"}));
  EXPECT_EQ(train({{.model = folder / "moved"}, hardware(2), folder / "run", true}).fingerprint, unbroken);
}

TEST_F(LoraRun, RefusesWhatCannotWork) {
  const auto refusal = [&](const std::function<void(RunRecipe&)>& change) {
    RunRecipe changed = recipe;
    change(changed);
    return error_of([&] { train({changed, hardware(1), folder / "run"}); });
  };
  EXPECT_THAT(refusal([](RunRecipe& r) { r.lora_rank.reset(); }), Mentions({"need `lora_rank`"}));
  EXPECT_THAT(refusal([](RunRecipe& r) { r.lora_targets = "q_proj,query"; }),
              Mentions({"'query'", "down_proj, gate_proj"}));
  EXPECT_THAT(refusal([](RunRecipe& r) { r.lora_dropout = 1; }), Mentions({"`lora_dropout`"}));
  EXPECT_THAT(refusal([](RunRecipe& r) { r.freeze = "model.norm"; }), Mentions({"`freeze` and `lora_rank`"}));
  EXPECT_THAT(refusal([](RunRecipe& r) { r.model = "mlp"; }), Mentions({"for the transformers"}));
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
  write_bytes(folder / "run/adapter/notes.txt", "mine");
  EXPECT_THAT(refusal([](RunRecipe&) {}), Mentions({"holds adapter"}));
}

TEST(PeftAdapter, MergesToItsLogitsUnlessItIsAnotherKind) {
  for (const std::string name : {"gpt2", "bert_classifier"}) {
    const TempFolder folder;
    const std::string base = test_data("transformers/" + name), path = folder / "adapter_config.json";
    std::filesystem::copy(base + "_lora", folder.path());
    detail::Json config = detail::Json::parse(read_bytes(path));
    config["base_model_name_or_path"] = base;
    write_bytes(path, config.dump());
    const RunRecipe recipe{.model = folder.path(), .data = base + "-data.safetensors"};
    const Tensor expected = load_safetensors(base + "_lora-expected.safetensors").at("logits");
    EXPECT_LT(distance(predict(recipe, hardware(1)).logits, expected), 1e-5) << name;
    config["use_dora"] = true;
    write_bytes(path, config.dump());
    EXPECT_THAT(error_of([&] { predict(recipe, hardware(1)); }), Mentions({"use_dora true"}));
  }
}

}  // namespace
}  // namespace lockstep::test
