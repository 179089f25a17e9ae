#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include "runtime/device/image_kernels.h"
#include "runtime/device/kernels.h"
#include "runtime/device/strided_kernels.h"
#include "runtime/device/transformer_kernels.h"

// Our own CUDA kernels. None adds floats atomically, and every launch shape follows from the sizes alone.
namespace lockstep::detail::cuda {

inline constexpr int kCounters = 4096;

struct Context {
  cudaStream_t stream;
  std::byte* workspace;  ///< Of `workspace_for(kernel)` bytes.
  bool lacks_bf16;
  unsigned* counters;  ///< `kCounters` zeros for the compute queue, which a kernel leaves as it found them.
};

/// These look at sizes and at which arrays are given, never at an address.
template <class K>
std::size_t workspace_for(const K& /*kernel*/) {
  return 0;
}
std::size_t workspace_for(const Matmul& kernel);
std::size_t workspace_for(const MapAndSum& kernel);
std::size_t workspace_for(const ColumnSums& kernel);
std::size_t workspace_for(const ScatterAdd& kernel);
std::size_t workspace_for(const NormalizeGradient& kernel);
std::size_t workspace_for(const AttentionGradient& kernel);
std::size_t workspace_for(const ColumnMoments& kernel);
std::size_t workspace_for(const NormalizeColumnsGradient& kernel);

void run(const Fill& kernel, const Context& context);
void run(const Cast& kernel, const Context& context);
void run(const Map& kernel, const Context& context);
void run(const MapAndSum& kernel, const Context& context);
void run(const Rescale& kernel, const Context& context);
void run(const ApplyDropout& kernel, const Context& context);
void run(const Fold& kernel, const Context& context);
void run(const SgdUpdate& kernel, const Context& context);
void run(const AdamWUpdate& kernel, const Context& context);

/// The portable one.
void run(const Matmul& kernel, const Context& context);
void run(const Sum& kernel, const Context& context);
void run(const ColumnSums& kernel, const Context& context);
void run(const SquareSums& kernel, const Context& context);
void run(const Checksums& kernel, const Context& context);
void run(const CrossEntropy& kernel, const Context& context);
void run(const CrossEntropyGradient& kernel, const Context& context);

void run(const Gather& kernel, const Context& context);
void run(const ScatterAdd& kernel, const Context& context);
void run(const Arange& kernel, const Context& context);
void run(const ShiftLabels& kernel, const Context& context);
void run(const Normalize& kernel, const Context& context);
void run(const NormalizeGradient& kernel, const Context& context);
void run(const SwiGlu& kernel, const Context& context);
void run(const SwiGluGradient& kernel, const Context& context);
void run(const Rotate& kernel, const Context& context);
void run(const Attention& kernel, const Context& context);
void run(const AttentionGradient& kernel, const Context& context);

void run(const Transpose& kernel, const Context& context);
void run(const Unfold& kernel, const Context& context);
void run(const UnfoldGradient& kernel, const Context& context);
void run(const ColumnMoments& kernel, const Context& context);
void run(const NormalizeColumns& kernel, const Context& context);
void run(const NormalizeColumnsGradient& kernel, const Context& context);
void run(const Pool& kernel, const Context& context);
void run(const PoolGradient& kernel, const Context& context);

void run(const BroadcastMap& kernel, const Context& context);
void run(const StridedCopy& kernel, const Context& context);
void run(const IndexedAdd& kernel, const Context& context);
void run(const Reduce& kernel, const Context& context);

/// Sets each row of the product's output to its bias.
void spread_bias(const Matmul& kernel, cudaStream_t stream);

/// Adds up the sums of runs of rows, for each matrix of in[outputs, rows, columns].
void sum_columns_of_each(const ColumnOutputs& out, const float* in, std::int64_t rows, std::int64_t columns,
                         cudaStream_t stream);

struct ListedKernel {
  const void* function;
  int shared_bytes;  ///< Dynamic ones.
};

/// Every `__global__` function that `launch` is used with, so that a device can load them all at its start.
std::vector<ListedKernel>& all_kernels();

}  // namespace lockstep::detail::cuda
