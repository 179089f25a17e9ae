#include "runtime/cpu/winograd.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/winograd.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/tiles_inl.h"

// A tile of the output is A^T [(G g G^T) * (B^T d B)] A, for its filter g and its 4 x 4 inputs d. Summed over
// channels, each of the 16 points is a matrix product.

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kPoints = 16, kTaps = 9;
constexpr std::int64_t kChunk = 64;  // the tiles that are transformed at a time

constexpr std::int64_t kBlockInputs = 32;  // of the filters that are not kept

HWY_INLINE void prefetch_rows(const float* matrix, std::int64_t stride, Range rows, std::int64_t width) {
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    for (std::int64_t i = 0; i < width; i += kMaxLanes) __builtin_prefetch(matrix + row * stride + i, 0, 2);
  }
}

// Each of these is one matrix, applied to vectors that lie `step` apart.
struct TimesBTransposed {
  static constexpr int kIn = 4, kOut = 4;
  HWY_INLINE static void apply(const Floats* x, Floats* y, std::ptrdiff_t step) {
    y[0] = hn::Sub(x[0], x[2 * step]);
    y[step] = hn::Add(x[step], x[2 * step]);
    y[2 * step] = hn::Sub(x[2 * step], x[step]);
    y[3 * step] = hn::Sub(x[step], x[3 * step]);
  }
};

struct TimesG {
  static constexpr int kIn = 3, kOut = 4;
  HWY_INLINE static void apply(const Floats* x, Floats* y, std::ptrdiff_t step) {
    const Floats ends = hn::Add(x[0], x[2 * step]);
    y[0] = x[0];
    y[step] = hn::Mul(hn::Add(ends, x[step]), splat(0.5F));
    y[2 * step] = hn::Mul(hn::Sub(ends, x[step]), splat(0.5F));
    y[3 * step] = x[2 * step];
  }
};

struct TimesGTransposed {
  static constexpr int kIn = 4, kOut = 3;
  HWY_INLINE static void apply(const Floats* x, Floats* y, std::ptrdiff_t step) {
    const Floats middle = hn::Mul(hn::Add(x[step], x[2 * step]), splat(0.5F));
    y[0] = hn::Add(x[0], middle);
    y[step] = hn::Mul(hn::Sub(x[step], x[2 * step]), splat(0.5F));
    y[2 * step] = hn::Add(middle, x[3 * step]);
  }
};

struct TimesA {
  static constexpr int kIn = 2, kOut = 4;
  HWY_INLINE static void apply(const Floats* x, Floats* y, std::ptrdiff_t step) {
    y[0] = x[0];
    y[step] = hn::Add(x[0], x[step]);
    y[2 * step] = hn::Sub(x[0], x[step]);
    y[3 * step] = hn::Neg(x[step]);
  }
};

struct TimesATransposed {
  static constexpr int kIn = 4, kOut = 2;
  HWY_INLINE static void apply(const Floats* x, Floats* y, std::ptrdiff_t step) {
    y[0] = hn::Add(hn::Add(x[0], x[step]), x[2 * step]);
    y[step] = hn::Sub(hn::Sub(x[step], x[2 * step]), x[3 * step]);
  }
};

/// T x T^T. `read` and `write` take an element's index, row by row.
template <class T, class Read, class Write>
HWY_INLINE void transform(const Read& read, const Write& write) {
  Floats x[kPoints], half[kPoints], y[kPoints];
#pragma GCC unroll 4
  for (std::ptrdiff_t row = 0; row < T::kIn; ++row) {
#pragma GCC unroll 4
    for (int column = 0; column < T::kIn; ++column) x[4 * row + column] = read(row * T::kIn + column);
    T::apply(x + 4 * row, half + 4 * row, 1);
  }
#pragma GCC unroll 4
  for (int column = 0; column < T::kOut; ++column) {
    T::apply(half + column, y + column, 4);
#pragma GCC unroll 4
    for (std::ptrdiff_t row = 0; row < T::kOut; ++row) write(row * T::kOut + column, y[4 * row + column]);
  }
}

/// A matrix for each point. They lie an odd number of cache lines apart.
struct Points {
  Dense all;
  std::int64_t stride;

  static Points take(Workspace& workspace, std::int64_t rows, std::int64_t stride) {
    return {workspace.take(kPoints, staggered(rows * stride)), stride};
  }
  Dense at(std::int64_t point) const { return {all.row(point), stride}; }
};

