#include "runtime/cuda/arithmetic.cuh"

namespace lockstep::detail::cuda {
namespace {

// A thread turns N pairs of one head. Its sines cost less than its traffic, so there is no table of them.
// Threads past the end redo the last pairs, since the divisions may not stand under a branch.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) rotate_pairs(const Rotate k) {
  const std::int64_t wanted = N * global_thread(), i = min(wanted, k.rows * k.heads * k.pairs - N);
  const std::int64_t head = i / k.pairs, pair = i - head * k.pairs, first = i + head * k.pairs;
  const T* const in = static_cast<const T*>(k.in) + first;
  Floats<N> x = load_floats<N>(in), y = load_floats<N>(in + k.pairs);
  const Floats<N> frequencies = load<N>(k.frequencies + pair);
  const auto position = static_cast<float>(k.first_position + head / k.heads % k.length);
#pragma unroll
  for (int j = 0; j < N; ++j)
    formula::rotate(formula::turn_by(position * frequencies.at[j], k.direction), x.at[j], y.at[j]);
  if (i != wanted) return;
  store_floats(x, static_cast<T*>(k.out) + first);
  store_floats(y, static_cast<T*>(k.out) + first + k.pairs);
}

}  // namespace

void run(const Rotate& kernel, const Context& context) {
  const std::int64_t count = kernel.rows * kernel.heads * kernel.pairs;
  with_type(kernel.type, [&]<class T>(T) {
    if (kernel.pairs % kWide == 0)
      return launch<rotate_pairs<T, kWide>>(blocks_for(count / kWide), kThreads, context.stream, kernel);
    launch<rotate_pairs<T, 1>>(blocks_for(count), kThreads, context.stream, kernel);
  });
}

}  // namespace lockstep::detail::cuda
