#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif

namespace lockstep::detail {

/// Raised by any change that alters the bits of training.
inline constexpr std::int64_t kNumericsVersion = 6;

/// Every tensor and shard starts on this boundary, so no element moves between a vector body and a tail.
inline constexpr std::size_t kAlignment = 256;

/// The elements of a block: the unit of norms and checksums. Parameters are padded to whole blocks, and
/// shards are whole blocks.
inline constexpr std::int64_t kBlock = 1024;

template <class T>
LOCKSTEP_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
LOCKSTEP_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr std::size_t aligned(std::size_t bytes) { return round_up(bytes, kAlignment); }
constexpr std::size_t float_bytes(std::int64_t count) {
  return static_cast<std::size_t>(count) * sizeof(float);
}

/// Rounds the bits of an fp32 number to bf16: to nearest, ties to even, and NaN to a quiet NaN.
LOCKSTEP_HOST_DEVICE constexpr std::uint16_t round_to_bf16(std::uint32_t bits) {
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t rounded =
      bits + 0x7FFFU + ((bits >> 16) & 1U);  // first, so that nvcc selects and does not branch
  return static_cast<std::uint16_t>((is_nan ? 0x7FC00000U : rounded) >> 16);
}

/// The half-open interval [begin, end).
struct Range {
  std::int64_t begin = 0, end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool operator==(const Range& other) const { return begin == other.begin && end == other.end; }
};

constexpr Range intersect(Range a, Range b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

}  // namespace lockstep::detail