/// Cuts images into tiles of 2 x 2 pixels, row by row.
class Tiling {
 public:
  explicit Tiling(const Windows& w) : w_(w), across_((w.width + 1) / 2), down_((w.height + 1) / 2) {}

  std::int64_t count() const { return w_.samples * down_ * across_; }

  /// The pixels of the square of that side around a tile; -1 where it leaves the image.
  template <int kSide>
  HWY_INLINE auto pixels(std::int64_t tile) const {
    const std::int64_t margin = (kSide - 2) / 2, sample = tile / across_ / down_;
    const std::int64_t top = tile / across_ % down_ * 2 - margin, left = tile % across_ * 2 - margin;
    std::array<std::int64_t, std::size_t{kSide} * kSide> found{};
    for (int i = 0; i < kSide * kSide; ++i) {
      const std::int64_t y = top + i / kSide, x = left + i % kSide;
      found[i] =
          y >= 0 && y < w_.height && x >= 0 && x < w_.width ? (sample * w_.height + y) * w_.width + x : -1;
    }
    return found;
  }

  /// Fills a row of `to` for each tile.
  template <class T>
  void transform_images(Points to, const float* images, std::int64_t channels, Range tiles) const {
    for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const auto from = pixels<T::kIn>(tile);
      for (std::int64_t c = 0; c < channels; c += kLanes) {
        transform<T>([&](std::int64_t i)
                         HWY_ATTR { return from[i] < 0 ? splat(0) : load(images + from[i] * channels + c); },
                     [&](std::int64_t point, Floats y)
                         HWY_ATTR { store(y, to.at(point).row(tile - tiles.begin) + c); });
      }
    }
  }

 private:
  Windows w_;
  std::int64_t across_, down_;
};

/// Plain filters. The input's gradient is a convolution too, whose filters are turned half a circle and swap
/// their inputs and outputs.
class Filters {
 public:
  Filters(const void* plain, std::int64_t inputs, std::int64_t outputs, bool turned)
      : plain_(static_cast<const float*>(plain)),
        input_step_(turned ? outputs * kTaps : kTaps),
        output_step_(turned ? kTaps : inputs * kTaps),
        turned_(turned) {}

  /// Fills a row of `to` for each input.
  void transform_block(Points to, Range inputs, Range outputs) const {
    turned_ ? transform_block<true>(to, inputs, outputs) : transform_block<false>(to, inputs, outputs);
  }

  /// One of `kPoints` parts of a block.
  HWY_INLINE void prefetch(Range inputs, Range outputs, std::int64_t part) const {
    const Range rows = turned_ ? inputs : outputs;
    prefetch_rows(plain_ + inputs.begin * input_step_ + outputs.begin * output_step_,
                  turned_ ? input_step_ : output_step_,
                  {rows.size() * part / kPoints, rows.size() * (part + 1) / kPoints},
                  (turned_ ? outputs : inputs).size() * kTaps);
  }

 private:
  template <bool kTurned>
  HWY_NOINLINE void transform_block(const Points to, Range inputs, Range outputs) const {
    const std::int64_t step = kTurned ? kTaps : output_step_;
    for (std::int64_t i = 0; i < outputs.size(); i += kLanes) {
      const float* from = plain_ + inputs.begin * input_step_ + (outputs.begin + i) * step;
      for (std::int64_t row = 0; row < inputs.size(); ++row, from += input_step_) {
        Floats taps[3][4];  // from taps 0, 4 and 5, which reads nothing past a filter
#pragma GCC unroll 3
        for (int part = 0; part < 3; ++part) {
          load_four_columns(
              [=](std::int64_t lane) -> const void* { return from + std::min(4 * part, 5) + lane * step; },
              taps[part]);
        }
        const auto tap = [&](std::int64_t at)
                             HWY_ATTR { return at == 8 ? taps[2][3] : taps[at / 4][at % 4]; };
        transform<TimesG>([&](std::int64_t at) HWY_ATTR { return tap(kTurned ? kTaps - 1 - at : at); },
                          [&](std::int64_t point, Floats y)
                              HWY_ATTR { store(y, to.at(point).row(row) + i); });
      }
    }
  }

