#include "formats/weights/safetensors.h"
#include "models/families.h"
#include "runtime/core/fail.h"
#include "runtime/core/hash.h"
#include "runtime/core/log.h"
#include "runtime/core/numbers.h"
#include "runtime/core/storage.h"

namespace lockstep::detail {
namespace {

class Gpt2Architecture final : public Architecture {
 public:
  Gpt2Architecture(const Gpt2Config& config, Json other_options)
      : config_(config), other_options_(std::move(other_options)) {}

  ModelFactory factory() const override { return gpt2(config_); }

  std::string describe() const override {
    return fmt::format("gpt2 of {} layers, width {}, {} heads", config_.layers, config_.width, config_.heads);
  }

  std::string config() const override {
    Json all = other_options_;
    all.update(options());
    return dump(all) + "\n";
  }

  Facts facts() const override { return {{"config_digest", to_hex(hash(dump(options())))}}; }

  Facts defaults(bool pretrained) const override {
    Facts facts{{"clip", 1.0}, {"warmup_fraction", 0.05}};
    const std::int64_t width = config_.width;
    if (pretrained) {
      facts.insert({{"epochs", 3.0}, {"lr", 5e-5}, {"schedule", "linear"}});
    } else {
      const double lr = width <= 256 ? 2e-3 : width <= 768 ? 6e-4 : 2.5e-4;
      facts.insert(
          {{"epochs", width <= 256 ? 3.0 : 1.0}, {"lr", lr}, {"beta2", 0.95}, {"weight_decay", 0.1}});
      if (width > 256)
        facts.insert({{"batch_size", 192}, {"micro_batch", width <= 768 ? 16 : width <= 1024 ? 8 : 4}});
    }
    facts.insert({{"batch_size", 24}, {"micro_batch", 2}});  // for a small data set
    return facts;
  }

  Precision best_precision() const override { return Precision::bf16; }

  void set_dropout(double rate) override {
    config_.embedding_dropout = config_.attention_dropout = config_.residual_dropout = rate;
  }

  void set_cached_positions(std::int64_t positions) override { config_.cached_positions = positions; }

  Objective objective() const override { return Objective::causal_lm; }

  DataOptions data_options() const override {
    return {
        .objective = Objective::causal_lm, .seq_len = config_.positions, .vocabulary = config_.vocabulary};
  }

  void check_inputs(const Dataset& data, const std::string& name) const override {
    require_tokens(data, name, "GPT-2");
  }

  Tensors translate(Tensors tensors, const std::string& origin) override {
    Tensors named;
    for (auto& [key, tensor] : tensors) {
      std::string name = without_wrappers(key);
      if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;  // stored masks
      for (const char* part : {"wte.", "wpe.", "h.", "ln_f."}) {
        if (name.starts_with(part)) name.insert(0, "transformer.");
      }
      if (!named.emplace(name, tensor).second) named.emplace(key + " (again)", tensor);
    }
    if (config_.tied) merge_tied(named, "transformer.wte.weight", "lm_head.weight", origin);

    // nanoGPT and minGPT keep the blocks' matrices as [out, in]. The square ones cannot show it, so the first
    // decides.
    const auto first = named.find("transformer.h.0.attn.c_attn.weight");
    if (first != named.end() && first->second.shape() == Shape{3 * config_.width, config_.width})
      file_is_transposed_ = true;
    if (!file_is_transposed_) return named;
    for (auto& [name, tensor] : named) {
      if (name.starts_with("transformer.h.") && tensor.shape().size() == 2) tensor = host_transposed(tensor);
    }
    return named;
  }

  std::string first_tensor() const override { return "transformer.wte.weight"; }

  // nanoGPT pads the vocabulary to a multiple of 64, and by default has no biases.
  void take_sizes(Tensors& weights) override {
    if (const auto table = weights.find(first_tensor());
        table != weights.end() &&
        table->second.shape() == Shape{round_up<std::int64_t>(config_.vocabulary, 64), config_.width})
      config_.vocabulary = table->second.shape()[0];
    if (std::ranges::any_of(weights, [](const auto& entry) { return entry.first.ends_with(".bias"); }))
      return;
    Tensors zeros;
    for (const auto& [name, tensor] : weights) {
      if ((name.starts_with("transformer.h.") || name.starts_with("transformer.ln_f.")) &&
          !tensor.shape().empty())
        zeros[name.substr(0, name.rfind('.')) + ".bias"] = Tensor::zeros(DType::f32, {tensor.shape().back()});
    }
    if (!zeros.empty()) log::info("the weights have no biases, so these start at 0");
    weights.merge(zeros);
  }

