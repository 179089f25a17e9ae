#include "runtime/cuda/column_grid.cuh"

namespace lockstep::detail::cuda {
namespace {

using GriddedSums = Gridded<ColumnSums, ReducingGrid<1>>;

/// One at a time, since a pack may reach past the columns, and `out` need not be aligned.
template <int N>
__device__ __forceinline__ void store_sums(const Floats<N>& sums, float* out, std::int64_t count,
                                           bool accumulate) {
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (j < count) out[j] = accumulate ? out[j] + sums.at[j] : sums.at[j];
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads, kReducingBlocksAnSm) column_sums(const GriddedSums k) {
  const GridThread<N> thread(k.grid);
  ColumnResults<1, N> sums{};
  thread.template for_rows<kMostRowsInFlight>(
      [&](const GridRow& row) { return load_channels<T, N>(k.in, row.row * k.row() + thread.column); },
      [&](const GridRow& row, const Floats<N>& values) {
        for (int j = 0; j < N; ++j) sums.of[0].at[j] += row.is_own ? values.at[j] : 0;
      });
  const bool writes = thread.finish_sums(k.grid, sums);
  store_sums(sums.of[0], k.out + thread.column, writes ? k.columns - thread.column : 0, k.accumulate);
}

struct SumsOfEach {
  float *first, *second, *third;
  const float* in;
  ColumnGrid grid;  ///< Of one matrix, which stands where a band does.
};

template <int N>
__global__ void __launch_bounds__(kThreads, kReducingBlocksAnSm) sums_of_each(const SumsOfEach k) {
  const GridThread<N> thread(k.grid);
  float* const out = thread.band == 0 ? k.first : thread.band == 1 ? k.second : k.third;
  store_sums(thread.total_of(k.in + thread.band * k.grid.rows * k.grid.columns, k.grid.rows),
             out + thread.column, thread.leads() ? N : 0, false);
}

ReducingGrid<1> grid_for(const ColumnSums& k, const Context& context) {
  return {k.rows, k.columns, channels_per_pack(k.type, k.row()), context};
}

}  // namespace

std::size_t workspace_for(const ColumnSums& kernel) { return grid_for(kernel, {}).workspace_bytes(); }

void run(const ColumnSums& kernel, const Context& context) {
  const GriddedSums k{kernel, grid_for(kernel, context)};
  with_channel_packs(k.type, k.row(), [&]<class T, int N>() {
    launch<column_sums<T, N>>(k.grid.blocks(), k.grid.threads(), context.stream, k);
  });
}

void sum_columns_of_each(const ColumnOutputs& out, const float* in, std::int64_t rows, std::int64_t columns,
                         cudaStream_t stream) {
  const int per_pack = channels_per_pack(DType::f32, columns);
  const SumsOfEach k{out[0], out[1], out[2], in, {rows, columns / per_pack, per_pack, order::kColumnFanIn}};
  const std::int64_t blocks = std::int64_t{k.grid.tiles} * (std::ranges::find(out, nullptr) - out.begin());
  if (per_pack == 1) return launch<sums_of_each<1>>(blocks, k.grid.threads(), stream, k);
  launch<sums_of_each<kPerPack<float>>>(blocks, k.grid.threads(), stream, k);
}

}  // namespace lockstep::detail::cuda
