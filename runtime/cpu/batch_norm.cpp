#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/batch_norm.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/sums_inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {

/// Takes one vector of columns over a few rows at a time, so that the columns' values stay in registers and
/// the rows in the cache. `visitor_of(column, left)` returns the function that gets each element's index.
template <class VisitorOf>
HWY_INLINE void for_each_strip(std::int64_t rows, std::int64_t columns, const VisitorOf& visitor_of) {
  const std::int64_t band = std::clamp<std::int64_t>(4096 / columns, 8, 128);
  for (std::int64_t row = 0; row < rows; row += band) {
    for_each_vector(columns, [&](std::int64_t column, std::int64_t left) LOCKSTEP_INLINED {
      const auto visit = visitor_of(column, left);
      for (std::int64_t i = row * columns + column, end = std::min(row + band, rows) * columns; i < end;
           i += columns)
        visit(i);
    });
  }
}

/// The elements of a band of `for_each_strip`, about.
HWY_INLINE std::int64_t band_ahead(std::int64_t columns) {
  return std::max<std::int64_t>(4096 / columns, 8) * columns;
}

/// Strips go through these arrays in an order that the processor does not foresee. Any may be null.
template <DType type, class... Arrays>
HWY_INLINE void prefetch_each(std::int64_t i, Arrays... arrays) {
  ((arrays != nullptr ? Source{arrays, type}.prefetch(i) : void()), ...);
}

void column_moments(ColumnMoments k, std::byte* workspace) {
  const Source x{k.x, k.type};
  const std::int64_t columns = k.columns;
  float* const origins = k.means;  // until the means are known
  for (std::int64_t column = 0; column < columns; column += kLanes) {
    const auto sample = [&](int which) HWY_ATTR {
      return x.at(k.sampled_row(which) * columns + column, columns - column);
    };
    store(formula::median(sample(0), sample(1), sample(2)), origins + column, columns - column);
  }
  sum_columns<2>(
      k.rows, columns, workspace,
      [=](std::int64_t column, std::int64_t left) LOCKSTEP_INLINED {
        return [=, origin = load(origins + column, left)](std::int64_t row, Floats* sums) HWY_ATTR {
          const Floats distance = x.at(row * columns + column, left) - origin;
          sums[0] = sums[0] + distance;
          sums[1] = hn::MulAdd(distance, distance, sums[1]);
        };
      },
      [&](std::int64_t column, std::int64_t left, Floats* sums) HWY_ATTR {
        formula::to_moments(sums[0], sums[1], load(origins + column, left), static_cast<float>(k.rows));
        store(sums[0], k.means + column, left);
        store(sums[1], k.variances + column, left);
      });
}

/// What a strip's columns are normalised by.
struct StripNorm {
  Floats mean, inverse, scale, bias;

  HWY_INLINE StripNorm(const ColumnNorm& norm, const void* biases, std::int64_t column, std::int64_t left)
      : mean(load(norm.means + column, left)),
        inverse(formula::inverse_deviation(load(norm.variances + column, left, 1), norm.eps)),
        scale(inverse * Source{norm.weight, norm.type}.at(column, left)),
        bias(biases != nullptr ? Source{biases, norm.type}.at(column, left) : splat(0)) {}

  HWY_INLINE Floats of_centred(Floats centred) const { return hn::MulAdd(centred, scale, bias); }
};

/// Zeros, if there is no array.
HWY_INLINE Floats optional_at(const void* array, DType type, std::int64_t i, std::int64_t left) {
  return array != nullptr ? Source{array, type}.at(i, left) : splat(0);
}

template <DType type>
void normalize_columns_as(const NormalizeColumns k) {
  const std::int64_t ahead = band_ahead(k.norm.columns);
  for_each_strip(k.norm.rows, k.norm.columns, [&](std::int64_t column, std::int64_t left) LOCKSTEP_INLINED {
    return [=, norm = StripNorm(k.norm, k.bias, column, left)](std::int64_t i) LOCKSTEP_INLINED {
      prefetch_each<type>(i + ahead, k.norm.x, k.residual, k.out);
      const Floats y = norm.of_centred(Source{k.norm.x, type}.at(i, left) - norm.mean) +
                       optional_at(k.residual, type, i, left);
      Target{k.out, type}.set(i, left, k.relu ? hn::IfThenZeroElse(y <= splat(0), y) : y);
    };
  });
}

