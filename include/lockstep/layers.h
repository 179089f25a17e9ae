#pragma once

#include <cstdint>

#include "lockstep/model.h"

namespace lockstep {

namespace detail {
class Pass;
}

/// `torch.nn.Embedding`, with its name and its initial distribution.
struct Embedding {
  Tensor weight;

  Embedding(const Scope& scope, std::int64_t count, std::int64_t width, Init init = Init::normal(1));
  Tensor operator()(const Tensor& ids) const { return embedding(ids, weight); }
};

/// Dropout in training, the identity otherwise. The input holds the micro-batch's samples along dim 0. A
/// mask follows from the seed, the step, the sample's place in the batch, the scope and the call's ordinal.
class Dropout {
 public:
  /// It drops nothing.
  Dropout() = default;
  Dropout(const Scope& scope, double rate);
  Tensor operator()(const Tensor& x) const;
  /// `residual + dropout(branch)` in one pass, as fp32.
  Tensor add(const Tensor& residual, const Tensor& branch) const;

 private:
  friend detail::Pass;

  std::uint64_t site_ = 0;
  double rate_ = 0;
};

/// What LoRA adds to a frozen layer: `lora_A.weight` and `lora_B.weight`, as in PEFT. It declares them only
/// if the recipe's `lora` targets this layer. `Linear` has one.
class LoraAdapter {
 public:
  LoraAdapter() = default;
  /// After the layer's `weight`, which is `[out, in]`, or `[in, out]` if `inputs_first`.
  LoraAdapter(const Scope& layer, const Tensor& weight, bool inputs_first = false);

  /// The layer's result for `x`, with the adapter's added.
  Tensor apply(const Tensor& x, const Tensor& weight, const Tensor& bias) const;

 private:
  Tensor adapted_, down_, up_;
  Dropout dropout_;
  float scale_ = 1;
  bool inputs_first_ = false;
};

/// `torch.nn.Linear`, with its names and its initial distribution.
struct Linear {
  Tensor weight, bias;
  LoraAdapter adapter;

  Linear(const Scope& scope, std::int64_t inputs, std::int64_t outputs, bool with_bias = true);
  /// With a bias that starts at 0.
  Linear(const Scope& scope, std::int64_t inputs, std::int64_t outputs, Init init, bool with_bias = true);
  Tensor operator()(const Tensor& x) const { return adapter.apply(x, weight, bias); }
};

/// `torch.nn.LayerNorm` over the last dimension.
struct LayerNorm {
  /// A result that only products read is best written in their type at once. One that carries a residual
  /// stream stays fp32.
  enum class Output : std::uint8_t { fp32, for_products };

  Tensor weight, bias;
  double eps;
  Output output;

  LayerNorm(const Scope& scope, std::int64_t width, double epsilon = 1e-5, Output type = Output::fp32);

  Tensor operator()(const Tensor& x) const;

  struct Added {
    Tensor sum, normalized;
  };
  /// `dropout.add(residual, branch)` and its norm, in one pass.
  Added add(const Tensor& residual, const Tensor& branch, const Dropout& dropout = {}) const;

 protected:
  LayerNorm(Tensor gains, double epsilon, Output type)
      : weight(std::move(gains)), eps(epsilon), output(type) {}
};

/// `torch.nn.RMSNorm`: a layer norm that subtracts no mean, and has no bias.
struct RmsNorm : LayerNorm {
  RmsNorm(const Scope& scope, std::int64_t width, double epsilon = 1e-6, Output type = Output::fp32);
};

/// The keys and values of one sequence's earlier positions, for generating text. They stay on the model's
/// device from one `predict` to the next, so use it with one device.
struct KeyValueCache {
  Tensor keys, values;

  /// `width` is that of all heads of the keys.
  KeyValueCache(const Scope& scope, std::int64_t positions, std::int64_t width);
};

struct AttentionOptions {
  std::int64_t heads = 1;
  bool causal = false;
  Tensor mask{};                     ///< Optional, int64 `[samples, length]`: keys where it is 0 are hidden.
  const Dropout* dropout = nullptr;  ///< Of the probabilities.
  double scale = 0;                  ///< Of the scores. 0 is 1 / sqrt(head size).
  /// Of the keys and of the values. Each serves a group of consecutive heads of the queries. 0 is `heads`.
  std::int64_t key_value_heads = 0;
  /// With it, the input is one sequence from `first_position` on. It is stored, and sees the earlier
  /// positions too.
  const KeyValueCache* cache = nullptr;
  std::int64_t first_position = 0;
};

/// Multi-head attention over `[samples, length, heads * head size]`, in memory that is linear in the length.
/// A head has at most 256 elements.
Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const AttentionOptions& options);

/// The same, with queries, keys and values side by side in the last dimension.
Tensor attention(const Tensor& packed, const AttentionOptions& options);

}  // namespace lockstep
