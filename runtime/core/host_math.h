#pragma once

#include <cfenv>
#include <cstdint>

// Functions for host arithmetic that reaches the weights. libm's vary in the last bit with the processor;
// these use only IEEE operations, in a fixed order, and are never inlined into a caller's flags.
namespace lockstep::detail::host_math {

/// cos(pi * x).
double cos_pi(double x);

/// The natural logarithm.
double log(double x);

/// e ^ x, for x from -700 to 700.
double exp(double x);

/// base ^ exponent, for exponent >= 0.
double power(double base, std::int64_t exponent);

/// Two standard normal numbers from each pair of random words, by Box and Muller's transform, accurate to
/// about 1e-6.
void normal_pairs(const std::uint32_t* for_radius, const std::uint32_t* for_angle, int count, float* first,
                  float* second);

/// Puts this thread in round-to-nearest, whatever it inherited. With `flush_denormals`, denormal inputs and
/// results count as zero: decaying optimizer state would otherwise run many times slower on some processors.
void set_thread_modes(bool flush_denormals);

/// IEEE's default modes while this lives, for arithmetic on a thread that is not ours. A program that was
/// linked with -ffast-math, for one, flushes denormals on all of its threads.
class DefaultModes {
 public:
  DefaultModes();
  DefaultModes(const DefaultModes&) = delete;
  DefaultModes& operator=(const DefaultModes&) = delete;
  ~DefaultModes();

 private:
  std::fenv_t callers_;
};

}  // namespace lockstep::detail::host_math
