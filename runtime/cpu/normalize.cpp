#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/normalize.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/sums_inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {

/// A row's sums are long chains, so several rows take each pass together.
constexpr std::int64_t kRowsAtOnce = 8;

template <DType kType>
void normalize_as(Normalize k) {
  const Source weight{k.weight, kType}, bias{k.bias, kType};
  const Target out{k.out, k.out_type == DType::f32 ? DType::f32 : kType};
  const ApplyDropout add_branch{
      k.sum,  k.branch, k.rows / k.rows_per_sample, k.rows_per_sample * k.width, k.dropout, DType::f32,
      k.type, k.x};
  const float* const s = k.branch != nullptr ? k.sum : k.x;
  const std::int64_t width = k.width;
  for (std::int64_t begin = 0; begin < k.rows; begin += kRowsAtOnce) {
    const std::int64_t end = std::min(begin + kRowsAtOnce, k.rows);
    if (k.branch != nullptr) run(add_branch, {begin * width, end * width});
    for (std::int64_t row = begin; k.means != nullptr && row < end; ++row) {
      k.means[row] = sum_row(width, [=](std::int64_t i, std::int64_t left)
                                        LOCKSTEP_INLINED { return load(s + row * width + i, left); }) /
                     static_cast<float>(width);
    }
    for (std::int64_t row = begin; row < end; ++row) {
      const float squares =
          sum_row(width, [=, mean = splat(k.mean(row))](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
            const Floats centred = load(s + row * width + i, left) - mean;
            return centred * centred;
          });
      k.inverse_deviations[row] =
          hn::GetLane(formula::inverse_deviation(splat(squares / static_cast<float>(width)), k.eps));
    }
    for (std::int64_t row = begin; row < end; ++row) {
      const Floats mean = splat(k.mean(row)), inverse = splat(k.inverse_deviations[row]);
      for_each_vector(width, [&](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
        const Floats unit = (load(s + row * width + i, left) - mean) * inverse;
        out.set(row * width + i, left,
                hn::MulAdd(unit, weight.at(i, left), k.bias != nullptr ? bias.at(i, left) : splat(0)));
      });
    }
  }
}

void normalize(Normalize k) {
  with_type(k.type, [&]<class T>(T) HWY_ATTR { normalize_as<dtype_of<T>()>(k); });
}

/// Of one row, from its finished ds.
void differentiate_branch(const NormalizeGradient& k, std::int64_t row) {
  constexpr std::int64_t kStretch = 2 * kDrawnAtOnce;
  const Target out{k.dbranch, k.type};
  float* const sums = k.dbranch_sums;
  for (std::int64_t column = 0; column < k.width; column += kStretch) {
    const std::int64_t first = row * k.width + column, count = std::min(kStretch, k.width - column);
    std::uint32_t words[kStretch] = {};
    if (k.dropout.threshold != 0)
      draw_words(k.dropout, row / k.rows_per_sample, row % k.rows_per_sample * k.width + column, count,
                 words);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const std::int64_t left = count - i;
      const Floats kept = hn::IfThenZeroElse(dropped(words + i, k.dropout.threshold),
                                             hn::Mul(load(k.ds + first + i, left), splat(k.dropout.scale)));
      if (k.dbranch != nullptr) out.set(first + i, left, kept);
      if (sums != nullptr) store(hn::Add(load(sums + column + i, left), kept), sums + column + i, left);
    }
  }
}

/// Finishes at most `kRowsAtOnce` rows of ds, and adds their terms to the sums that the outputs hold.
template <DType kType>
void differentiate_norm(const NormalizeGradient k, Range rows) {
  const Source weight{k.weight, kType},
      upstream{k.upstream, k.upstream_type == DType::f32 ? DType::f32 : kType};
  const std::int64_t width = k.width;
  const float per_element = 1 / static_cast<float>(width);
  const auto unit_at = [&](std::int64_t row, std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
    return (load(k.s + row * width + i, left) - splat(k.mean(row))) * splat(k.inverse_deviations[row]);
  };
  float shifts[kRowsAtOnce], slopes[kRowsAtOnce];
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const auto [total, along_unit] =
        sum_row<2>(width, [&](std::int64_t i, std::int64_t left, Floats* terms) LOCKSTEP_INLINED {
          // These two come from the forward pass, or from far back.
          Source{k.s, DType::f32}.prefetch((row + kRowsAtOnce) * width + i);
          Source{k.ds, DType::f32}.prefetch(row * width + i);
          terms[0] = upstream.at(row * width + i, left) * weight.at(i, left);
          terms[1] = terms[0] * unit_at(row, i, left);
        });
    shifts[row - rows.begin] = k.means != nullptr ? total * per_element : 0;
    slopes[row - rows.begin] = along_unit * per_element;
  }
  for_each_vector(width, [&](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
    const Floats own_weight = weight.at(i, left);
    Floats dweight = k.dweight != nullptr ? load(k.dweight + i, left) : splat(0),
           dbias = k.dbias != nullptr ? load(k.dbias + i, left) : splat(0);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      float* const ds = k.ds + row * width + i;
      const Floats unit = unit_at(row, i, left), dy = upstream.at(row * width + i, left);
      const Floats centred = dy * own_weight - splat(shifts[row - rows.begin]);
      dweight = hn::MulAdd(dy, unit, dweight);
      dbias = dy + dbias;
      store(hn::MulAdd(hn::NegMulAdd(unit, splat(slopes[row - rows.begin]), centred),
                       splat(k.inverse_deviations[row]), k.accumulate ? load(ds, left) : splat(0)),
            ds, left);
    }
    if (k.dweight != nullptr) store(dweight, k.dweight + i, left);
    if (k.dbias != nullptr) store(dbias, k.dbias + i, left);
  });
}

void normalize_gradient(NormalizeGradient k, std::byte* workspace) {
  const ColumnOutputs outputs = k.column_outputs();
  sum_columns_by_rows(k.rows, k.width, workspace, {outputs.begin(), std::ranges::find(outputs, nullptr)},
                      [&](Range run) HWY_ATTR {
                        for (std::int64_t row = run.begin; row < run.end;) {
                          const Range rows{row, std::min(row + kRowsAtOnce, run.end)};
                          with_type(k.type,
                                    [&]<class T>(T) HWY_ATTR { differentiate_norm<dtype_of<T>()>(k, rows); });
                          for (; row < rows.end; ++row) {
                            if (k.dbranch != nullptr || k.dbranch_sums != nullptr)
                              differentiate_branch(k, row);
                          }
                        }
                      });
}

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail::cpu {

HWY_EXPORT(normalize);
HWY_EXPORT(normalize_gradient);

void run(const Normalize& kernel) { HWY_DYNAMIC_DISPATCH(normalize)(kernel); }
void run(const NormalizeGradient& kernel, std::byte* workspace) {
  HWY_DYNAMIC_DISPATCH(normalize_gradient)(kernel, workspace);
}

}  // namespace lockstep::detail::cpu
#endif
