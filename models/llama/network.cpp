#include <numbers>
#include <string>

#include "lockstep/models.h"
#include "models/decoder.h"
#include "runtime/core/host_math.h"

namespace lockstep {
namespace {

LlamaConfig with_all_sizes(LlamaConfig c) {
  if (c.key_value_heads == 0) c.key_value_heads = c.heads;
  if (c.head_size == 0) c.head_size = c.width / std::max<std::int64_t>(c.heads, 1);
  return c;
}

/// Rounded where `transformers` rounds them, since a far position multiplies their last bit.
Tensor rotary_frequencies(const LlamaConfig& c) {
  namespace math = detail::host_math;
  const math::DefaultModes modes;
  const auto [factor, low, high, positions] = c.rope_scaling;
  std::vector<float> frequencies;
  for (std::int64_t i = 0; i + 1 < c.head_size; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(c.head_size);
    const double plain = 1 / static_cast<float>(math::exp(exponent * math::log(c.rope_theta)));
    const double waves = static_cast<double>(positions) * plain / (2 * std::numbers::pi);
    const double kept = std::clamp((waves - low) / (high - low), 0.0, 1.0);
    frequencies.push_back(static_cast<float>((1 - kept) * plain / factor + kept * plain));
  }
  return {{std::ssize(frequencies)}, frequencies};
}

/// The projection to the queries or the keys, each head's norm if there is one, and their positions.
class RotaryProjection {
 public:
  RotaryProjection(const Scope& s, const std::string& letter, std::int64_t heads, const LlamaConfig& c,
                   Tensor frequencies)
      : linear_(s / (letter + "_proj"), c.width, heads * c.head_size, Init::normal(c.initial_deviation),
                c.qkv_bias),
        frequencies_(std::move(frequencies)) {
    if (c.qk_norm)
      norm_.emplace(s / (letter + "_norm"), c.head_size, c.norm_eps, LayerNorm::Output::for_products);
  }

  Tensor operator()(const Tensor& x, std::int64_t first_position) const {
    Tensor y = linear_(x);
    if (norm_) y = reshape((*norm_)(reshape(y, {-1, norm_->weight.numel()})), y.shape());
    return rotary(y, frequencies_, first_position);
  }

 private:
  Linear linear_;
  std::optional<RmsNorm> norm_;
  Tensor frequencies_;
};

class LlamaBlock {
 public:
  LlamaBlock(const Scope& s, const LlamaConfig& c, const Tensor& frequencies)
      : heads_(c.heads),
        key_value_heads_(c.key_value_heads),
        attention_norm_(s / "input_layernorm", c.width, c.norm_eps, LayerNorm::Output::for_products),
        query_(s / "self_attn", "q", c.heads, c, frequencies),
        key_(s / "self_attn", "k", c.key_value_heads, c, frequencies),
        value_(s / "self_attn.v_proj", c.width, c.key_value_heads * c.head_size, initial(c), c.qkv_bias),
        dropout_(s / "self_attn", c.attention_dropout),
        attention_out_(s / "self_attn.o_proj", c.heads * c.head_size, c.width, initial(c), c.output_bias),
        mlp_norm_(s / "post_attention_layernorm", c.width, c.norm_eps, LayerNorm::Output::for_products),
        gate_(s / "mlp.gate_proj", c.width, c.inner_width, initial(c), c.mlp_bias),
        up_(s / "mlp.up_proj", c.width, c.inner_width, initial(c), c.mlp_bias),
        down_(s / "mlp.down_proj", c.inner_width, c.width, initial(c), c.mlp_bias) {
    if (c.cached_positions > 0) cache_.emplace(s, c.cached_positions, c.key_value_heads * c.head_size);
  }

  const LayerNorm& first_norm() const { return attention_norm_; }

  LayerNorm::Added operator()(const Tensor& stream, const Tensor& normalized,
                              const detail::DecoderContext& context, const LayerNorm& next_norm) const {
    // Named, since the order of a call's arguments is the compiler's choice, and backward follows it.
    const Tensor queries = query_(normalized, context.first_position),
                 keys = key_(normalized, context.first_position), values = value_(normalized);
    const Tensor attended = attention(queries, keys, values,
                                      {.heads = heads_,
                                       .causal = true,
                                       .mask = context.mask,
                                       .dropout = &dropout_,
                                       .key_value_heads = key_value_heads_,
                                       .cache = cache_ ? &*cache_ : nullptr,
                                       .first_position = context.first_position});
    const LayerNorm::Added middle = mlp_norm_.add(stream, attention_out_(attended));
    const Tensor gate = gate_(middle.normalized), up = up_(middle.normalized);
    return next_norm.add(middle.sum, down_(swiglu(gate, up)));
  }

 private:
  static Init initial(const LlamaConfig& c) { return Init::normal(c.initial_deviation); }

  std::int64_t heads_, key_value_heads_;
  RmsNorm attention_norm_;
  RotaryProjection query_, key_;
  Linear value_;
  Dropout dropout_;
  Linear attention_out_;
  RmsNorm mlp_norm_;
  Linear gate_, up_, down_;
  std::optional<KeyValueCache> cache_;
};

class Llama final : public detail::Decoder<LlamaBlock> {
 public:
  Llama(const Scope& s, const LlamaConfig& c)
      : tokens_(s.parameter("model.embed_tokens.weight", {c.vocabulary, c.width},
                            Init::normal(c.initial_deviation))),
        padding_id_(c.padding_id) {
    const Tensor frequencies = s.constant(rotary_frequencies(c));
    for (std::int64_t layer = 0; layer < c.layers; ++layer)
      blocks_.emplace_back(s / "model.layers" / std::to_string(layer), c, frequencies);
    last_norm_ = RmsNorm(s / "model.norm", c.width, c.norm_eps, LayerNorm::Output::for_products);
    head_ =
        c.tied ? tokens_ : s.parameter("lm_head.weight", tokens_.shape(), Init::normal(c.initial_deviation));
  }

 private:
  Tensor embed(const Batch& batch, const detail::DecoderContext& /*context*/) const override {
    return embedding(batch["input_ids"], tokens_, padding_id_);
  }

  Tensor tokens_;
  std::int64_t padding_id_;
};

}  // namespace

ModelFactory llama(const LlamaConfig& config) { return build<Llama>(with_all_sizes(config)); }

}  // namespace lockstep
