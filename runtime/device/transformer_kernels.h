#pragma once

#include <array>
#include <cstdint>

#include "lockstep/ops.h"
#include "runtime/device/dropout_mask.h"
#include "runtime/device/sum_orders.h"

// The kernels that transformers add to those of kernels.h, under the same rules.

namespace lockstep::detail {

/// Names a row of a table for each row of an output.
struct RowIndex {
  const std::int64_t* ids = nullptr;  ///< All within the table. If null, row r names (r % period) * step.
  std::int64_t period = 1, step = 1;

  LOCKSTEP_HOST_DEVICE std::int64_t operator()(std::int64_t row) const {
    return ids != nullptr ? ids[row] : row % period * step;
  }
};

/// out[r] = base[r] + table[index(r)], in rows of `width`.
struct Gather {
  float* out;
  const float* base;  ///< May be null.
  const void* table;
  RowIndex index;
  std::int64_t rows, width;
  DType table_type = DType::f32;
};

/// table[index(r)] += in[r], but for the rows that name `frozen_row`. Rows that meet are added in an order
/// that follows from the index alone.
struct ScatterAdd {
  float* table;
  const float* in;
  RowIndex index;
  std::int64_t rows, width;
  std::int64_t frozen_row = -1;

  bool has_few_periods() const {
    return index.ids == nullptr && index.step != 0 && rows / index.period <= order::kScatterPeriods;
  }
};

/// out[i] = i.
struct Arange {
  std::int64_t* out;
  std::int64_t count;
};

/// out[i] = the label of the position after i, in rows of `length`.
struct ShiftLabels {
  std::int64_t* out;
  const std::int64_t* labels;
  const std::int64_t* mask;  ///< May be null. Padding, where it is 0, neither predicts nor is predicted.
  std::int64_t count, length;

  LOCKSTEP_HOST_DEVICE std::int64_t at(std::int64_t i) const {
    const bool last = (i + 1) % length == 0;
    const std::int64_t next = last ? i : i + 1, label = labels[next];
    const bool padding = mask != nullptr && ((mask[i] == 0) | (mask[next] == 0));
    return last || padding ? kIgnoredLabel : label;
  }
};

/// out = (s - mean) * inverse_deviation * weight + bias over each row s of x, where inverse_deviation is
/// 1 / sqrt(variance + eps). With a `branch`, s is x + dropout(branch), as `ApplyDropout` computes it, and is
/// also written to `sum`; `width` is then a multiple of 8. An RMS norm has neither `means` nor a `bias`, and
/// takes both as 0.
struct Normalize {
  void* out;
  float *means, *inverse_deviations;  ///< One a row.
  const float* x;
  const void *weight, *bias;
  std::int64_t rows, width;
  float eps;
  DType out_type = DType::f32;  ///< fp32, or `type`.
  DType type = DType::f32;      ///< Of weight, bias and branch.
  const void* branch = nullptr;
  float* sum = nullptr;
  DropoutMask dropout{};
  std::int64_t rows_per_sample = 1;

  float mean(std::int64_t row) const { return means != nullptr ? means[row] : 0; }
};

/// Where a kernel's sums down columns go. Those that are null come last.
using ColumnOutputs = std::array<float*, 3>;

/// The gradients of `Normalize` for its rows s, its weight and, if there are `means`, its bias. Without
/// `dweight`, as for a frozen norm, there is no other sum down the columns either.
struct NormalizeGradient {
  float *ds, *dweight, *dbias;
  const void* upstream;
  const float *s, *means, *inverse_deviations;
  const void* weight;
  std::int64_t rows, width;
  DType upstream_type = DType::f32;  ///< fp32, or `type`.
  DType type = DType::f32;           ///< Of the weight.
  bool accumulate = false;           ///< Adds to what `ds` holds.
  /// Where s had a branch, each of these may be given: dropout(ds) as `type`, and its column sums before it
  /// is rounded.
  void* dbranch = nullptr;
  float* dbranch_sums = nullptr;
  DropoutMask dropout{};
  std::int64_t rows_per_sample = 1;

  LOCKSTEP_HOST_DEVICE float mean(std::int64_t row) const { return means != nullptr ? means[row] : 0; }
  ColumnOutputs column_outputs() const {
    return means != nullptr ? ColumnOutputs{dweight, dbias, dbranch_sums}
                            : ColumnOutputs{dweight, dbranch_sums};
  }
};

/// out = silu(gate) * up.
struct SwiGlu {
  void* out;
  const void *gate, *up;
  std::int64_t count;
  DType type = DType::f32;
};

struct SwiGluGradient {
  void *dgate, *dup;
  const void *upstream, *gate, *up;
  std::int64_t count;
  DType type = DType::f32;
};

/// In each head of in[rows, heads, 2 * pairs], turns the elements i and pairs + i by the angle position *
/// frequencies[i], which is rounded to fp32. Row r has the position first_position + r % length.
struct Rotate {
  void* out;
  const void* in;
  const float* frequencies;
  std::int64_t rows, length, heads, pairs;
  std::int64_t first_position = 0;
  float direction = 1;  ///< -1 turns back, which is the gradient.
  DType type = DType::f32;
};

/// Head h of position t of sample b starts at (b * length + t) * stride + h * head_size in q, and likewise in
/// k and v. These may be the thirds of one array's rows, so they need only be aligned as their offsets in it
/// are.
struct AttentionInputs {
  static constexpr std::int64_t kMaxHeadSize = 256;

  const void *q, *k, *v;
  const std::int64_t* mask;  ///< [samples, length], or null. No query sees a key whose entry is 0.
  std::int64_t samples, length, heads, head_size;
  std::int64_t stride, key_stride;  ///< Of q, and of k and v: all their heads, or three times that.
  float scale;
  bool causal = false;  ///< A query sees no later key.
  DropoutMask dropout{};
  DType type = DType::f32;  ///< Of q, k, v, the output and all their gradients.
  bool tf32 = false;        ///< fp32 factors may be rounded to 10 bits of mantissa.
  bool portable = false;    ///< fp32 in the order of docs/portable.md.
  std::int64_t group = 1;   ///< Head h of q uses the head h / group of k and v.
  /// Earlier rows of q and of the outputs are not touched. Above 0, there is no dropout and no gradient.
  std::int64_t first_query = 0;
};

/// out[samples, length, heads * head_size] = dropout(softmax(scale * q k^T)) v, in memory that is linear in
/// the length. A query that sees no key gives zeros, and a log sum of 0.
struct Attention {
  void* out;
  float* log_sums;  ///< [samples, heads, length]: log(sum(exp(scale * q k^T))) over the keys that it sees.
  AttentionInputs in;
};

/// dq, dk and dv are laid out as q, k and v are; `out` and `upstream` as `Attention::out`.
struct AttentionGradient {
  void *dq, *dk, *dv;
  const void *out, *upstream;
  const float* log_sums;
  AttentionInputs in;
  /// None or, without groups, all: the column sums of dq, dk and dv before they are rounded. They need only
  /// be aligned as floats.
  float* sums[3] = {};
};

}  // namespace lockstep::detail