/// The gradient that gets through the ReLU.
template <DType type>
HWY_INLINE Floats gradient_at(const NormalizeColumnsGradient& k, const StripNorm& norm, Floats centred,
                              std::int64_t i, std::int64_t left) {
  const Floats g = Source{k.upstream, type}.at(i, left) + optional_at(k.addend, type, i, left);
  if (k.rectified == nullptr && k.bias == nullptr) return g;
  const Floats y = k.rectified != nullptr ? Source{k.rectified, type}.at(i, left) : norm.of_centred(centred);
  return hn::IfThenZeroElse(y <= splat(0), g);
}

template <DType type>
void normalize_columns_gradient_as(const NormalizeColumnsGradient k, std::byte* workspace) {
  const Source x{k.norm.x, type};
  const std::int64_t columns = k.norm.columns, ahead = band_ahead(columns);
  sum_columns<2>(
      k.norm.rows, columns, workspace,
      [&](std::int64_t column, std::int64_t left) LOCKSTEP_INLINED {
        return [=, norm = StripNorm(k.norm, k.bias, column, left)](std::int64_t row,
                                                                   Floats* sums) LOCKSTEP_INLINED {
          const std::int64_t i = row * columns + column;
          prefetch_each<type>(i + ahead, k.norm.x, k.upstream, k.addend, k.rectified, k.dresidual);
          const Floats centred = x.at(i, left) - norm.mean, g = gradient_at<type>(k, norm, centred, i, left);
          sums[0] = sums[0] + g;
          sums[1] = hn::MulAdd(g, centred, sums[1]);
          if (k.dresidual != nullptr) Target{k.dresidual, type}.set(i, left, g);
        };
      },
      [&](std::int64_t column, std::int64_t left, Floats* sums) HWY_ATTR {
        store(sums[0], k.dbias + column, left);
        store(sums[1] * StripNorm(k.norm, nullptr, column, left).inverse, k.dweight + column, left);
      });
  for (std::int64_t column = 0; column < columns; ++column) {
    if (k.means.out != nullptr) k.means.out[column] = k.norm.means[column] * k.means.factor;
    if (k.variances.out != nullptr) k.variances.out[column] = k.norm.variances[column] * k.variances.factor;
  }
  if (k.dx == nullptr) return;
  const Floats per_row = splat(1 / static_cast<float>(k.norm.rows));
  for_each_strip(k.norm.rows, columns,
                 [&, k = second_pass_of(k)](std::int64_t column, std::int64_t left) LOCKSTEP_INLINED {
                   const StripNorm norm(k.norm, k.bias, column, left);
                   const Floats shift = load(k.dbias + column, left) * per_row,
                                slope = load(k.dweight + column, left) * (per_row * norm.inverse);
                   return [=](std::int64_t i) LOCKSTEP_INLINED {
                     prefetch_each<type>(i + ahead, k.norm.x, k.upstream, k.addend, k.dx);
                     const Floats centred = x.at(i, left) - norm.mean,
                                  g = gradient_at<type>(k, norm, centred, i, left);
                     Target{k.dx, type}.set(
                         i, left, (k.of_batch ? hn::NegMulAdd(centred, slope, g - shift) : g) * norm.scale);
                   };
                 });
}

void normalize_columns(NormalizeColumns k) {
  with_type(k.norm.type, [&]<class T>(T) HWY_ATTR { normalize_columns_as<dtype_of<T>()>(k); });
}

void normalize_columns_gradient(NormalizeColumnsGradient k, std::byte* workspace) {
  with_type(k.norm.type,
            [&]<class T>(T) HWY_ATTR { normalize_columns_gradient_as<dtype_of<T>()>(k, workspace); });
}

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail::cpu {

HWY_EXPORT(column_moments);
HWY_EXPORT(normalize_columns);
HWY_EXPORT(normalize_columns_gradient);

void run(const ColumnMoments& kernel, std::byte* workspace) {
  HWY_DYNAMIC_DISPATCH(column_moments)(kernel, workspace);
}
void run(const NormalizeColumns& kernel) { HWY_DYNAMIC_DISPATCH(normalize_columns)(kernel); }
void run(const NormalizeColumnsGradient& kernel, std::byte* workspace) {
  HWY_DYNAMIC_DISPATCH(normalize_columns_gradient)(kernel, workspace);
}

}  // namespace lockstep::detail::cpu
#endif
