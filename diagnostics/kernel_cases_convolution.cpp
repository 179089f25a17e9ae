#include <fmt/core.h>

#include <cmath>

#include "diagnostics/kernel_families.h"

namespace lockstep::detail::families {
namespace {

/// For a sum of that many products of numbers up to 1. tf32 may cut each factor short by 2^-10 of itself.
double tolerance_of(const Convolution& shape, Size terms) {
  const auto count = static_cast<double>(terms);
  return shape.tf32 ? 0x1p-9 * std::sqrt(count) : kSummation * std::sqrt(1 + count / 64);
}

PackedFilters unfilled_filters(KernelBench& b, const Convolution& shape, bool for_gradient) {
  const PackedSizes sizes = b.packed_sizes(shape);
  const std::size_t bytes = for_gradient && sizes.input_gradient > 0 ? sizes.input_gradient : sizes.forward;
  return {b.input(shape.type, shape.filter_count()), b.scratch(bytes)};
}

Convolve forward_of(KernelBench& b, const Convolution& shape, PackedFilters filters) {
  return {b.output(shape.type, shape.windows.out_pixels() * shape.filters),
          b.input(shape.type, shape.windows.in_count()), filters, shape};
}

ConvolveInputGradient input_gradient_of(KernelBench& b, const Convolution& shape, PackedFilters filters) {
  return {b.output(shape.type, shape.windows.in_count()),
          b.input(shape.type, shape.windows.out_pixels() * shape.filters), filters, shape};
}

/// As a step's second micro-batch does: the filters that the first has packed serve other images.
Kernel after_a_first_pass(KernelBench& b, const Convolution& shape, bool ends_with_gradient) {
  PackedFilters forward = unfilled_filters(b, shape, false);
  b.run_first(forward_of(b, shape, forward));
  forward.is_filled = true;
  const std::size_t own_bytes = b.packed_sizes(shape).input_gradient;
  PackedFilters backward = own_bytes > 0 ? PackedFilters{forward.plain, b.scratch(own_bytes)} : forward;
  b.run_first(input_gradient_of(b, shape, backward));
  backward.is_filled = true;
  if (ends_with_gradient) return input_gradient_of(b, shape, backward);
  return forward_of(b, shape, forward);
}

void add_convolutions(Cases& cases, const Convolution& shape, bool reuses_filters) {
  const Windows& w = shape.windows;
  const auto add = [&](const char* kernel, double tolerance, std::function<Kernel(KernelBench&)> make) {
    cases.push_back(
        {fmt::format("{} {} {} x {} x {} x {} by {} of {} x {}, stride {}, padding {}", kernel,
                     shape.tf32 ? "tf32" : to_string(shape.type), w.samples, w.height, w.width, w.channels,
                     shape.filters, w.window_height, w.window_width, w.stride, w.padding),
         tolerance, std::move(make), shape.tf32 || shape.type == DType::bf16, /*convolves=*/true});
  };
  const Size window = w.window_height * w.window_width;
  add("convolve", tolerance_of(shape, window * w.channels),
      [=](KernelBench& b) { return forward_of(b, shape, unfilled_filters(b, shape, false)); });
  add("convolve_input_gradient", tolerance_of(shape, window * shape.filters),
      [=](KernelBench& b) { return input_gradient_of(b, shape, unfilled_filters(b, shape, true)); });
  add("convolve_filter_gradient", tolerance_of(shape, w.out_pixels()) + rounding_to(shape.type),
      [=](KernelBench& b) {
        return ConvolveFilterGradient{b.output(shape.filter_count()),
                                      b.input(shape.type, w.out_pixels() * shape.filters),
                                      b.input(shape.type, w.in_count()), shape};
      });
  if (!reuses_filters) return;
  const double tolerance = tolerance_of(shape, window * std::max(w.channels, shape.filters));
  add("convolve with filled filters", tolerance,
      [=](KernelBench& b) { return after_a_first_pass(b, shape, false); });
  add("convolve_input_gradient with filled filters", tolerance,
      [=](KernelBench& b) { return after_a_first_pass(b, shape, true); });
}

}  // namespace

void add_convolution_cases(Cases& cases) {
  constexpr Convolution kShapes[] = {
      {{1, 1, 1, 1, 1, 1}, 1},
      {{2, 12, 9, 1, 3, 3, 1, 1}, 8},    // grey images
      {{2, 18, 15, 3, 7, 7, 2, 3}, 16},  // ResNet's first layer
      {{3, 6, 5, 16, 3, 3, 1, 1}, 24},
      {{2, 8, 7, 8, 3, 3, 2, 1}, 16},
      {{2, 6, 5, 24, 1, 1, 2, 0}, 40},  // a shortcut, which skips pixels
      {{2, 3, 2, 264, 1, 1}, 72},
      {{3, 1, 1, 136, 3, 3, 1, 1}, 40},  // all but the middle of the window is padding
      {{2, 10, 8, 5, 2, 3, 3, 0}, 7},    // the last rows and columns are in no window
      {{1, 4, 6, 7, 5, 1, 1, 2}, 1}};
  for (const auto& [type, tf32] :
       {std::pair(DType::f32, false), {DType::f32, true}, {DType::bf16, false}, {DType::f16, false}}) {
    for (Convolution shape : kShapes) {
      shape.type = type;
      shape.tf32 = tf32;
      add_convolutions(cases, shape, /*reuses_filters=*/shape.windows.stride > 1 && !tf32);
    }
  }
  // Wide enough for Winograd's transform on a CPU: odd sides, and more tiles than go through at once.
  add_convolutions(cases, {{3, 11, 9, 32, 3, 3, 1, 1}, 48}, /*reuses_filters=*/true);
  // With so few tiles it transforms the filters as it goes, in whole blocks and a part of one.
  add_convolutions(cases, {{2, 5, 4, 48, 3, 3, 1, 1}, 80}, /*reuses_filters=*/true);
  // A CPU unfolds the windows of so few pixels: an odd number of them, and two blocks of channels.
  for (const DType type : {DType::f32, DType::bf16})
    add_convolutions(cases, {{1, 25, 21, 80, 4, 4, 2, 2}, 35, type}, /*reuses_filters=*/false);
}

}  // namespace lockstep::detail::families
