#pragma once

#include <span>
#include <typeinfo>

#include "runtime/core/fail.h"
#include "runtime/core/storage.h"
#include "runtime/cuda/kernels.h"

// The bytes that the CUDA back end reads and writes for a kernel. An array counts once for each pass over it,
// even if that pass may find it in the cache. A product's operands count once, and vectors of one value a row
// or a column not at all.
namespace lockstep::detail::traffic {

inline double bytes(std::int64_t count, DType type = DType::f32) {
  return static_cast<double>(count * size_of(type));
}
inline double one_if(bool condition) { return condition ? 1 : 0; }
inline double one_if(const void* array) { return one_if(array != nullptr); }

/// Partial results, which are written and read once.
template <class K>
double partials(const K& k) {
  return 2 * static_cast<double>(cuda::workspace_for(k));
}

template <class K>
double of(const K&) {
  fail("the traffic of {} is not known; add it to benchmarks/kernel_traffic.h", typeid(K).name());
}

inline double of(const Fill& k) { return bytes(k.count); }
inline double of(const Cast& k) { return bytes(k.count, k.from) + bytes(k.count, k.to); }
inline double of(const Map& k) { return bytes(k.count, k.type) * (2 + one_if(k.b)); }
inline double of(const Rescale&) { return 0; }  // its factor is 1
inline double of(const Sum& k) { return bytes(k.count); }
inline double of(const ColumnSums& k) { return bytes(k.rows * k.columns, k.type) + partials(k); }
inline double of(const MapAndSum& k) { return of(k.map) + partials(k); }
inline double of(const SquareSums& k) { return bytes(k.blocks * kBlock); }
inline double of(const Arange& k) { return bytes(k.count, DType::i64); }
inline double of(const ShiftLabels& k) { return 2 * bytes(k.count, DType::i64); }
inline double of(const ScatterAdd& k) { return 3 * bytes(k.rows * k.width); }

inline double of(const Fold& k) {
  double total = 0;
  for (const Fold::Part& part : std::span(k.parts, k.part_count))
    total += bytes(part.count) * (k.term_count + 2);
  return total;
}

inline double of(const BroadcastMap& k) {
  const std::int64_t count = k.walk.count();
  return bytes(count, k.out_type) + bytes(count, k.a_type) * one_if(k.a) +
         bytes(count, k.b_type) * one_if(k.b);
}

inline double of(const ApplyDropout& k) {
  const std::int64_t count = k.rows * k.width;
  return bytes(count, k.in_type) + bytes(count, k.out_type) + bytes(count) * one_if(k.residual);
}

inline double of(const Matmul& k) {
  return bytes(k.batches * (k.m + k.n) * k.k, k.type) +
         bytes(k.batches * k.m * k.n, k.out_type) * (1 + one_if(k.accumulate));
}

inline double of(const CrossEntropy& k) {
  return bytes(k.rows * k.classes, k.type) * (1 + 2 * one_if(k.gradient));
}
inline double of(const CrossEntropyGradient& k) { return 2 * bytes(k.rows * k.classes, k.type); }

inline double of(const SgdUpdate& k) {
  const std::int64_t count = k.blocks * kBlock;
  return bytes(count) * (3 + 2 * one_if(k.velocity)) + bytes(count, k.rounded_type) * one_if(k.rounded);
}

inline double of(const AdamWUpdate& k) {
  return 7 * bytes(k.blocks * kBlock) + bytes(k.blocks * kBlock, k.rounded_type) * one_if(k.rounded);
}

inline double of(const Gather& k) {
  return bytes(k.rows * k.width) * (1 + one_if(k.base)) + bytes(k.rows * k.width, k.table_type);
}

inline double of(const Normalize& k) {
  const std::int64_t count = k.rows * k.width;
  return bytes(count) + bytes(count, k.out_type) + (bytes(count, k.type) + bytes(count)) * one_if(k.branch);
}

inline double of(const NormalizeGradient& k) {
  const std::int64_t count = k.rows * k.width;
  return bytes(count) * (2 + one_if(k.accumulate)) + bytes(count, k.upstream_type) +
         bytes(count, k.type) * one_if(k.dbranch) + partials(k);
}

inline double of(const SwiGlu& k) { return 3 * bytes(k.count, k.type); }
inline double of(const SwiGluGradient& k) { return 5 * bytes(k.count, k.type); }
inline double of(const Rotate& k) { return 2 * bytes(k.rows * k.heads * 2 * k.pairs, k.type); }

inline double one_array(const AttentionInputs& in) {
  return bytes(in.samples * in.length * in.heads * in.head_size, in.type);
}
inline double keys_and_values(const AttentionInputs& in) {
  return 2 * one_array(in) / static_cast<double>(in.group);
}
inline double of(const Attention& k) { return 2 * one_array(k.in) + keys_and_values(k.in); }
/// Both passes read q, k, v and the upstream, and the first the output too.
inline double of(const AttentionGradient& k) {
  return 6 * one_array(k.in) + 3 * keys_and_values(k.in) + partials(k);
}

inline double of(const Transpose& k) {
  return bytes(k.batches * k.rows * k.columns, k.in_type) + bytes(k.batches * k.rows * k.columns, k.out_type);
}

inline double three_arrays(const Convolution& c) {
  return bytes(c.windows.in_count() + c.windows.out_pixels() * c.filters + c.filter_count(), c.type);
}
inline double of(const Convolve& k) { return three_arrays(k.shape); }
inline double of(const ConvolveInputGradient& k) { return three_arrays(k.shape); }
/// With the change to the parameter's layout and type.
inline double of(const ConvolveFilterGradient& k) {
  return three_arrays(k.shape) + bytes(k.shape.filter_count(), k.shape.type) + bytes(k.shape.filter_count());
}

inline double of(const ColumnMoments& k) { return bytes(k.rows * k.columns, k.type) + partials(k); }
inline double one_array(const ColumnNorm& norm) { return bytes(norm.rows * norm.columns, norm.type); }
inline double of(const NormalizeColumns& k) { return one_array(k.norm) * (2 + one_if(k.residual)); }

inline double of(const NormalizeColumnsGradient& k) {
  const auto inputs = [](const NormalizeColumnsGradient& pass) {
    return 2 + one_if(pass.addend) + one_if(pass.rectified);
  };
  return one_array(k.norm) *
             (inputs(k) + one_if(k.dresidual) + (inputs(second_pass_of(k)) + 1) * one_if(k.dx)) +
         partials(k);
}

inline double pooling(const Windows& w, DType type, const void* choices) {
  const std::int64_t outputs = w.out_pixels() * w.channels;
  return bytes(w.in_count() + outputs, type) + bytes(outputs, DType::u8) * one_if(choices);
}
inline double of(const Pool& k) { return pooling(k.windows, k.type, k.choices); }
inline double of(const PoolGradient& k) { return pooling(k.windows, k.type, k.choices); }

}  // namespace lockstep::detail::traffic
