// The CUDA C++ dialect for a host compiler. cuda_sim_kernels() includes it ahead of each .cu file.
#pragma once

#include <cuda_runtime.h>
#include <math.h>  // NOLINT(modernize-deprecated-headers): device code calls the overloads without std::

#include <bit>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "tests/cuda_sim/kernel.h"
#include "tests/cuda_sim/ptx.h"

// Kernels are compiled with the sanitizers' instrumentation but without their run-time libraries. Renaming
// the calls in this file alone sends them to kernel_checks.cpp, even in a program that links the real ones.
asm(R"(
  .irp size, 1, 2, 4, 8, 16, N
  .set __asan_load\size\()_noabort, cuda_sim_access_\size
  .set __asan_store\size\()_noabort, cuda_sim_access_\size
  .endr
  .irp event, handle_no_return, before_dynamic_init, after_dynamic_init
  .set __asan_\event, cuda_sim_ignore
  .endr
  .set __ubsan_handle_type_mismatch_v1, cuda_sim_misaligned
  .set __ubsan_handle_out_of_bounds, cuda_sim_index_out_of_bounds
  .set memcpy, cuda_sim_memmove
  .set memmove, cuda_sim_memmove
  .set memset, cuda_sim_memset
)");

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's

// Flattening keeps the linker from choosing another file's unchecked copy of an inline function.
#undef __global__
#define __global__ __attribute__((flatten))
// Blocks run one at a time, so they can take turns at one variable.
#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)

static constexpr const uint3& threadIdx = cuda_sim::position.thread;
static constexpr const uint3& blockIdx = cuda_sim::position.block;
static constexpr const dim3& blockDim = cuda_sim::position.block_size;
static constexpr const dim3& gridDim = cuda_sim::position.grid_size;
inline constexpr int warpSize = cuda_sim::kWarpSize;

namespace cuda_sim {

/// Stands for `kernel<<<grid, block, shared_bytes, stream>>>(args...)`, and returns the launch's status.
template <class... Params, class... Args>
cudaError_t launch(void (*kernel)(Params...), dim3 grid, dim3 block, std::size_t shared_bytes,
                   cudaStream_t stream, Args&&... args) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "kernel parameters are copied as bytes");
  const auto bind = [kernel](Params... params) { return [kernel, params...] { kernel(params...); }; };
  const auto closure = bind(std::forward<Args>(args)...);
  using Closure = decltype(closure);
  static_assert(sizeof(Closure) <= kMaxParameterBytes + alignof(Closure), "kernel parameters exceed 4 KiB");
  const auto run_thread = [](const void* copy) { (*static_cast<Closure*>(copy))(); };
  return enqueue_launch({reinterpret_cast<const void*>(kernel), typeid(void(Params...)).name(), grid, block,
                         shared_bytes, run_thread, &closure, sizeof closure},
                        stream);
}

/// Stands for `extern __shared__ T memory[]`.
template <class T>
T* dynamic_shared() {
  return static_cast<T*>(position.dynamic_shared);
}

template <class T>
T shuffle(unsigned mask, T value, int source_lane, int width) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "shuffles move 4 or 8 bytes");
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  if (width < 1 || width > kWarpSize || (width & (width - 1)) != 0)
    trap("a shuffle's width is not 1, 2, 4 ... 32");
  const std::uint64_t bits =
      warp_barrier(WarpOperation::kShuffle, mask, std::bit_cast<Bits>(value), source_lane);
  return std::bit_cast<T>(static_cast<Bits>(bits));
}

/// The first lane of the caller's group of `width` lanes.
inline int first_lane(int width) { return position.lane & -width; }

}  // namespace cuda_sim

// Barriers, shuffles and votes.

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  cuda_sim::block_barrier({file, line});
}

inline void __syncwarp(unsigned mask = 0xffffffff) {
  cuda_sim::warp_barrier(cuda_sim::WarpOperation::kSync, mask, 0, 0);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source_lane, int width = warpSize) {
  return cuda_sim::shuffle(mask, value, cuda_sim::first_lane(width) + (source_lane & (width - 1)), width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int lane = cuda_sim::position.lane;
  const int source = lane - static_cast<int>(delta % warpSize);
  return cuda_sim::shuffle(mask, value, source < cuda_sim::first_lane(width) ? lane : source, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const int lane = cuda_sim::position.lane;
  const int source = lane + static_cast<int>(delta % warpSize);
  return cuda_sim::shuffle(mask, value, source < cuda_sim::first_lane(width) + width ? source : lane, width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  const int lane = cuda_sim::position.lane;
  const int source = lane ^ (lane_mask & (warpSize - 1));
  return cuda_sim::shuffle(mask, value, source < cuda_sim::first_lane(width) + width ? source : lane, width);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return static_cast<unsigned>(cuda_sim::warp_barrier(cuda_sim::WarpOperation::kVote, mask, predicate, 0));
}

[[noreturn]] inline void __trap() { cuda_sim::trap("__trap() was called"); }

// Memory. Threads switch only at barriers, so every read-modify-write is atomic.

inline void __threadfence() {}

template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value);
}
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return atomicExch(address, *address + value);
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
  return atomicExch(address, *address >= last ? 0 : *address + 1);
}

// Integers and bits.

inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>(std::uint64_t{a} * b >> 32); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }

template <class A, class B, class Common = std::common_type_t<A, B>>
requires std::is_arithmetic_v<Common> Common min(A a, B b) {
  if constexpr (std::is_floating_point_v<Common>) return fmin(a, b);
  return static_cast<Common>(b) < static_cast<Common>(a) ? static_cast<Common>(b) : static_cast<Common>(a);
}
template <class A, class B, class Common = std::common_type_t<A, B>>
requires std::is_arithmetic_v<Common> Common max(A a, B b) {
  if constexpr (std::is_floating_point_v<Common>) return fmax(a, b);
  return static_cast<Common>(b) > static_cast<Common>(a) ? static_cast<Common>(b) : static_cast<Common>(a);
}

// Floating point. Kernels are compiled without contraction, so each operator rounds once.

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fdividef(float a, float b) { return a / b; }

namespace cuda_sim {
inline float rounded_from(double (*function)(double), float value) {
  return static_cast<float>(function(value));
}
inline float rsqrt(double value) { return static_cast<float>(1 / sqrt(value)); }
}  // namespace cuda_sim

// Macros, because some versions of glibc declare these names themselves.
#define rsqrtf cuda_sim::rsqrt
// Rounded from double, since the float functions' last bits differ between versions of the C library.
#define expf(value) cuda_sim::rounded_from(::exp, value)
#define logf(value) cuda_sim::rounded_from(::log, value)
#define log2f(value) cuda_sim::rounded_from(::log2, value)

// NOLINTEND(bugprone-reserved-identifier)
