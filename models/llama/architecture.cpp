#include "formats/weights/safetensors.h"
#include "models/families.h"
#include "runtime/core/fail.h"
#include "runtime/core/hash.h"
#include "runtime/device/transformer_kernels.h"

namespace lockstep::detail {
namespace {

/// The three types differ in their names, their biases and their norms.
struct LlamaType {
  std::string model_type, class_prefix;
};

class LlamaArchitecture final : public Architecture {
 public:
  LlamaArchitecture(LlamaType type, const LlamaConfig& config, Json other_options)
      : type_(std::move(type)), config_(config), other_options_(std::move(other_options)) {}

  ModelFactory factory() const override { return llama(config_); }

  std::string describe() const override {
    return fmt::format("{} of {} layers, width {}, {} heads", type_.model_type, config_.layers, config_.width,
                       config_.heads);
  }

  std::string config() const override {
    Json all = other_options_;
    all.erase("rope_parameters");  // every release of transformers reads the older keys
    all.update(options());
    return dump(all) + "\n";
  }

  Facts facts() const override { return {{"config_digest", to_hex(hash(dump(options())))}}; }

  Facts defaults(bool pretrained) const override {
    constexpr std::int64_t kUsualLength = 1024;  // the models' own limits are far too long to train at
    Facts facts{
        {"clip", 1.0}, {"warmup_fraction", 0.05}, {"seq_len", std::min(config_.positions, kUsualLength)}};
    const std::int64_t width = config_.width;
    if (pretrained) {
      facts.insert({{"epochs", 3.0}, {"lr", 2e-5}, {"schedule", "linear"}});
    } else {
      facts.insert({{"epochs", width <= 256 ? 3.0 : 1.0},
                    {"lr", width <= 256    ? 2e-3
                           : width <= 1024 ? 6e-4
                                           : 3e-4},
                    {"beta2", 0.95},
                    {"weight_decay", 0.1}});
      if (width > 256)
        facts.insert({{"batch_size", 192}, {"micro_batch", width <= 1024 ? 16 : width <= 2048 ? 4 : 1}});
    }
    facts.insert({{"batch_size", 24}, {"micro_batch", width <= 2048 ? 2 : 1}});  // for a small data set
    return facts;
  }

  Precision best_precision() const override { return Precision::bf16; }
  void set_dropout(double rate) override { config_.attention_dropout = rate; }
  void set_cached_positions(std::int64_t positions) override { config_.cached_positions = positions; }
  Objective objective() const override { return Objective::causal_lm; }

  DataOptions data_options() const override {
    return {.objective = Objective::causal_lm,
            .seq_len = config_.positions,
            .vocabulary = config_.vocabulary,
            .marks_beginnings = true};
  }

  void check_inputs(const Dataset& data, const std::string& name) const override {
    require_tokens(data, name, type_.class_prefix.c_str());
  }

  Tensors translate(Tensors tensors, const std::string& origin) override {
    Tensors named;
    for (auto& [key, tensor] : tensors) {
      std::string name = without_wrappers(key);
      if (name.ends_with("rotary_emb.inv_freq")) continue;
      for (const char* part : {"embed_tokens.", "layers.", "norm."}) {
        if (name.starts_with(part)) name.insert(0, "model.");
      }
      if (!named.emplace(name, tensor).second) named.emplace(key + " (again)", tensor);
    }
    if (config_.tied) merge_tied(named, first_tensor(), "lm_head.weight", origin);
    return named;
  }

  std::string first_tensor() const override { return "model.embed_tokens.weight"; }

 private:
  Json options() const {
    const LlamaConfig& c = config_;
    Json json{{"model_type", type_.model_type},
              {"architectures", {type_.class_prefix + "ForCausalLM"}},
              {"dtype", "float32"},
              {"vocab_size", c.vocabulary},
              {"max_position_embeddings", c.positions},
              {"hidden_size", c.width},
              {"num_hidden_layers", c.layers},
              {"num_attention_heads", c.heads},
              {"num_key_value_heads", c.key_value_heads},
              {"head_dim", c.head_size},
              {"intermediate_size", c.inner_width},
              {"rope_theta", c.rope_theta},
              {"rope_scaling", nullptr},
              {"attention_dropout", c.attention_dropout},
              {"rms_norm_eps", c.norm_eps},
              {"initializer_range", c.initial_deviation},
              {"pad_token_id", c.padding_id >= 0 ? Json(c.padding_id) : Json()},
              {"tie_word_embeddings", c.tied}};
    if (type_.model_type != "qwen2") json["attention_bias"] = c.output_bias;
    if (type_.model_type == "llama") json["mlp_bias"] = c.mlp_bias;
    if (const auto& [factor, low, high, positions] = c.rope_scaling; factor != 1) {
      json["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", factor},
                              {"low_freq_factor", low},
                              {"high_freq_factor", high},
                              {"original_max_position_embeddings", positions}};
    }
    return json;
  }

