#include "runtime/cuda/attention.h"

#include "runtime/core/storage.h"

namespace lockstep::detail::cuda {
namespace {

bool suits_tensor_cores(const AttentionInputs& in, bool is_sm_75) {
  if (in.type == DType::f32)
    return in.tf32 && !is_sm_75 && in.head_size % 4 == 0 && in.head_size <= kMostHeadSizeInTf32;
  if (in.type == DType::bf16 && is_sm_75) return false;
  return in.head_size % 8 == 0 && in.head_size <= (is_sm_75 ? kMostHeadSizeOnSm75 : kMostTensorCoreHeadSize);
}

template <class K>
void run_attention(const K& kernel, const Context& context) {
  if (suits_tensor_cores(kernel.in, context.lacks_bf16)) return run_on_tensor_cores(kernel, context);
  run_in_fp32(kernel, context);
}

}  // namespace

std::size_t facts_bytes(const AttentionInputs& in) {
  return in.samples * in.heads * round_up<std::int64_t>(in.length, kFactsPadding) * sizeof(QueryFacts);
}

std::size_t query_bytes(const AttentionInputs& in) {
  return in.samples * in.length * in.heads * in.head_size * size_of(in.type);
}

bool splits_groups(const AttentionInputs& in) {
  constexpr std::int64_t kLongestBlock = 128, kKeysThatFillACard = 512 * kLongestBlock;
  const bool has_dense_packs = in.key_stride * in.group == in.heads * in.head_size && in.head_size % 8 == 0;
  return in.group > 1 && !in.portable && has_dense_packs && in.length > kLongestBlock &&
         in.samples * in.length * in.heads / in.group < kKeysThatFillACard;
}

std::size_t workspace_for(const AttentionGradient& kernel) {
  const AttentionInputs& in = kernel.in;
  if (splits_groups(in)) return facts_bytes(in) + 2 * query_bytes(in);
  const std::int64_t warps =
      kernel.sums[0] != nullptr ? in.samples * ceil_div<std::int64_t>(in.length, kLeastWarpRows) : 0;
  return facts_bytes(in) + float_bytes(3 * warps * in.heads * in.head_size);
}

void run(const Attention& kernel, const Context& context) { run_attention(kernel, context); }
void run(const AttentionGradient& kernel, const Context& context) { run_attention(kernel, context); }

}  // namespace lockstep::detail::cuda
