#include <filesystem>

#include "lockstep/weights.h"
#include "runtime/core/json.h"
#include "runtime/core/storage.h"
#include "tests/support/fuzz.h"
#include "tests/support/models.h"
#include "training/model_source.h"

namespace lockstep::test {
namespace {

using detail::Json;

class ModelFiles : public FuzzTest {
 protected:
  void start_from(const std::string& model) {
    config = Json::parse(read_bytes(test_data("transformers/" + model + "/config.json")));
    original = load_safetensors(test_data("transformers/" + model + "/model.safetensors"));
    write_bytes(folder / "config.json", config.dump());
  }

  /// What an engine holds after loading the folder.
  Tensors loaded(std::optional<std::uint64_t> seed = std::nullopt) const {
    const detail::ModelSource model(RunRecipe{.model = folder.path()});
    DataParallel engine(connect("cpu:1"), model.architecture().factory());
    model.load_into(engine, seed);
    return engine.weights();
  }

  void expect_loads_as_original(const Tensors& file) const {
    save_safetensors(folder / "model.safetensors", file);
    EXPECT_EQ(fingerprint(loaded()), fingerprint(original));
  }

  std::string refusal_of(const Tensors& file) const {
    save_safetensors(folder / "model.safetensors", file);
    return error_of([&] { loaded(); });
  }

