#include "runtime/cuda/map.cuh"

namespace lockstep::detail::cuda {
namespace {

// `apply<N>(kernel, i)` does the N elements from i. A body of packs and a tail share their arithmetic.

template <int N>
__device__ void apply(const Fill& k, std::int64_t i) {
  Pack<float, N> out;
  for (float& value : out.at) value = k.source != nullptr ? *k.source : k.value;
  store(out, k.out + i);
}

template <class To, class From>
struct TypedCast {
  To* out;
  const From* in;
  std::int64_t count;
};

template <int N, class To, class From>
__device__ void apply(const TypedCast<To, From>& k, std::int64_t i) {
  const Pack<From, N> in = load<N>(k.in + i);
  Pack<To, N> out;
  for (int j = 0; j < N; ++j) {
    if constexpr (std::is_same_v<To, BFloat16>) {
      out.at[j].bits = round_to_bf16(__float_as_uint(in.at[j]));
    } else if constexpr (std::is_same_v<To, Float16>) {
      out.at[j].bits = static_cast<std::uint16_t>(narrow_pair(To{}, in.at[j], 0));
    } else if constexpr (std::is_class_v<From>) {
      out.at[j] = widen_pair(From{}, in.at[j].bits).at[0];
    } else {
      out.at[j] = static_cast<float>(in.at[j]);
    }
  }
  store(out, k.out + i);
}

/// Calls `work<N>(i, is_own)` for this thread's pack of T, and for its element of the tail. A thread with
/// nothing to do gets the last elements, and stores nothing: a division may not stand under a branch.
template <class T, class Work>
__device__ __forceinline__ void for_pack_and_tail(std::int64_t count, Work work) {
  constexpr int kPack = kPerPack<T>;
  const std::int64_t body = count / kPack * kPack, pack = kPack * global_thread(), tail = body + threadIdx.x;
  if (body > 0) work.template operator()<kPack>(min(pack, body - kPack), pack < body);
  if (body < count && blockIdx.x == 0) work.template operator()<1>(min(tail, count - 1), tail < count);
}

template <class T>
__global__ void __launch_bounds__(kThreads) map_elements(const Map k) {
  for_pack_and_tail<T>(k.count, [&]<int N>(std::int64_t i, bool is_own) {
    Floats<N> values = load_floats<N>(static_cast<const T*>(k.a) + i);
    map_values<T>(k, values, [&] { return load_floats<N>(static_cast<const T*>(k.b) + i); });
    if (is_own) store_floats(values, static_cast<T*>(k.out) + i);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_elements(const SwiGlu k) {
  for_pack_and_tail<T>(k.count, [&]<int N>(std::int64_t i, bool is_own) {
    Floats<N> values = load_floats<N>(static_cast<const T*>(k.gate) + i);
    const Floats<N> up = load_floats<N>(static_cast<const T*>(k.up) + i);
#pragma unroll
    for (int j = 0; j < N; ++j) values.at[j] = formula::swiglu<MathFor<T>>(values.at[j], up.at[j]);
    if (is_own) store_floats(values, static_cast<T*>(k.out) + i);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_gradient(const SwiGluGradient k) {
  for_pack_and_tail<T>(k.count, [&]<int N>(std::int64_t i, bool is_own) {
    Floats<N> gate = load_floats<N>(static_cast<const T*>(k.gate) + i),
              up = load_floats<N>(static_cast<const T*>(k.up) + i);
    const Floats<N> upstream = load_floats<N>(static_cast<const T*>(k.upstream) + i);
#pragma unroll
    for (int j = 0; j < N; ++j)
      formula::differentiate_swiglu<MathFor<T>>(upstream.at[j], gate.at[j], up.at[j]);
    if (!is_own) return;
    store_floats(gate, static_cast<T*>(k.dgate) + i);
    store_floats(up, static_cast<T*>(k.dup) + i);
  });
}

template <class T>
std::int64_t blocks_of_packs(std::int64_t count) {
  return blocks_for(ceil_div<std::int64_t>(count, kPerPack<T>));
}

template <int N, class K>
__global__ void __launch_bounds__(kThreads) for_each_element(const K k) {
  const std::int64_t thread = global_thread(), body = k.count / N * N;
  if (N * thread < body) apply<N>(k, N * thread);
  if (body + thread < k.count) apply<1>(k, body + thread);
}

template <class K>
void run_elementwise(const K& k, cudaStream_t stream) {
  constexpr int N = 4;
  launch<for_each_element<N, K>>(blocks_for(ceil_div<std::int64_t>(k.count, N)), kThreads, stream, k);
}

template <class To, class From>
void run_cast(const Cast& k, cudaStream_t stream) {
  run_elementwise(TypedCast<To, From>{static_cast<To*>(k.out), static_cast<const From*>(k.in), k.count},
                  stream);
}

// Few blocks, which loop, since they nearly always return at once.
constexpr std::int64_t kMostRescaleBlocks = 1024;

__global__ void __launch_bounds__(kThreads) rescale(const Rescale k) {
  const float factor = *k.factor;
  if (factor == 1) return;
  const std::int64_t thread = global_thread(), packs = k.count / 4;
  for (std::int64_t first = 0; first < packs; first += std::int64_t{gridDim.x} * kThreads) {
    if (first + thread >= packs) continue;
    Floats<4> values = load<4>(k.values + 4 * (first + thread));
    for (float& value : values.at) value *= factor;
    store(values, k.values + 4 * (first + thread));
  }
  if (4 * packs + thread < k.count) k.values[4 * packs + thread] *= factor;
}

__global__ void __launch_bounds__(kThreads) bias_rows(const Matmul k) {
  strided(0, k.n, [&](std::int64_t column) {
    store_floats(load_floats<1>(k.bias, k.out_type, column), k.out, k.out_type,
                 blockIdx.x * k.out_stride + column);
  });
}

}  // namespace

void spread_bias(const Matmul& kernel, cudaStream_t stream) {
  Matmul resolved = kernel;
  resolved.out_stride = kernel.out_row();
  launch<bias_rows>(kernel.m, threads_for(kernel.n, kThreads), stream, resolved);
}

void run(const Fill& kernel, const Context& context) { run_elementwise(kernel, context.stream); }

void run(const Cast& kernel, const Context& context) {
  switch (kernel.from) {
    case DType::f32:
      if (kernel.to == DType::f16) return run_cast<Float16, float>(kernel, context.stream);
      return run_cast<BFloat16, float>(kernel, context.stream);
    case DType::f16:
      return run_cast<float, Float16>(kernel, context.stream);
    case DType::bf16:
      return run_cast<float, BFloat16>(kernel, context.stream);
    case DType::u8:
      return run_cast<float, std::uint8_t>(kernel, context.stream);
    case DType::i32:
      return run_cast<float, std::int32_t>(kernel, context.stream);
    case DType::i64:
      return run_cast<float, std::int64_t>(kernel, context.stream);
  }
}

void run(const Map& kernel, const Context& context) {
  with_type(kernel.type, [&]<class T>(T) {
    launch<map_elements<T>>(blocks_of_packs<T>(kernel.count), kThreads, context.stream, kernel);
  });
}

void run(const SwiGlu& kernel, const Context& context) {
  with_type(kernel.type, [&]<class T>(T) {
    launch<swiglu_elements<T>>(blocks_of_packs<T>(kernel.count), kThreads, context.stream, kernel);
  });
}

void run(const SwiGluGradient& kernel, const Context& context) {
  with_type(kernel.type, [&]<class T>(T) {
    launch<swiglu_gradient<T>>(blocks_of_packs<T>(kernel.count), kThreads, context.stream, kernel);
  });
}

void run(const Rescale& kernel, const Context& context) {
  const std::int64_t blocks = blocks_for(ceil_div<std::int64_t>(kernel.count, 4));
  launch<rescale>(std::min(blocks, kMostRescaleBlocks), kThreads, context.stream, kernel);
}

}  // namespace lockstep::detail::cuda
