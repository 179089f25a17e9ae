#include "runtime/cuda/attention.h"
#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/packs.cuh"

namespace lockstep::detail::cuda {
namespace {

struct GroupSums {
  void *dk, *dv;
  const void* of_heads;
  std::int64_t count;  ///< Of dk, which is dense.
  std::int64_t head_size, group;
};

// Threads past the end redo the last elements, since the division may not stand under a branch.
template <class T, int N = kPerPack<T>>
__global__ void __launch_bounds__(kThreads) sum_groups(const GroupSums k) {
  const std::int64_t wanted = N * global_thread(), i = min(wanted, 2 * k.count - N);
  const T* const first =
      static_cast<const T*>(k.of_heads) + i + i / k.head_size * k.head_size * (k.group - 1);
  Floats<N> sums{};
  for (std::int64_t head = 0; head < k.group; ++head) {
    const Floats<N> terms = load_floats<N>(first + head * k.head_size);
    for (int j = 0; j < N; ++j) sums.at[j] += terms.at[j];
  }
  T* const to = static_cast<T*>(i < k.count ? k.dk : k.dv) + (i < k.count ? i : i - k.count);
  if (i == wanted) store_floats(sums, to);
}

}  // namespace

void sum_heads_of_groups(const AttentionGradient& kernel, const void* of_heads, cudaStream_t stream) {
  const AttentionInputs& in = kernel.in;
  const GroupSums k{kernel.dk,    kernel.dv, of_heads, in.samples * in.length * in.key_stride,
                    in.head_size, in.group};
  with_type(in.type, [&]<class T>(T) {
    launch<sum_groups<T>>(blocks_for(2 * k.count / kPerPack<T>), kThreads, stream, k);
  });
}

}  // namespace lockstep::detail::cuda
