#include <cmath>
#include <string>

#include "models/activation.h"
#include "models/decoder.h"

namespace lockstep {
namespace {

/// A linear layer whose weight is [in, out].
struct Projection {
  Tensor weight, bias;
  LoraAdapter adapter;

  Projection(const Scope& scope, std::int64_t inputs, std::int64_t outputs, double deviation)
      : weight(scope.parameter("weight", {inputs, outputs}, Init::normal(deviation))),
        bias(scope.parameter("bias", {outputs}, {})),
        adapter(scope, weight, /*inputs_first=*/true) {}

  Tensor operator()(const Tensor& x) const { return adapter.apply(x, weight, bias); }
};

class Gpt2Block {
 public:
  Gpt2Block(const Scope& s, const Gpt2Config& c, std::int64_t layer)
      : heads_(c.heads),
        scale_(score_scale(c, layer)),
        activation_(c.activation),
        attention_norm_(s / "ln_1", c.width, c.norm_eps, LayerNorm::Output::for_products),
        qkv_(s / "attn.c_attn", c.width, 3 * c.width, c.initial_deviation),
        attention_out_(s / "attn.c_proj", c.width, c.width, residual_deviation(c)),
        mlp_norm_(s / "ln_2", c.width, c.norm_eps, LayerNorm::Output::for_products),
        mlp_in_(s / "mlp.c_fc", c.width, inner_width(c), c.initial_deviation),
        mlp_out_(s / "mlp.c_proj", inner_width(c), c.width, residual_deviation(c)),
        probability_dropout_(s / "attn.attn_dropout", c.attention_dropout),
        attention_dropout_(s / "attn.resid_dropout", c.residual_dropout),
        mlp_dropout_(s / "mlp.dropout", c.residual_dropout) {
    if (c.cached_positions > 0) cache_.emplace(s, c.cached_positions, c.width);
  }

  const LayerNorm& first_norm() const { return attention_norm_; }

  LayerNorm::Added operator()(const Tensor& stream, const Tensor& normalized,
                              const detail::DecoderContext& context, const LayerNorm& next_norm) const {
    const Tensor attended = attention(qkv_(normalized), {.heads = heads_,
                                                         .causal = true,
                                                         .mask = context.mask,
                                                         .dropout = &probability_dropout_,
                                                         .scale = scale_,
                                                         .cache = cache_ ? &*cache_ : nullptr,
                                                         .first_position = context.first_position});
    const LayerNorm::Added middle = mlp_norm_.add(stream, attention_out_(attended), attention_dropout_);
    return next_norm.add(middle.sum, mlp_out_(detail::activate(mlp_in_(middle.normalized), activation_)),
                         mlp_dropout_);
  }

 private:
  static std::int64_t inner_width(const Gpt2Config& c) {
    return c.inner_width != 0 ? c.inner_width : 4 * c.width;
  }

  /// Each block adds to the stream twice, so these start smaller the deeper the model is.
  static double residual_deviation(const Gpt2Config& c) {
    return c.initial_deviation / std::sqrt(static_cast<double>(2 * c.layers));
  }

  static double score_scale(const Gpt2Config& c, std::int64_t layer) {
    const double head_size = static_cast<double>(c.width) / static_cast<double>(c.heads);
    return 1 / (c.scale_by_head_size ? std::sqrt(head_size) : 1) /
           static_cast<double>(c.scale_by_layer ? layer + 1 : 1);
  }

  std::int64_t heads_;
  double scale_;
  Activation activation_;
  LayerNorm attention_norm_;
  Projection qkv_, attention_out_;
  LayerNorm mlp_norm_;
  Projection mlp_in_, mlp_out_;
  Dropout probability_dropout_, attention_dropout_, mlp_dropout_;
  std::optional<KeyValueCache> cache_;
};

class Gpt2 final : public detail::Decoder<Gpt2Block> {
 public:
  Gpt2(const Scope& s, const Gpt2Config& c)
      : tokens_(s.parameter("transformer.wte.weight", {c.vocabulary, c.width},
                            Init::normal(c.initial_deviation))),
        positions_(
            s.parameter("transformer.wpe.weight", {c.positions, c.width}, Init::normal(c.initial_deviation))),
        dropout_(s / "transformer.drop", c.embedding_dropout) {
    for (std::int64_t layer = 0; layer < c.layers; ++layer)
      blocks_.emplace_back(s / "transformer.h" / std::to_string(layer), c, layer);
    last_norm_.emplace(s / "transformer.ln_f", c.width, c.norm_eps, LayerNorm::Output::for_products);
    head_ =
        c.tied ? tokens_ : s.parameter("lm_head.weight", tokens_.shape(), Init::normal(c.initial_deviation));
  }

 private:
  Tensor embed(const Batch& batch, const detail::DecoderContext& context) const override {
    const Tensor& ids = batch["input_ids"];
    const std::int64_t first = context.first_position;
    const Tensor positions = first > 0 ? slice(positions_, 0, first, first + ids.shape().back()) : positions_;
    Tensor x = add_positions(embedding(ids, tokens_), positions);
    if (batch.contains("token_type_ids")) x = x + embedding(batch["token_type_ids"], tokens_);
    return dropout_(x);
  }

  Tensor tokens_, positions_;
  Dropout dropout_;
};

}  // namespace

ModelFactory gpt2(const Gpt2Config& config) { return build<Gpt2>(config); }

}  // namespace lockstep
