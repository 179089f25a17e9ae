#pragma once

#include "runtime/cuda/kernels.h"

// The two ways to compute attention. They share the kernels of attention_passes.cuh, and differ in how they
// multiply tiles.
namespace lockstep::detail::cuda {

/// What the pass for dq leaves in the workspace for the pass for dk and dv.
struct alignas(8) QueryFacts {
  float log_sum;        ///< To the base that the kernels work in.
  float mean_gradient;  ///< upstream . out, which is the mean of the probabilities' gradients under them.
};

/// Each head's facts are padded to a multiple of this, so that whole tiles of them can be read.
inline constexpr int kFactsPadding = 128;

/// At the start of the workspace. The warps' shares of the column sums follow, or each head's dk and dv.
std::size_t facts_bytes(const AttentionInputs& in);
inline constexpr int kLeastWarpRows = 16;

/// One block usually sums dk and dv over a group's heads. Where that would leave a card with a few long
/// blocks, each head gets a block of its own, and `sum_heads_of_groups` adds their results.
bool splits_groups(const AttentionInputs& in);
std::size_t query_bytes(const AttentionInputs& in);
/// `of_heads` has dk and then dv, each laid out as dense queries.
void sum_heads_of_groups(const AttentionGradient& kernel, const void* of_heads, cudaStream_t stream);

inline constexpr int kMostTensorCoreHeadSize = 128;
/// fp32 elements take twice the shared memory.
inline constexpr int kMostHeadSizeInTf32 = 64;
/// The tiles of a larger head need more than the 64 KiB of shared memory that sm_75 has.
inline constexpr int kMostHeadSizeOnSm75 = 64;

/// For fp16, or bf16 and tf32 from sm_80 on, and heads of whole packs up to those sizes.
void run_on_tensor_cores(const Attention& kernel, const Context& context);
void run_on_tensor_cores(const AttentionGradient& kernel, const Context& context);

/// For any type, card and head size.
void run_in_fp32(const Attention& kernel, const Context& context);
void run_in_fp32(const AttentionGradient& kernel, const Context& context);

}  // namespace lockstep::detail::cuda
