#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "lockstep/dimensions.h"
#include "lockstep/elementwise.h"
#include "lockstep/tensor.h"

// Ops are called from a model's `forward` and `loss`, and record their own backward. Their arithmetic is in
// fp32. Under bf16 or fp16 precision they take that type too: parameters and the results of products and
// attention have it, and sums, losses and embeddings are fp32.
namespace lockstep {

/// A loss over one micro-batch. The engine divides the sum of all sums by the sum of all counts.
struct Loss {
  Tensor sum;              ///< One fp32 element.
  std::int64_t count = 0;  ///< The targets that `sum` covers.
  Tensor correct{};        ///< Optional, one fp32 element: the targets predicted rightly.
};

/// Targets with this label add nothing to a loss or its count.
inline constexpr std::int64_t kIgnoredLabel = -100;

/// `torch.matmul` of `[..., m, k]` and `[..., k, n]`. The leading dimensions broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

/// `x @ weight.T + bias` for x `[..., in]`, weight `[out, in]` and an optional bias `[out]`.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// `x @ weight + bias` for a weight `[in, out]`, as GPT-2's files hold them.
Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// The rows of `table` `[count, width]` that int64 `ids` `[...]` name, as `[..., width]`. The row
/// `padding_id` gets no gradient.
Tensor embedding(const Tensor& ids, const Tensor& table, std::int64_t padding_id = -1);

/// `x + table[:length]` for x `[samples, length, width]`.
Tensor add_positions(const Tensor& x, const Tensor& table);

/// Rotary positions for x `[samples, length, heads * head size]`, as in Llama. In each head, the elements i
/// and i + head size / 2 turn by their position times the fp32 `frequencies[i]`, which get no gradient.
Tensor rotary(const Tensor& x, const Tensor& frequencies, std::int64_t first_position = 0);

/// `x[:, 0]` for x `[samples, length, width]`.
Tensor first_position(const Tensor& x);

/// Softmax cross-entropy of logits `[..., classes]` against int64 labels `[...]`.
Loss cross_entropy(const Tensor& logits, const Tensor& labels);

/// `cross_entropy(linear(x, weight, bias), labels)` for a large vocabulary. The logits exist for some rows at
/// a time, and neither they nor the probabilities are kept for backward.
Loss linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& labels);

/// Squared error against targets of the same shape and any dtype. Each element counts as one target.
Loss mse_loss(const Tensor& predictions, const Tensor& targets);

/// Against probabilities of the same shape and any dtype. Each element counts as one target.
Loss binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets);

/// For each position of int64 `labels` `[samples, length]`, the label of the next. The last position is
/// ignored, as is any where the optional `mask` is 0, there or at the next.
Tensor next_token_labels(const Tensor& labels, const Tensor& mask = {});

/// Returns `block(x)`. When memory is short, the engine drops the block's activations and calls it again
/// during backward, with the same bits. So `block` captures by value (or `this`) and has no side effect.
Tensor recomputable(const Tensor& x, std::function<Tensor(const Tensor&)> block);

/// The same for a block with several inputs and results.
std::vector<Tensor> recomputable(const std::vector<Tensor>& inputs,
                                 std::function<std::vector<Tensor>(const std::vector<Tensor>&)> block);

}  // namespace lockstep
