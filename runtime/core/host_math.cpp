#include "runtime/core/host_math.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace lockstep::detail::host_math {

double cos_pi(double x) {
  x = std::fabs(x - 2 * std::round(x / 2));  // exact, and in [0, 1]
  // Taylor's series about the nearest of 0, 1/2 and 1, so that those three are exact.
  const bool is_sine = x > 0.25 && x < 0.75;
  const double angle = std::numbers::pi * (is_sine ? 0.5 - x : std::fmin(x, 1 - x));
  double series = 1;
  for (int power = is_sine ? 19 : 18; power >= 2; power -= 2)
    series = 1 - series * angle * angle / (power * (power - 1));
  if (is_sine) return angle * series;
  return x < 0.5 ? series : -series;
}

double log(double x) {
  if (x == 0) return -std::numeric_limits<double>::infinity();
  if (!(x > 0)) return std::numeric_limits<double>::quiet_NaN();
  if (std::isinf(x)) return x;
  int exponent = 0;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --exponent;
  }
  // log(m) = 2 atanh(s), with |s| < 0.172.
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int odd = 23; odd >= 1; odd -= 2) series = series * s * s + 1.0 / odd;
  return 2 * s * series + exponent * std::numbers::ln2;
}

double exp(double x) {
  const double doublings = std::round(x / std::numbers::ln2), rest = x - doublings * std::numbers::ln2;
  double series = 1;
  for (int term = 16; term >= 1; --term) series = 1 + series * rest / term;
  return std::ldexp(series, static_cast<int>(doublings));
}

double power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

// Without branches or calls, so that it is vectorised: a large model has a billion of these to draw.
void normal_pairs(const std::uint32_t* __restrict for_radius, const std::uint32_t* __restrict for_angle,
                  int count, float* __restrict first, float* __restrict second) {
  for (int i = 0; i < count; ++i) {
    // A number in (0, 1] as 2^exponent * mantissa, with the mantissa between the square roots of 1/2 and 2.
    const float unit = (static_cast<float>(static_cast<std::int32_t>(for_radius[i] >> 1)) + 0.5F) * 0x1p-31F;
    const std::int32_t bits = std::bit_cast<std::int32_t>(unit), exponent = (bits - 0x3F3504F3) >> 23;
    const auto mantissa = std::bit_cast<float>(bits - exponent * (1 << 23));
    const float s = (mantissa - 1) / (mantissa + 1), s2 = s * s;
    const float log_mantissa = 2 * s * (1 + s2 * (1.0F / 3 + s2 * (1.0F / 5 + s2 * (1.0F / 7))));
    first[i] = -2 * (log_mantissa + static_cast<float>(exponent) * std::numbers::ln2_v<float>);
  }
  for (int i = 0; i < count; ++i) first[i] = std::sqrt(first[i]);
  for (int i = 0; i < count; ++i) {
    // Taylor's series at a quarter of the angle, which is then doubled twice.
    const float x = static_cast<float>(static_cast<std::int32_t>(for_angle[i])) *
                    (std::numbers::pi_v<float> * 0x1p-33F),
                x2 = x * x;
    const float sine =
        x * (1 - x2 * (1.0F / 6 - x2 * (1.0F / 120 - x2 * (1.0F / 5040 - x2 * (1.0F / 362880)))));
    const float cosine = 1 - x2 * (0.5F - x2 * (1.0F / 24 - x2 * (1.0F / 720 - x2 * (1.0F / 40320))));
    const float half_sine = 2 * sine * cosine, half_cosine = 1 - 2 * sine * sine;
    second[i] = first[i] * (2 * half_sine * half_cosine);
    first[i] *= 1 - 2 * half_sine * half_sine;
  }
}

void set_thread_modes(bool flush_denormals) {
  std::fesetenv(FE_DFL_ENV);
#if defined(__x86_64__)
  constexpr unsigned kDefault = 0x1F80, kFlushToZero = 0x8000, kDenormalsAreZero = 0x0040;
  _mm_setcsr(flush_denormals ? kDefault | kFlushToZero | kDenormalsAreZero : kDefault);
#elif defined(__aarch64__)
  constexpr std::uint64_t kFlushToZero = std::uint64_t{1} << 24;
  asm volatile("msr fpcr, %0" : : "r"(flush_denormals ? kFlushToZero : 0));
#endif
}

DefaultModes::DefaultModes() {
  std::fegetenv(&callers_);
  set_thread_modes(/*flush_denormals=*/false);
}

DefaultModes::~DefaultModes() { std::fesetenv(&callers_); }

}  // namespace lockstep::detail::host_math
