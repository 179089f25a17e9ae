#include <fmt/core.h>

#include <cmath>

#include "diagnostics/kernel_families.h"

namespace lockstep::detail::families {
namespace {

struct NormTypes {
  DType weight, activation;
  bool is_rms = false;
};

/// Rows far from 0, which a variance from the sum of squares gets wrong.
Normalize plain_normalize(KernelBench& b, Size rows, Size width, NormTypes types) {
  return {b.output(types.activation, rows * width),
          types.is_rms ? nullptr : b.output(rows),
          b.output(rows),
          b.input(b.random(rows * width, 28, 36)),
          b.input(types.weight, width),
          types.is_rms ? nullptr : b.input(types.weight, width),
          rows,
          width,
          1e-3F,
          types.activation,
          types.weight};
}

void add_normalizations(Cases& cases, Size samples, Size rows_per_sample, Size width, NormTypes types) {
  const Size rows = samples * rows_per_sample, n = rows * width;
  const std::string size = fmt::format("{}{} x {}, {} and {}", types.is_rms ? "rms " : "", rows, width,
                                       to_string(types.weight), to_string(types.activation));
  const bool needs_bf16 = types.weight == DType::bf16;
  cases.push_back({"normalize " + size, kSummation,
                   [=](KernelBench& b) { return plain_normalize(b, rows, width, types); }, needs_bf16});
  for (const bool flag : {false, true}) {
    const double tolerance = kSummation * std::sqrt(static_cast<double>(rows));
    const auto gradient = [=](KernelBench& b, bool is_frozen = false) {
      const Normalize forward = plain_normalize(b, rows, width, types);
      b.run_first(forward);
      return NormalizeGradient{b.output(n),
                               is_frozen ? nullptr : b.output(width),
                               is_frozen || types.is_rms ? nullptr : b.output(width),
                               b.input(types.activation, n),
                               forward.x,
                               forward.means,
                               forward.inverse_deviations,
                               forward.weight,
                               rows,
                               width,
                               types.activation,
                               types.weight,
                               flag};
    };
    cases.push_back(
        {"normalize_gradient " + size + (flag ? ", added" : ""), tolerance, gradient, needs_bf16});
    if (flag) {
      cases.push_back({"normalize_gradient " + size + ", frozen", tolerance,
                       [=](KernelBench& b) { return gradient(b, true); }, needs_bf16});
    }
    if (width % 8 != 0) continue;
    cases.push_back({"normalize_gradient " + size + (flag ? ", added, + dropped branch" : " + branch"),
                     tolerance,
                     [=](KernelBench& b) {
                       NormalizeGradient k = gradient(b);
                       if (flag || types.weight != DType::f32) k.dbranch = b.output(types.weight, n);
                       if (flag || types.weight == types.activation) k.dbranch_sums = b.output(width);
                       k.dropout = flag ? kSomeDropout : DropoutMask{};
                       k.rows_per_sample = rows_per_sample;
                       return k;
                     },
                     needs_bf16});
    cases.push_back({"normalize " + size + (flag ? " + dropped branch" : " + branch"), kSummation,
                     [=](KernelBench& b) {
                       Normalize k = plain_normalize(b, rows, width, types);
                       k.branch = b.input(types.weight, n);
                       k.sum = b.output(n);
                       k.dropout = flag ? kSomeDropout : DropoutMask{};
                       k.rows_per_sample = rows_per_sample;
                       return k;
                     },
                     needs_bf16});
  }
}

}  // namespace

void add_normalize_cases(Cases& cases) {
  for (const NormTypes types : {NormTypes{DType::f32, DType::f32},
                                {DType::bf16, DType::bf16},
                                {DType::bf16, DType::f32},
                                {DType::f16, DType::f16},
                                {DType::f16, DType::f32},
                                {DType::f32, DType::f32, true},
                                {DType::bf16, DType::bf16, true}}) {
    for (const auto& [samples, rows_per_sample, width] :
         {std::tuple{1, 1, 1}, {3, 23, 8}, {2, 3, 37}, {2, 5, 768}, {5, 1, 1027}, {2, 3, 4200}})
      add_normalizations(cases, samples, rows_per_sample, width, types);
  }
  add_normalizations(cases, 1, 4201, 12, {DType::f32, DType::f32});
}

}  // namespace lockstep::detail::families