  const float* plain_;
  std::int64_t input_step_, output_step_;
  bool turned_;
};

/// Transforms a block of the filters at a time, just before its only use, and fetches the next meanwhile.
void multiply_by_plain(Points sums, Points images, std::int64_t tiles, const Filters& filters, Points block,
                       std::int64_t inputs, Range panel, Range next_panel) {
  for (std::int64_t first = 0; first < inputs; first += kBlockInputs) {
    const std::int64_t end = std::min(first + kBlockInputs, inputs), next = end % inputs;
    filters.transform_block(block, {first, end}, panel);
    for (std::int64_t point = 0; point < kPoints; ++point) {
      filters.prefetch({next, std::min(next + kBlockInputs, inputs)}, next > 0 ? panel : next_panel, point);
      multiply({sums.at(point), first > 0}, plain(images.at(point).from(0, first)), block.at(point), tiles,
               panel.size(), end - first, /*pairs=*/false);
    }
  }
}

}  // namespace

std::size_t convolve_in_tiles(const Convolve& k, bool turned, std::byte* memory) {
  const Tiling tiling(k.shape.windows);
  const std::int64_t inputs = turned ? k.shape.filters : k.shape.windows.channels;
  const std::int64_t outputs = turned ? k.shape.windows.channels : k.shape.filters;
  const std::int64_t chunk = ceil_div(tiling.count(), ceil_div(tiling.count(), kChunk));
  Workspace workspace(memory);
  const Points images = Points::take(workspace, chunk, staggered(inputs));
  const Points sums = Points::take(workspace, chunk, kTileColumns);
  const bool keeps_filters = winograd::packed_bytes(k.shape) > 0;
  const Points block = Points::take(workspace, keeps_filters ? 0 : kBlockInputs, kTileColumns);
  if (memory == nullptr) return workspace.used();

  const Filters filters(k.filters.plain, inputs, outputs, turned);
  const auto panel_from = [&](std::int64_t first) {
    return Range{std::min(first, outputs), std::min(first + kTileColumns, outputs)};
  };
  for (std::int64_t begin = 0; begin < tiling.count(); begin += chunk) {
    const Range tiles{begin, std::min(begin + chunk, tiling.count())};
    tiling.transform_images<TimesBTransposed>(images, static_cast<const float*>(k.x), inputs, tiles);
    for (std::int64_t first = 0; first < outputs; first += kTileColumns) {
      const std::int64_t width = panel_from(first).size();
      if (keeps_filters) {  // as [panels of outputs][points][inputs][the panel's outputs]
        const Points panel{{static_cast<float*>(k.filters.packed) + first * kPoints * inputs, inputs * width},
                           width};
        if (begin == 0 && !k.filters.is_filled)
          filters.transform_block(panel, {0, inputs}, panel_from(first));
        for (std::int64_t point = 0; point < kPoints; ++point) {
          multiply(into(sums.at(point)), plain(images.at(point)), panel.at(point), tiles.size(), width,
                   inputs,
                   /*pairs=*/false, /*fetches_next=*/point + 1 < kPoints);
        }
      } else {
        multiply_by_plain(sums, images, tiles.size(), filters, block, inputs, panel_from(first),
                          panel_from(first + kTileColumns));
      }
      float* const out = static_cast<float*>(k.out) + first;
      for (std::int64_t row = 0; row < tiles.size(); ++row) {
        const auto to = tiling.pixels<2>(begin + row);
        for (std::int64_t i = 0; i < width; i += kLanes) {
          transform<TimesATransposed>([&](std::int64_t point)
                                          HWY_ATTR { return load(sums.at(point).row(row) + i); },
                                      [&](std::int64_t at, Floats y) HWY_ATTR {
                                        if (to[at] >= 0) store(y, out + to[at] * outputs + i);
                                      });
        }
      }
    }
  }
  return workspace.used();
}