 private:
  Json options() const {
    const Gpt2Config& c = config_;
    return {{"model_type", "gpt2"},
            {"architectures", {"GPT2LMHeadModel"}},
            {"dtype", "float32"},
            {"vocab_size", c.vocabulary},
            {"n_positions", c.positions},
            {"n_embd", c.width},
            {"n_layer", c.layers},
            {"n_head", c.heads},
            {"n_inner", c.inner_width != 0 ? Json(c.inner_width) : Json()},
            {"activation_function", name_of(c.activation)},
            {"embd_pdrop", c.embedding_dropout},
            {"attn_pdrop", c.attention_dropout},
            {"resid_pdrop", c.residual_dropout},
            {"layer_norm_epsilon", c.norm_eps},
            {"initializer_range", c.initial_deviation},
            {"scale_attn_weights", c.scale_by_head_size},
            {"scale_attn_by_inverse_layer_idx", c.scale_by_layer},
            {"tie_word_embeddings", c.tied}};
  }

  Gpt2Config config_;
  Json other_options_;
  bool file_is_transposed_ = false;  // kept, since an optimizer's state may lack the first matrix
};

std::unique_ptr<Architecture> gpt2_preset(const Gpt2Config& config) {
  // Left out, these would be 50256 whatever the vocabulary.
  const Json end_of_text =
      config.vocabulary == Gpt2Config().vocabulary ? Json(config.vocabulary - 1) : Json();
  return std::make_unique<Gpt2Architecture>(
      config, Json{{"bos_token_id", end_of_text}, {"eos_token_id", end_of_text}});
}

std::unique_ptr<Architecture> read_gpt2(const ConfigFile& file) {
  file.architecture({"GPT2LMHeadModel", "GPT2Model"});
  Gpt2Config c;
  c.vocabulary = file.size("vocab_size", c.vocabulary);
  c.positions = file.size(file.any_of({"n_positions", "max_position_embeddings"}), c.positions);
  c.width = file.size(file.any_of({"n_embd", "hidden_size"}), c.width);
  c.layers = file.size(file.any_of({"n_layer", "num_hidden_layers"}), c.layers, ConfigFile::kMaxLayers);
  c.heads = file.size(file.any_of({"n_head", "num_attention_heads"}), c.heads);
  c.inner_width = file.size("n_inner", c.inner_width);
  c.activation = file.activation("activation_function", c.activation);
  c.embedding_dropout = file.fraction("embd_pdrop", c.embedding_dropout);
  c.attention_dropout = file.fraction("attn_pdrop", c.attention_dropout);
  c.residual_dropout = file.fraction("resid_pdrop", c.residual_dropout);
  c.norm_eps = file.positive("layer_norm_epsilon", c.norm_eps);
  c.initial_deviation = file.positive("initializer_range", c.initial_deviation);
  c.scale_by_head_size = file.flag("scale_attn_weights", c.scale_by_head_size);
  c.scale_by_layer = file.flag("scale_attn_by_inverse_layer_idx", c.scale_by_layer);
  c.tied = file.flag("tie_word_embeddings", c.tied);
  check_heads(file, c.width, c.heads);
  return std::make_unique<Gpt2Architecture>(c, file.lasting_options());
}

}  // namespace

Family gpt2_family() {
  constexpr const char* kTokenizer = "openai-community/gpt2";
  static constexpr Gpt2Config kMini{.vocabulary = 256,
                                    .positions = 256,
                                    .width = 256,
                                    .layers = 4,
                                    .heads = 4,
                                    .embedding_dropout = 0,
                                    .attention_dropout = 0,
                                    .residual_dropout = 0};
  return {
      "gpt2",
      read_gpt2,
      {{"gpt-mini", [] { return gpt2_preset(kMini); }, "bytes"},
       {"gpt2", [] { return gpt2_preset({}); }, kTokenizer},
       {"gpt2-medium", [] { return gpt2_preset({.width = 1024, .layers = 24, .heads = 16}); }, kTokenizer},
       {"gpt2-large", [] { return gpt2_preset({.width = 1280, .layers = 36, .heads = 20}); }, kTokenizer},
       {"gpt2-xl", [] { return gpt2_preset({.width = 1600, .layers = 48, .heads = 25}); }, kTokenizer}}};
}

}  // namespace lockstep::detail
