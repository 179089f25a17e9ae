#include "formats/weights/adapter.h"
#include "lockstep/weights.h"
#include "runtime/core/json.h"
#include "tests/support/backend.h"
#include "tests/support/compare.h"
#include "tests/support/files.h"
#include "training/model_source.h"

// The references come from tests/reference/make_transformers.py.

namespace lockstep::test {
namespace {

class LikeTransformers : public testing::TestWithParam<std::string> {
 protected:
  struct Results {
    Tensor logits;
    Tensors gradients, change;
    std::vector<float> losses;
  };

  Results compute(Precision precision) const {
    const detail::ModelSource model(RunRecipe{.model = path});
    DataOptions options = model.data_options({});
    options.objective = model.architecture().objective();
    const Tensors arrays = load_safetensors(path + "-data.safetensors");
    const auto data = array_dataset(arrays, path, options);
    Recipe recipe{.micro_batch = 3, .optimizer = Sgd{0.02, 0.9}, .precision = precision};
    if (own != path) {
      recipe.lora = {.rank = 3, .alpha = 5, .trained_whole = model.architecture().trained_whole()};
      recipe.lora.targets = detail::Json::parse(read_bytes(own + "/adapter_config.json"))["target_modules"];
    }
    DataParallel engine(devices(2), model.architecture().factory(), recipe);
    model.load_into(engine, std::nullopt);
    if (own != path) {
      Tensors weights = engine.weights();
      for (const auto& [name, tensor] : load_safetensors(own + "/" + detail::kAdapterName))
        weights.at(name.substr(std::string(detail::kAdapterPrefix).size())) = tensor;
      engine.load_weights(weights);
    }

    Results results;
    const std::int64_t rows = expected.at("logits").shape()[0];
    results.logits = engine.predict(Loader(data, {.batch_size = rows, .shuffle = false}).batch(0));
    if (const Shape shape = results.logits.shape(); shape.size() == 3 && arrays.contains("attention_mask")) {
      const auto mask = arrays.at("attention_mask").values<std::int32_t>();
      for (std::int64_t i = 0; i < results.logits.numel(); ++i)
        results.logits.values<float>()[i] *= static_cast<float>(mask[i / shape[2]]);
    }
    const Tensors initial = engine.weights();
    const Loader loader(data, {.batch_size = 6, .shuffle = false});
    for (int step = 0; step < 10; ++step) {
      results.losses.push_back(engine.step(loader.batch(step)).loss);
      if (step == 0) results.gradients = optimizer_state_of(engine);  // momentum starts as the gradient
    }
    results.change = engine.weights();
    for (const auto& [name, tensor] : results.change) {
      for (std::int64_t i = 0; i < tensor.numel(); ++i)
        tensor.values<float>()[i] -= initial.at(name).values<float>()[i];
    }
    return results;
  }

  /// Each error as a multiple of autocast's.
  void expect_near_autocast(const Results& results, double most) const {
    const auto check = [&](const std::string& part, double error) {
      const double ratio = error / floats_of(expected.at("autocast_error/" + part))[0];
      RecordProperty(part + "_error_over_autocast", testing::PrintToString(ratio));
      EXPECT_LE(ratio, most) << part;
    };
    check("logits", distance(results.logits, expected.at("logits")));
    check("gradient", distance(results.gradients, part_of(expected, "gradient"), ".momentum_buffer"));
    check("change", distance(results.change, part_of(expected, "change")));
  }

  std::string own = test_data("transformers/" + GetParam());
  std::string path = own.substr(0, own.size() - (own.ends_with("_lora") ? 5 : 0));  // of the base
  Tensors expected = load_safetensors(own + "-expected.safetensors");
};

TEST_P(LikeTransformers, InFp32AndPortable) {
  for (const Precision precision : {Precision::fp32, Precision::portable}) {
    const Results results = compute(precision);
    EXPECT_LE(distance(results.logits, expected.at("logits")), 1e-5);
    EXPECT_THAT(results.losses,
                testing::Pointwise(testing::FloatNear(1e-4F), floats_of(expected.at("losses"))));
    expect_close(results.gradients, part_of(expected, "gradient"), 1e-4, ".momentum_buffer");
    // Of the change, which is a harder test than of the weights.
    expect_close(results.change, part_of(expected, "change"), 1e-4);
    for (const auto& [name, change] : results.change) {
      if (expected.contains("change/" + name)) continue;
      EXPECT_THAT(floats_of(change), testing::Each(0.0F)) << name << " is frozen";
    }
  }
}

TEST_P(LikeTransformers, InBf16WithinTwiceTheErrorOfAutocast) {
  if (!has_bf16()) GTEST_SKIP() << "the card has no bf16";
  const Results results = compute(Precision::bf16);
  expect_near_autocast(results, 2);
  EXPECT_GT(distance(results.logits, expected.at("logits")), 1e-4) << "it did not compute in bf16";
}

// The reference's autocast is to bf16, which has three bits less.
TEST_P(LikeTransformers, InFp16WithinTwiceAnEighthOfThat) {
  prefer_sm_75();
  const Results results = compute(Precision::fp16);
  expect_near_autocast(results, 2.0 / 8);
  EXPECT_GT(distance(results.logits, expected.at("logits")), 1e-5) << "it did not compute in fp16";
}

TEST_P(LikeTransformers, InTf32BetterThanInBf16) {
  if (!has_bf16()) GTEST_SKIP() << "the card has no tf32";
  expect_near_autocast(compute(Precision::tf32), 0.5);
}

INSTANTIATE_TEST_SUITE_P(Tiny, LikeTransformers,
                         testing::Values("gpt2", "gpt2_unusual", "bert_classifier", "bert_masked", "llama",
                                         "qwen2", "qwen3", "llama_lora", "qwen2_lora", "qwen3_lora",
                                         "gpt2_lora", "bert_classifier_lora"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace lockstep::test
