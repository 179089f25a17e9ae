#pragma once

#include "lockstep/facts.h"
#include "runtime/device/image_kernels.h"
#include "runtime/device/kernels.h"
#include "runtime/device/strided_kernels.h"
#include "runtime/device/transformer_kernels.h"

// The Highway kernels. Each runs in the best instruction set that this processor has.
namespace lockstep::detail::cpu {

/// For one kind of sums down this many columns.
constexpr std::size_t column_sums_bytes(std::int64_t columns) { return 3 * aligned(float_bytes(columns)); }

inline std::size_t workspace_of(const MapAndSum& k) { return column_sums_bytes(k.columns); }
inline std::size_t workspace_of(const ColumnSums& k) { return column_sums_bytes(k.columns); }
inline std::size_t workspace_of(const NormalizeGradient& k) { return 3 * column_sums_bytes(k.width); }
inline std::size_t workspace_of(const ColumnMoments& k) { return 2 * column_sums_bytes(k.columns); }
inline std::size_t workspace_of(const NormalizeColumnsGradient& k) {
  return 2 * column_sums_bytes(k.norm.columns);
}
std::size_t workspace_of(const ScatterAdd& kernel);
std::size_t workspace_of(const AttentionInputs& in);

void run(const Fill& kernel);
void run(const Cast& kernel);
void run(const Map& kernel);
void run(const MapAndSum& kernel, std::byte* workspace);
void run(const Rescale& kernel);
void run(const ApplyDropout& kernel);
/// Only these elements. They start at a multiple of 4 from their row's start.
void run(const ApplyDropout& kernel, Range elements);
void run(const Fold& kernel);

void run(const Sum& kernel);
void run(const ColumnSums& kernel, std::byte* workspace);
void run(const SquareSums& kernel);
void run(const Checksums& kernel);
void run(const CrossEntropy& kernel);
void run(const CrossEntropyGradient& kernel);

void run(const SgdUpdate& kernel);
void run(const AdamWUpdate& kernel);

void run(const Gather& kernel);
void run(const ScatterAdd& kernel, std::byte* workspace);
void run(const Arange& kernel);
void run(const ShiftLabels& kernel);

void run(const Normalize& kernel);
void run(const NormalizeGradient& kernel, std::byte* workspace);

void run(const SwiGlu& kernel);
void run(const SwiGluGradient& kernel);
void run(const Rotate& kernel);

void run(const Attention& kernel, std::byte* workspace);
void run(const AttentionGradient& kernel, std::byte* workspace);

void run(const Transpose& kernel);
/// From [filters / side][channels / side][taps][side channels][side filters]. False if it cannot do these
/// sizes.
bool unblock_filters(float* plain, const float* blocked, const Convolution& shape, std::int64_t side);
void run(const ColumnMoments& kernel, std::byte* workspace);
void run(const NormalizeColumns& kernel);
void run(const NormalizeColumnsGradient& kernel, std::byte* workspace);
void run(const Unfold& kernel);
void run(const UnfoldGradient& kernel);
void run(const Pool& kernel);
void run(const PoolGradient& kernel);

void run(const BroadcastMap& kernel);
void run(const StridedCopy& kernel);
void run(const IndexedAdd& kernel);
void run(const Reduce& kernel);

Facts highway_facts();
/// Whether that instruction set rounds a multiply-add once.
bool has_fma();

}  // namespace lockstep::detail::cpu