  Tensors renamed(const std::string& from, const std::string& to) const {
    Tensors tensors;
    for (const auto& [key, tensor] : original) {
      std::string name = key;
      if (const std::size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
      tensors[name] = tensor;
    }
    return tensors;
  }

  /// Returns the index.
  std::string write_shards() const {
    Tensors shards[2];
    Json index{{"metadata", {{"total_size", 26000}, {"note", std::string(400, 'n')}}}};
    for (const auto& [name, tensor] : original) {
      shards[name.size() % 2][name] = tensor;
      index["weight_map"][name] = "model-" + std::to_string(name.size() % 2) + ".safetensors";
    }
    for (const int i : {0, 1})
      save_safetensors(folder / "model-" + std::to_string(i) + ".safetensors", shards[i]);
    write_bytes(folder / "model.safetensors.index.json", index.dump());
    return index.dump();
  }

  Json config;
  Tensors original;
};

TEST_F(ModelFiles, OfGpt2LoadUnderEveryUsualNaming) {
  start_from("gpt2");
  expect_loads_as_original(renamed("", "module._orig_mod."));
  Tensors old = renamed("transformer.", "");
  old["h.0.attn.bias"] = Tensor::zeros(DType::u8, {1, 1, 40, 40});
  old["h.1.attn.masked_bias"] = Tensor::zeros(DType::f32, {});
  old["lm_head.weight"] = old.at("wte.weight");
  expect_loads_as_original(old);
  expect_loads_as_original(renamed("transformer.wte", "lm_head"));

  Tensors as_linear_layers = original;
  for (auto& [name, tensor] : as_linear_layers) {
    if (!name.starts_with("transformer.h.") || tensor.shape().size() != 2) continue;
    const std::int64_t rows = tensor.shape()[0], columns = tensor.shape()[1];
    std::vector<float> turned(rows * columns);
    for (std::int64_t i = 0; i < rows * columns; ++i)
      turned[i] = tensor.values<float>()[i % rows * columns + i / rows];
    tensor = Tensor({columns, rows}, turned);
  }
  expect_loads_as_original(as_linear_layers);

  old["lm_head.weight"] = Tensor::zeros(DType::f32, {139, 16});
  EXPECT_THAT(refusal_of(old), Mentions({"lm_head.weight differ", "ties"}));
}

TEST_F(ModelFiles, OfBertLoadUnderTheOldNamesAndWithOtherHeads) {
  start_from("bert_masked");
  expect_loads_as_original(renamed("LayerNorm.weight", "LayerNorm.gamma"));
  expect_loads_as_original(renamed("bert.", ""));
  Tensors pretraining = renamed("LayerNorm.bias", "LayerNorm.beta");
  pretraining["bert.embeddings.position_ids"] = Tensor::zeros(DType::i64, {1, 40});
  pretraining["cls.seq_relationship.bias"] = Tensor::zeros(DType::f32, {2});
  pretraining["cls.predictions.decoder.bias"] = original.at("cls.predictions.bias");
  const CapturedLog log;
  expect_loads_as_original(pretraining);
  EXPECT_THAT(log.text(), Mentions({"not used", "cls.seq_relationship.bias"}));
}

TEST_F(ModelFiles, MayLackAHeadOnlyForTrainingAndNeverPartOfTheBody) {
  start_from("bert_classifier");
  Tensors file = original;
  file.erase("classifier.weight");
  file.erase("classifier.bias");
  EXPECT_THAT(refusal_of(file), Mentions({"no trained head", "classifier.weight"}));
  const CapturedLog log;
  EXPECT_EQ(floats_of(loaded(1).at("bert.pooler.dense.bias")),
            floats_of(original.at("bert.pooler.dense.bias")));
  EXPECT_NE(fingerprint(loaded(1)), fingerprint(loaded(2)));
  EXPECT_THAT(log.text(), Mentions({"a new head", "classifier.weight, classifier.bias"}));

  file = renamed("layer.1.output.dense.bias", "layer.2.output.dense.bias");
  file["bert.embeddings.LayerNorm.bias"] = Tensor::zeros(DType::f32, {17});
  EXPECT_THAT(refusal_of(file),
              Mentions({"missing: bert.encoder.layer.1.output.dense.bias",
                        "unexpected: 'bert.encoder.layer.2.output.dense.bias'", "is [17], not [16]"}));
}

TEST_F(ModelFiles, InBf16AreWidened) {
  start_from("gpt2");
  Tensors halves;
  for (auto& [name, tensor] : original) {
    std::vector<BFloat16> bits;
    for (const float x : floats_of(tensor))
      bits.push_back({static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(x) >> 16)});
    tensor = detail::host_floats(halves[name] = Tensor(tensor.shape(), bits));
  }
  expect_loads_as_original(halves);
}

TEST_F(ModelFiles, InShardsLoadWholeOrNotAtAll) {
  start_from("gpt2");
  write_shards();
  EXPECT_EQ(fingerprint(loaded()), fingerprint(original));
  std::filesystem::remove(folder / "model-1.safetensors");
  EXPECT_THAT(error_of([&] { loaded(); }), Mentions({"model-1.safetensors is missing"}));
  write_bytes(folder / "model.safetensors.index.json", R"({"weight_map": {"a": "../model.safetensors"}})");
  EXPECT_THAT(error_of([&] { loaded(); }), Mentions({"'../model.safetensors'", "beside it"}));
  std::filesystem::remove(folder / "model.safetensors.index.json");
  EXPECT_THAT(error_of([&] { loaded(); }), Mentions({"no model.safetensors"}));
}

TEST_F(ModelFiles, OfPyTorchLoadWholeOrInShardsUnlessThereAreSafetensors) {
  start_from("gpt2");
  std::filesystem::copy(test_data("torch/shards"), folder.path());
  EXPECT_EQ(fingerprint(loaded()), fingerprint(original));
  std::filesystem::copy(test_data("torch/same/bare-legacy.bin"), folder / "pytorch_model.bin");
  EXPECT_EQ(fingerprint(read_weights(folder.path())),
            fingerprint(read_weights(test_data("torch/twin.safetensors"))));
  expect_loads_as_original(original);
}

TEST_F(ModelFiles, OfAModelThatAnotherModuleHeldLoadWithoutItsPrefix) {
  start_from("bert_classifier");
  expect_loads_as_original(renamed("", "model._orig_mod.net."));
}

TEST_F(ModelFiles, OfLlamaLoadWithoutTheirPrefixAndWithStoredFrequencies) {
  start_from("qwen2");
  Tensors bare = renamed("model.", "");
  bare["layers.0.self_attn.rotary_emb.inv_freq"] = Tensor::zeros(DType::f32, {3});
  expect_loads_as_original(bare);
}

TEST_F(ModelFiles, WithAnOptionThatIsNotSupportedAreRefusedByName) {
  const auto refusal_with = [&](const std::string& model, const char* key, const Json& value) {
    start_from(model);
    config[key] = value;
    return error_of([&] { detail::parse_config(config.dump(), "config.json"); });
  };
  EXPECT_THAT(refusal_with("gpt2", "model_type", "gemma"), Mentions({"config.json", "'gemma'", "'gpt2'"}));
  EXPECT_THAT(refusal_with("gpt2", "architectures", {"GPT2DoubleHeadsModel"}),
              Mentions({"GPT2DoubleHeadsModel"}));
  EXPECT_THAT(refusal_with("gpt2", "activation_function", "silu"), Mentions({"activation_function 'silu'"}));
  EXPECT_THAT(refusal_with("gpt2", "add_cross_attention", true), Mentions({"add_cross_attention"}));
  EXPECT_THAT(refusal_with("gpt2", "pruned_heads", {{"0", {1}}}), Mentions({"pruned_heads"}));
  EXPECT_THAT(refusal_with("gpt2", "n_head", 3), Mentions({"width of 16", "3 equal heads"}));
  EXPECT_THAT(refusal_with("gpt2", "n_layer", 1e6), Mentions({"n_layer", "1 to 1000"}));
  EXPECT_THAT(refusal_with("llama", "rope_scaling", {{"type", "yarn"}}),
              Mentions({"rope_scaling", "'yarn'"}));
  EXPECT_THAT(refusal_with("llama", "rope_scaling", {{"rope_type", "llama3"}}),
              Mentions({"factor is missing"}));
  EXPECT_THAT(refusal_with("llama", "hidden_act", "gelu"), Mentions({"hidden_act 'gelu'"}));
  EXPECT_THAT(refusal_with("llama", "num_key_value_heads", 3), Mentions({"num_key_value_heads 3"}));
  EXPECT_THAT(refusal_with("llama", "head_dim", 7), Mentions({"even head_dim"}));
  EXPECT_THAT(refusal_with("qwen2", "use_sliding_window", true), Mentions({"use_sliding_window"}));
  EXPECT_THAT(refusal_with("qwen3", "layer_types", {"sliding_attention"}), Mentions({"'sliding_attention'"}));
  EXPECT_THAT(refusal_with("qwen3", "architectures", {"Qwen3ForSequenceClassification"}),
              Mentions({"Qwen3ForSequenceClassification"}));
  EXPECT_THAT(refusal_with("bert_masked", "position_embedding_type", "relative_key"),
              Mentions({"'relative_key'"}));
  EXPECT_THAT(error_of([] { detail::parse_config(R"({"architecture": "resnet50d"})", "c"); }),
              Mentions({"'resnet50d'"}));
  EXPECT_THAT(error_of([] {
                detail::parse_config(R"({"architecture": "resnet50", "model_args": {"cardinality": 2}})",
                                     "c");
              }),
              Mentions({"'cardinality'"}));
  EXPECT_THAT(refusal_with("bert_masked", "is_decoder", true), Mentions({"is_decoder"}));
  EXPECT_THAT(refusal_with("bert_classifier", "problem_type", "regression"), Mentions({"'regression'"}));
  EXPECT_THAT(refusal_with("bert_classifier", "id2label", {{"1", "yes"}}), Mentions({"id2label", "label 0"}));
}

TEST_F(ModelFiles, AreFuzzed) {
  for (const char* model : {"transformers/gpt2", "transformers/bert_classifier", "convolutions/basic", ""}) {
    // The last is the one before it, as we write it for timm.
    config = Json::parse(*model != 0 ? read_bytes(test_data(model) + "/config.json")
                                     : detail::parse_config(config.dump(), "")->config());
    fuzz(
        "config.json", [&] { return mutated(config.dump()); },
        [&](const std::string& path) {
          const std::string written = detail::parse_config(read_bytes(path), path)->config();
          EXPECT_EQ(detail::parse_config(written, path)->config(), written);
        },
        500);
  }
  start_from("gpt2");
  const std::string index = write_shards();
  fuzz(
      "model.safetensors.index.json", [&] { return mutated(index); },
      [](const std::string& path) { read_weights(path); }, 500);
}

}  // namespace
}  // namespace lockstep::test