  LlamaType type_;
  LlamaConfig config_;
  Json other_options_;
};

void read_rope(const ConfigFile& file, LlamaConfig& c) {
  file.allow_only("partial_rotary_factor", {1});
  file.allow_only("rope_interleaved", {false});
  file.allow_only("use_mrope", {false});
  c.rope_theta = file.positive("rope_theta", c.rope_theta);
  const char* const key = file.any_of({"rope_parameters", "rope_scaling"});
  if (file[key].is_null()) return;
  const ConfigFile rope(dump(file[key]), fmt::format("{}, in {}", file.origin(), key));
  const char* const type = rope.any_of({"type", "rope_type"});
  rope.allow_only(type, {"default", "llama3"});
  rope.allow_only("partial_rotary_factor", {1});
  rope.allow_only("mrope_section", {});
  rope.allow_only("full_attention", {});
  c.rope_theta = rope.positive("rope_theta", c.rope_theta);
  if (rope[type] != "llama3") return;
  for (const char* needed : {"factor", "low_freq_factor", "high_freq_factor"}) {
    if (rope[needed].is_null())
      reject("{}: {} is missing; copy it from the model's own config.json", rope.origin(), needed);
  }
  c.rope_scaling = {rope.positive("factor", 0), rope.positive("low_freq_factor", 0),
                    rope.positive("high_freq_factor", 0),
                    rope.size("original_max_position_embeddings", c.positions)};
  if (c.rope_scaling.high_frequency_factor <= c.rope_scaling.low_frequency_factor)
    reject("{}: high_freq_factor must be above low_freq_factor", rope.origin());
}

void read_heads(const ConfigFile& file, LlamaConfig& c) {
  c.heads = file.size("num_attention_heads", c.heads);
  c.key_value_heads = file.size("num_key_value_heads", c.heads);
  if (c.head_size == 0 && file["head_dim"].is_null()) check_heads(file, c.width, c.heads);
  c.head_size = file.size("head_dim", c.head_size != 0 ? c.head_size : c.width / c.heads,
                          AttentionInputs::kMaxHeadSize);
  if (c.head_size % 2 != 0)
    reject("{}: rotary positions need an even head_dim, not {}", file.origin(), c.head_size);
  if (c.heads % c.key_value_heads != 0) {
    reject("{}: num_key_value_heads {} does not divide num_attention_heads {}", file.origin(),
           c.key_value_heads, c.heads);
  }
}

/// `c` has the type's defaults, and its biases and norms.
std::unique_ptr<Architecture> read_decoder(const ConfigFile& file, const LlamaType& type, LlamaConfig c) {
  file.architecture({type.class_prefix + "ForCausalLM", type.class_prefix + "Model"});
  file.allow_only("hidden_act", {"silu", "swish"});
  file.allow_only("is_causal", {true});
  file.allow_only("use_sliding_window", {false});
  file.allow_only("dual_chunk_attention_config", {});
  for (const Json& kind : file["layer_types"])
    file.require_among("the layer_types entry", kind, {"full_attention"});
  c.vocabulary = file.size("vocab_size", c.vocabulary);
  c.positions = file.size("max_position_embeddings", c.positions);
  c.width = file.size("hidden_size", c.width);
  c.layers = file.size("num_hidden_layers", c.layers, ConfigFile::kMaxLayers);
  c.inner_width = file.size("intermediate_size", c.inner_width);
  read_heads(file, c);
  read_rope(file, c);
  c.attention_dropout = file.fraction("attention_dropout", c.attention_dropout);
  c.norm_eps = file.positive("rms_norm_eps", c.norm_eps);
  c.initial_deviation = file.positive("initializer_range", c.initial_deviation);
  c.tied = file.flag("tie_word_embeddings", c.tied);
  if (const Json padding = file["pad_token_id"]; !padding.is_null())  // PyTorch counts -1 from the end
    c.padding_id =
        (file.checked_size("pad_token_id", padding, -1, c.vocabulary - 1) + c.vocabulary) % c.vocabulary;
  return std::make_unique<LlamaArchitecture>(type, c, file.lasting_options());
}

constexpr LlamaConfig kQwen{.vocabulary = 151936, .positions = 32768, .inner_width = 22016};

std::unique_ptr<Architecture> read_llama(const ConfigFile& file) {
  const bool has_bias = file.flag("attention_bias", false);
  return read_decoder(
      file, {"llama", "Llama"},
      {.qkv_bias = has_bias, .output_bias = has_bias, .mlp_bias = file.flag("mlp_bias", false)});
}

std::unique_ptr<Architecture> read_qwen2(const ConfigFile& file) {
  LlamaConfig c = kQwen;
  c.qkv_bias = true;
  return read_decoder(file, {"qwen2", "Qwen2"}, c);
}

std::unique_ptr<Architecture> read_qwen3(const ConfigFile& file) {
  LlamaConfig c = kQwen;
  c.head_size = 128;
  c.qkv_bias = c.output_bias = file.flag("attention_bias", false);
  c.qk_norm = true;
  return read_decoder(file, {"qwen3", "Qwen3"}, c);
}

std::unique_ptr<Architecture> llama_mini() {
  const LlamaConfig mini{.vocabulary = 256,
                         .positions = 256,
                         .width = 256,
                         .layers = 4,
                         .heads = 4,
                         .inner_width = 768,
                         .key_value_heads = 2,
                         .head_size = 64,
                         .tied = true};
  // Left out, these would be 1 and 2.
  return std::make_unique<LlamaArchitecture>(LlamaType{"llama", "Llama"}, mini,
                                             Json{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}});
}

}  // namespace

Family llama_family() { return {"llama", read_llama, {{"llama-mini", llama_mini, "bytes"}}}; }
Family qwen2_family() { return {"qwen2", read_qwen2, {}}; }
Family qwen3_family() { return {"qwen3", read_qwen3, {}}; }

}  // namespace lockstep::detail