// G^T [the sum over tiles of (B^T d B) * (A upstream A^T)] G, a block of channels and filters at a time.
std::size_t filter_gradient_in_tiles(const ConvolveFilterGradient& k, std::byte* memory) {
  constexpr std::int64_t kChannels = kMaxLanes;  // of a block
  const Tiling tiling(k.shape.windows);
  const std::int64_t channels = k.shape.windows.channels, filters = k.shape.filters;
  const std::int64_t chunk = ceil_div(tiling.count(), ceil_div(tiling.count(), kChunk));
  const bool keeps_sums = tiling.count() > chunk;
  Workspace workspace(memory);
  const Points images = Points::take(workspace, chunk, staggered(channels));
  const Points upstream = Points::take(workspace, chunk, staggered(filters));
  const Points all_sums = Points::take(
      workspace, keeps_sums ? channels * ceil_div(filters, kTileColumns) : kChannels, kTileColumns);
  const Dense taps = workspace.take(kChannels * kTaps, staggered(kTileColumns));
  if (memory == nullptr) return workspace.used();

  for (std::int64_t begin = 0; begin < tiling.count(); begin += chunk) {
    const Range tiles{begin, std::min(begin + chunk, tiling.count())};
    tiling.transform_images<TimesBTransposed>(images, static_cast<const float*>(k.x), channels, tiles);
    tiling.transform_images<TimesA>(upstream, static_cast<const float*>(k.upstream), filters, tiles);
    const std::int64_t height = keeps_sums ? channels : kChannels;
    for (std::int64_t filter = 0; filter < filters; filter += kTileColumns) {
      const std::int64_t width = std::min(kTileColumns, filters - filter);
      const Points sums{all_sums.all.from(0, keeps_sums ? filter * channels : 0), kTileColumns};
      for (std::int64_t channel = 0; channel < channels; channel += kChannels) {
        float* const out = k.dfilters + (filter * channels + channel) * kTaps;
        for (std::int64_t point = 0; channel % height == 0 && point < kPoints; ++point) {
          if (!keeps_sums)
            prefetch_rows(out, channels * kTaps, {width * point / kPoints, width * (point + 1) / kPoints},
                          kChannels * kTaps);
          multiply({sums.at(point), begin > 0}, transposed(images.at(point).from(0, channel)),
                   upstream.at(point).from(0, filter), height, width, tiles.size(), /*pairs=*/false);
        }
        if (tiles.end < tiling.count()) continue;
        for (std::int64_t row = 0; row < kChannels; ++row) {
          for (std::int64_t i = 0, from = channel % height + row; i < width; i += kLanes) {
            transform<TimesGTransposed>(
                [&](std::int64_t point) HWY_ATTR { return load(sums.at(point).row(from) + i); },
                [&](std::int64_t tap, Floats y) HWY_ATTR { store(y, taps.row(row * kTaps + tap) + i); });
          }
        }
        pack({out, channels * kTaps}, {taps.data, DType::f32, taps.stride, true}, width, kChannels * kTaps,
             /*pairs=*/false);
      }
    }
  }
  return workspace.used();
}

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail::cpu {

HWY_EXPORT(convolve_in_tiles);
HWY_EXPORT(filter_gradient_in_tiles);

bool winograd::pays(const Convolution& shape) {
  const Windows& w = shape.windows;
  const auto is_wide = [](std::int64_t channels) { return channels >= 32 && channels % 16 == 0; };
  return shape.type == DType::f32 && w.window_height == 3 && w.window_width == 3 && w.stride == 1 &&
         w.padding == 1 && w.height >= 4 && w.width >= 4 && is_wide(w.channels) && is_wide(shape.filters);
}

// Filters that meet few tiles would take longer to read in their larger form than to transform again.
std::size_t winograd::packed_bytes(const Convolution& shape) {
  const Windows& w = shape.windows;
  const bool has_few_tiles = w.samples * ((w.height + 1) / 2) * ((w.width + 1) / 2) < 32;
  return has_few_tiles ? 0 : float_bytes(shape.filter_count() / 9 * 16);
}

std::size_t winograd::run(const Convolve& kernel, std::byte* workspace) {
  return HWY_DYNAMIC_DISPATCH(convolve_in_tiles)(kernel, false, workspace);
}

std::size_t winograd::run(const ConvolveInputGradient& k, std::byte* workspace) {
  return HWY_DYNAMIC_DISPATCH(convolve_in_tiles)({k.dx, k.upstream, k.filters, k.shape}, true, workspace);
}

std::size_t winograd::run(const ConvolveFilterGradient& kernel, std::byte* workspace) {
  return HWY_DYNAMIC_DISPATCH(filter_gradient_in_tiles)(kernel, workspace);
}

}  // namespace lockstep::detail::cpu
#endif
