// Included once for each instruction set, so the guard toggles with Highway's.
#if defined(LOCKSTEP_CPU_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_SUMS_INL_H
#undef LOCKSTEP_CPU_SUMS_INL_H
#else
#define LOCKSTEP_CPU_SUMS_INL_H
#endif

#include <array>
#include <span>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/lanes_inl.h"
#include "runtime/device/sum_orders.h"

// Sums along rows and down columns in the order of docs/portable.md, whatever the width of a vector.

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {

/// The sums of neighbouring lanes: those of `a`, and then those of `b`.
HWY_INLINE Floats add_neighbours(Floats a, Floats b) {
#if HWY_TARGET == HWY_SCALAR
  return a + b;
#else
  return hn::ConcatEven(FloatTag(), b, a) + hn::ConcatOdd(FloatTag(), b, a);
#endif
}

/// The pairwise sum of all lanes. It overwrites them.
template <std::size_t kVectors>
HWY_INLINE float add_pairwise(Floats (&values)[kVectors]) {
  for (std::size_t count = kVectors; count > 1; count /= 2) {
    for (std::size_t i = 0; i < count / 2; ++i) values[i] = add_neighbours(values[2 * i], values[2 * i + 1]);
  }
  for (std::int64_t count = kLanes; count > 1; count /= 2) values[0] = add_neighbours(values[0], values[0]);
  return hn::GetLane(values[0]);
}

/// Sums `kResults` kinds of terms along a row. `terms_at(i, left, terms)` writes a vector of each kind, of
/// which `left` may count. With `left` a constant for whole groups of vectors, their loop has no code for a
/// tail.
template <std::size_t kResults, class TermsAt>
HWY_INLINE std::array<float, kResults> sum_row(std::int64_t width, const TermsAt& terms_at) {
  constexpr std::int64_t kStretch = order::kRowGroup * kLanes, kSums = order::kRowSums / kLanes;
  static_assert(order::kRowGroup == 8);
  Floats sums[kResults][kSums];
  std::int64_t filled = 0;
  const auto add_groups = [&](const auto& terms_of) LOCKSTEP_INLINED {
    Floats terms[8][kResults];
#pragma GCC unroll 8
    for (int v = 0; v < 8; ++v) terms_of(v, terms[v]);
    for (std::size_t r = 0; r < kResults; ++r) {
      const Floats low = add_neighbours(add_neighbours(terms[0][r], terms[1][r]),
                                        add_neighbours(terms[2][r], terms[3][r])),
                   high = add_neighbours(add_neighbours(terms[4][r], terms[5][r]),
                                         add_neighbours(terms[6][r], terms[7][r]));
      Floats& sum = sums[r][filled % kSums];
      sum = (filled < kSums ? splat(0) : sum) + add_neighbours(low, high);
    }
    ++filled;
  };
  const std::int64_t body = width / kStretch * kStretch;
  for (std::int64_t first = 0; first < body; first += kStretch)
    add_groups([&](int v, Floats* terms) LOCKSTEP_INLINED { terms_at(first + v * kLanes, kLanes, terms); });
  if (body < width) {
    Floats last[8][kResults];
#pragma GCC unroll 1
    for (int v = 0; v < 8; ++v) {
      const std::int64_t left = std::clamp<std::int64_t>(width - body - v * kLanes, 0, kLanes);
      for (Floats& term : last[v]) term = splat(0);
      if (left > 0) terms_at(body + v * kLanes, left, last[v]);
      for (Floats& term : last[v]) term = hn::IfThenElseZero(hn::FirstN(FloatTag(), left), term);
    }
    add_groups([&](int v, Floats* terms) HWY_ATTR { std::copy_n(last[v], kResults, terms); });
  }
  std::array<float, kResults> totals{};
  for (std::size_t r = 0; r < kResults && filled > 0; ++r) {
    for (std::int64_t count = std::min(filled, kSums); count > 1; count = (count + 1) / 2) {
      if (count % 2 == 1) sums[r][count] = splat(0);
      for (std::int64_t i = 0; i < (count + 1) / 2; ++i)
        sums[r][i] = add_neighbours(sums[r][2 * i], sums[r][2 * i + 1]);
    }
    Floats rest[] = {sums[r][0]};
    totals[r] = add_pairwise(rest);
  }
  return totals;
}

/// Of one kind, which `term_at(i, left)` returns.
template <class TermAt>
HWY_INLINE float sum_row(std::int64_t width, const TermAt& term_at) {
  return sum_row<1>(width, [&](std::int64_t i, std::int64_t left, Floats* terms)
                               LOCKSTEP_INLINED { *terms = term_at(i, left); })[0];
}

/// Adds up the sums of a matrix's runs of rows. It takes `column_sums_bytes(columns)` of the workspace.
class RunSums {
 public:
  RunSums(std::int64_t rows, std::int64_t columns, std::byte* workspace, std::size_t which = 0)
      : run(order::column_run(rows, columns)),
        rows_(rows),
        stride_(round_up(columns, kMaxLanes)),
        levels_(reinterpret_cast<float*>(workspace + which * column_sums_bytes(columns))) {
    std::fill_n(levels_, kLevels * stride_, 0.0F);
  }

  const std::int64_t run;

  /// How many levels of sums are complete once the run that ends at this row is in.
  HWY_INLINE int completed_at(std::int64_t end) const {
    if (end == rows_ || end % (run * order::kColumnFanIn * order::kColumnFanIn) == 0) return 2;
    return end % (run * order::kColumnFanIn) == 0 ? 1 : 0;
  }

  HWY_INLINE void add(Floats of_run, std::int64_t column, int completed) const {
    float* level = levels_ + column;
    for (; completed > 0; --completed, level += stride_) {
      of_run = load(level) + of_run;
      store(splat(0), level);
    }
    store(load(level) + of_run, level);
  }

  HWY_INLINE Floats total(std::int64_t column) const {
    return load(levels_ + (kLevels - 1) * stride_ + column);
  }

 private:
  static constexpr std::int64_t kLevels = 3;

  std::int64_t rows_, stride_;
  float* levels_;
};

/// Sums `kResults` kinds of terms down each column. For a vector of columns, `terms_of(column, left)` returns
/// a function that adds one row's to the sums, and `finish(column, left, sums)` gets the totals.
template <std::size_t kResults, class TermsOf, class Finish>
HWY_INLINE void sum_columns(std::int64_t rows, std::int64_t columns, std::byte* workspace,
                            const TermsOf& terms_of, const Finish& finish) {
  static_assert(kResults <= 2);
  const RunSums all[] = {{rows, columns, workspace}, {rows, columns, workspace, kResults - 1}};
  // Several runs at a time, as far as their rows stay in the cache.
  const std::int64_t run = all[0].run, runs = std::clamp<std::int64_t>(4096 / columns / run, 1, 16);
  for (std::int64_t first = 0; first < rows; first += runs * run) {
    int completed[16];
    const std::int64_t count = std::min(runs, ceil_div(rows - first, run));
    for (std::int64_t i = 0; i < count; ++i)
      completed[i] = all[0].completed_at(std::min(first + (i + 1) * run, rows));
    for_each_vector(columns, [&](std::int64_t column, std::int64_t left) LOCKSTEP_INLINED {
      const auto add_row = terms_of(column, left);
      for (std::int64_t i = 0, row = first; i < count; ++i) {
        Floats sums[kResults];
        for (Floats& sum : sums) sum = splat(0);
        for (const std::int64_t end = std::min(row + run, rows); row < end; ++row) add_row(row, sums);
        for (std::size_t result = 0; result < kResults; ++result)
          all[result].add(sums[result], column, completed[i]);
      }
    });
  }
  for (std::int64_t column = 0; column < columns; column += kLanes) {
    Floats sums[kResults];
    for (std::size_t result = 0; result < kResults; ++result) sums[result] = all[result].total(column);
    finish(column, columns - column, sums);
  }
}

/// The same row by row, for wide matrices. `add_rows(rows)` adds the terms of a run to `outputs`, which hold
/// zeros then, and the totals in the end.
template <class AddRows>
HWY_INLINE void sum_columns_by_rows(std::int64_t rows, std::int64_t columns, std::byte* workspace,
                                    std::span<float* const> outputs, const AddRows& add_rows) {
  if (outputs.empty()) return add_rows(Range{0, rows});
  const std::size_t last = outputs.size() - 1;
  const RunSums all[] = {{rows, columns, workspace},
                         {rows, columns, workspace, std::min<std::size_t>(last, 1)},
                         {rows, columns, workspace, last}};
  for (Range run{0, 0}; run.end < rows;) {
    run = {run.end, std::min(run.end + all[0].run, rows)};
    for (float* const output : outputs) std::fill_n(output, columns, 0.0F);
    add_rows(run);
    const int completed = all[0].completed_at(run.end);
    for (std::size_t kind = 0; kind <= last; ++kind) {
      for_each_vector(columns, [&](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
        all[kind].add(load(outputs[kind] + i, left), i, completed);
        if (run.end == rows) store(all[kind].total(i), outputs[kind] + i, left);
      });
    }
  }
}

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
