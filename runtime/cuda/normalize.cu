#include "runtime/cuda/arithmetic.cuh"

// A block works on one row at a time, and a thread on groups of 8 elements. It keeps its first group in
// registers, which is all of a row of up to 4096 elements; it reads any further ones again.
namespace lockstep::detail::cuda {
namespace {

using Eight = Floats<kWide>;

/// Some columns. Unless rows are whole groups, they move one at a time, and there may be fewer than 8, or
/// none.
template <bool kWhole>
struct ColumnGroup {
  std::int64_t column, width;

  __device__ bool has(int j) const { return kWhole || column + j < width; }

  /// `start` is the row's.
  __device__ __forceinline__ Eight read(const void* array, std::int64_t start,
                                        DType type = DType::f32) const {
    if constexpr (kWhole) {
      return load_floats<kWide>(array, type, start + column);
    } else {
      Eight values;
      for (int j = 0; j < kWide; ++j)
        values.at[j] = load_floats<1>(array, type, start + min(column + j, width - 1)).at[0];
      return values;
    }
  }

  __device__ __forceinline__ void write(const Eight& values, void* array, std::int64_t start,
                                        DType type = DType::f32) const {
    if constexpr (kWhole) {
      store_floats(values, array, type, start + column);
    } else {
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        if (has(j)) store_floats(Floats<1>{{values.at[j]}}, array, type, start + column + j);
      }
    }
  }

  template <class Term>
  __device__ __forceinline__ float sum(Term term) const {
    float terms[kWide];
    for (int j = 0; j < kWide; ++j) terms[j] = has(j) ? term(j) : 0;
    return pairwise<kWide>(terms);
  }
};

/// Calls `visit` with the group that this thread has among those from `first`.
template <bool kWhole, class Visit>
__device__ __forceinline__ void own_group(std::int64_t first, std::int64_t width, Visit visit) {
  const std::int64_t column = first + std::int64_t{threadIdx.x} * kWide;
  if (!kWhole || column < width) visit(ColumnGroup<kWhole>{column, width});
}

template <bool kWhole, class Visit>
__device__ __forceinline__ void further_groups(std::int64_t width, Visit visit) {
  constexpr std::int64_t kRound = std::int64_t{kMostRowThreads} * kWide;
#pragma unroll 1
  for (std::int64_t first = kRound; first < width; first += kRound) own_group<kWhole>(first, width, visit);
}

template <bool kWhole>
__global__ void __launch_bounds__(kMostRowThreads, 1) normalize(const Normalize k) {
  using Group = ColumnGroup<kWhole>;
  const std::int64_t row = blockIdx.x, start = row * k.width, sample = row / k.rows_per_sample;
  const std::int64_t start_in_sample = (row - sample * k.rows_per_sample) * k.width;
  const auto width = static_cast<float>(k.width);

  float total = 0;
  const auto read = [&](Group group) {
    Eight s = group.read(k.x, start);
    if (kWhole && k.branch != nullptr) {
      Eight branch = group.read(k.branch, start, k.type);
      drop(branch, k.dropout, sample, start_in_sample + group.column);
      for (int j = 0; j < kWide; ++j) s.at[j] += branch.at[j];
      group.write(s, k.sum, start);
    }
    total += group.sum([&](int j) { return s.at[j]; });
    return s;
  };
  Eight held{};
  own_group<kWhole>(0, k.width, [&](Group group) { held = read(group); });
  further_groups<kWhole>(k.width, read);
  const bool centres = k.means != nullptr;
  const float mean = centres ? across_block(total, Add()) / width : 0;

  const float* const sums = k.branch != nullptr ? k.sum : k.x;
  const auto for_groups = [&](auto visit) {
    own_group<kWhole>(0, k.width, [&](Group group) { visit(group, held); });
    further_groups<kWhole>(k.width, [&](Group group) { visit(group, group.read(sums, start)); });
  };
  float squares = 0;
  for_groups([&](Group group, const Eight& s) {
    squares += group.sum([&](int j) { return (s.at[j] - mean) * (s.at[j] - mean); });
  });
  const float inverse_deviation = formula::inverse_deviation(across_block(squares, Add()) / width, k.eps);

  for_groups([&](Group group, Eight s) {
    const Eight weight = group.read(k.weight, 0, k.type),
                bias = centres ? group.read(k.bias, 0, k.type) : Eight{};
    for (int j = 0; j < kWide; ++j)
      s.at[j] = fmaf((s.at[j] - mean) * inverse_deviation, weight.at[j], bias.at[j]);
    group.write(s, k.out, start, k.out_type);
  });
  if (threadIdx.x == 0 && centres) k.means[row] = mean;
  if (threadIdx.x == 0) k.inverse_deviations[row] = inverse_deviation;
}

/// A block takes a run of rows, and leaves its share of each of the column outputs in shares[outputs, runs,
/// width].
struct GradientOfRuns : NormalizeGradient {
  std::int64_t run;
  float* shares;
};

/// One group of a row.
struct NormTerms {
  Eight normalized, upstream, weighted;
  Eight earlier_ds;  ///< Read with the rest, so that a row waits for memory once.
};

struct NormShares {
  Eight dweight{}, dbias{};

  __device__ void add(const NormTerms& terms) {
    for (int j = 0; j < kWide; ++j) {
      dweight.at[j] = fmaf(terms.upstream.at[j], terms.normalized.at[j], dweight.at[j]);
      dbias.at[j] += terms.upstream.at[j];
    }
  }
};

template <class Group>
__device__ __forceinline__ NormTerms read_terms(const NormalizeGradient& k, std::int64_t row, Group group) {
  const float mean = k.mean(row), inverse_deviation = k.inverse_deviations[row];
  NormTerms terms{};
  if (k.accumulate) terms.earlier_ds = group.read(k.ds, row * k.width);
  terms.normalized = group.read(k.s, row * k.width);
  terms.upstream = group.read(k.upstream, row * k.width, k.upstream_type);
  terms.weighted = group.read(k.weight, 0, k.type);
  for (int j = 0; j < kWide; ++j) {
    terms.normalized.at[j] = (terms.normalized.at[j] - mean) * inverse_deviation;
    terms.weighted.at[j] *= terms.upstream.at[j];
  }
  return terms;
}

// The usual rows are whole groups, one a thread. Code for others would take registers from them.
template <bool kWhole, bool kHoldsRow>
__global__ void __launch_bounds__(kMostRowThreads, 1) normalize_gradient(const GradientOfRuns k) {
  using Group = ColumnGroup<kWhole>;
  const auto for_groups = [&](auto visit) {
    if constexpr (kHoldsRow) {
      own_group<kWhole>(0, k.width, visit);
    } else {
#pragma unroll 1
      for (std::int64_t first = 0; first < k.width; first += std::int64_t{kWide} * blockDim.x)
        own_group<kWhole>(first, k.width, visit);
    }
  };
  float* const dweight = k.shares + blockIdx.x * k.width;
  float* const dbias = dweight + gridDim.x * k.width;
  const bool centres = k.means != nullptr, sums_weight = k.dweight != nullptr, sums_bias = k.dbias != nullptr;
  float* const dbranch_sums = sums_bias ? dbias + gridDim.x * k.width : dbias;
  const bool sums_branch = kWhole && k.dbranch_sums != nullptr;
  NormShares shares;
  Eight branch_sums{};
  const auto save = [&](Group group) {
    if (sums_weight) group.write(shares.dweight, dweight, 0);
    if (sums_bias) group.write(shares.dbias, dbias, 0);
    if (sums_branch) group.write(branch_sums, dbranch_sums, 0);
  };
  if constexpr (!kHoldsRow) for_groups(save);

  const float per_element = 1 / static_cast<float>(k.width);
  const std::int64_t begin = blockIdx.x * k.run, end = min(begin + k.run, k.rows);
  std::int64_t sample = begin / k.rows_per_sample, row_in_sample = begin - sample * k.rows_per_sample;
  for (std::int64_t row = begin; row < end; ++row) {
    Floats<2> sums{};
    NormTerms terms{};
    for_groups([&](Group group) {
      terms = read_terms(k, row, group);
      sums.at[0] += group.sum([&](int j) { return terms.weighted.at[j]; });
      sums.at[1] += group.sum([&](int j) { return terms.weighted.at[j] * terms.normalized.at[j]; });
      if constexpr (kHoldsRow) shares.add(terms);
    });
    sums = across_block(sums, Add());

    const float offset = centres ? sums.at[0] * per_element : 0, slope = sums.at[1] * per_element;
    const float inverse_deviation = k.inverse_deviations[row];
    for_groups([&](Group group) {
      if constexpr (!kHoldsRow) {
        terms = read_terms(k, row, group);
        shares = {sums_weight ? group.read(dweight, 0) : Eight{}, sums_bias ? group.read(dbias, 0) : Eight{}};
        shares.add(terms);
        if (sums_branch) branch_sums = group.read(dbranch_sums, 0);
      }
      Eight ds = terms.earlier_ds;
      for (int j = 0; j < kWide; ++j) {
        const float centred = fmaf(-slope, terms.normalized.at[j], terms.weighted.at[j] - offset);
        ds.at[j] = fmaf(centred, inverse_deviation, ds.at[j]);
      }
      group.write(ds, k.ds, row * k.width);
      if constexpr (kWhole) {
        drop(ds, k.dropout, sample, row_in_sample * k.width + group.column);
        if (k.dbranch != nullptr) group.write(ds, k.dbranch, row * k.width, k.type);
        for (int j = 0; j < kWide; ++j) branch_sums.at[j] += ds.at[j];
      }
      if constexpr (!kHoldsRow) save(group);
    });
    const bool ends_sample = row_in_sample + 1 == k.rows_per_sample;
    sample += ends_sample ? 1 : 0;
    row_in_sample = ends_sample ? 0 : row_in_sample + 1;
  }
  if constexpr (kHoldsRow) for_groups(save);
}

/// 16-bit types need not follow the portable order, and shorter runs give a small matrix more blocks.
std::int64_t run_of(const NormalizeGradient& k) {
  return k.type != DType::f32 && k.rows <= 4096 ? 4 : order::column_run(k.rows, k.width);
}

std::int64_t count_runs(const NormalizeGradient& k) { return ceil_div(k.rows, run_of(k)); }

}  // namespace

void run(const Normalize& kernel, const Context& context) {
  const unsigned threads = threads_for_row(kernel.width);
  if (kernel.width % kWide == 0) return launch<normalize<true>>(kernel.rows, threads, context.stream, kernel);
  launch<normalize<false>>(kernel.rows, threads, context.stream, kernel);
}

std::size_t workspace_for(const NormalizeGradient& kernel) {
  const ColumnOutputs all = kernel.column_outputs();
  const std::int64_t outputs = std::ranges::find(all, nullptr) - all.begin();
  return float_bytes(outputs * count_runs(kernel) * kernel.width);
}

void run(const NormalizeGradient& kernel, const Context& context) {
  const GradientOfRuns k{kernel, run_of(kernel), reinterpret_cast<float*>(context.workspace)};
  const std::int64_t runs = count_runs(k);
  const unsigned threads = threads_for_row(k.width);
  if (k.width % kWide != 0) {
    launch<normalize_gradient<false, false>>(runs, threads, context.stream, k);
  } else if (k.width / kWide > threads) {
    launch<normalize_gradient<true, false>>(runs, threads, context.stream, k);
  } else {
    launch<normalize_gradient<true, true>>(runs, threads, context.stream, k);
  }
  if (k.dweight != nullptr) sum_columns_of_each(k.column_outputs(), k.shares, runs, k.width, context.stream);
}

}  // namespace lockstep::detail::cuda
