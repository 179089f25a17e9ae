#pragma once

#include "runtime/cuda/arithmetic.cuh"
#include "runtime/cuda/attention.h"

// A block of attention owns some rows of one head's scores, and sweeps over the columns a tile at a time. The
// rows are queries and the columns keys, or the other way round. Each warp owns a multiple of 16 rows, spread
// over its lanes as the tensor cores spread a product: a quad of four lanes has every eighth row, and each of
// its lanes two of every eight columns.
namespace lockstep::detail::cuda {

inline constexpr int kAttentionWarps = 4, kAttentionThreads = kAttentionWarps * kWarp;
inline constexpr int kQuad = 4;

__device__ __forceinline__ int quad_in_warp() { return lane_in_warp() / kQuad; }
__device__ __forceinline__ int lane_in_quad() { return lane_in_warp() % kQuad; }
__device__ __forceinline__ int warp_in_block() { return static_cast<int>(threadIdx.x / kWarp); }

/// A thread's part of its warp's [kWarpRows, kColumns] matrix.
template <int kWarpRows, int kColumns>
struct Cells {
  static constexpr int kRows = kWarpRows / 8, kPerRow = kColumns / kQuad;

  float at[kRows][kPerRow];

  /// Calls `visit(r, c)` for each at[r][c].
  template <class Visit>
  __device__ __forceinline__ static void each(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kPerRow; ++c) visit(r, c);
    }
  }
};

/// The column of cell c, counted from the thread's first.
__device__ __forceinline__ constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }
__device__ __forceinline__ int first_column() { return 2 * lane_in_quad(); }

/// One head of one sample in an array, with a row for each position.
struct HeadRows {
  std::byte* data;
  int stride;  ///< In elements.

  __device__ std::int64_t index(int row, int element) const { return std::int64_t{row} * stride + element; }
};

/// What a block works on. With several slices, each block writes only one slice of the head's elements.
struct BlockPlace {
  unsigned sample, head, key_head;
  int length, head_size, slice;
  int first_row, warp_row;  ///< Where the block's rows start, and this warp's.
  DType type;

  /// The row of a thread's cells at[r].
  __device__ int row(int r) const { return warp_row + 8 * r + quad_in_warp(); }

  __device__ HeadRows rows_of(const void* array, std::int64_t stride) const {
    return rows_of(array, stride, head);
  }
  __device__ HeadRows key_rows_of(const void* array, const AttentionInputs& in) const {
    return rows_of(array, in.key_stride, key_head);
  }

  __device__ HeadRows rows_of(const void* array, std::int64_t stride, unsigned which) const {
    const std::int64_t start = std::int64_t{sample} * length * stride + std::int64_t{which} * head_size;
    return {static_cast<std::byte*>(const_cast<void*>(array)) + start * element_bytes(type),
            static_cast<int>(stride)};
  }
};

enum class Owns { queries, keys };

/// Under a causal mask, the blocks with the most work should start first: the last queries, or the first
/// keys. So the tile is the slowest index, within batches of sequences whose keys and values fit the L2 cache
/// together. A block takes `step` heads in turn, and this is the place of the first.
template <class Core>
__device__ __forceinline__ BlockPlace place_block(const AttentionInputs& in, Owns owns, unsigned step = 1) {
  constexpr int kBlockRows = kAttentionWarps * Core::kWarpRows;
  constexpr unsigned kMostInBatch = 64;
  const auto length = static_cast<int>(in.length), head_size = static_cast<int>(in.head_size),
             first_query = static_cast<int>(in.first_query);
  const auto group = static_cast<unsigned>(in.group);
  const auto heads = static_cast<unsigned>(in.heads) / step,
             sequences = static_cast<unsigned>(in.samples) * heads;
  const unsigned tiles = ceil_div(length - first_query, kBlockRows), slices = Core::slices(head_size);
  const unsigned batch = ceil_div(sequences, ceil_div(sequences, kMostInBatch)), block = blockIdx.x / slices;
  const unsigned first = block / (batch * tiles) * batch, in_batch = min(batch, sequences - first);
  const unsigned tile = (block - first * tiles) / in_batch,
                 sequence = first + (block - first * tiles) % in_batch, head = sequence % heads * step;
  const int first_row =
      first_query + static_cast<int>(owns == Owns::queries ? tiles - 1 - tile : tile) * kBlockRows;
  return {sequence / heads, head,
          head / group,     length,
          head_size,        static_cast<int>(blockIdx.x % slices),
          first_row,        first_row + warp_in_block() * Core::kWarpRows,
          Core::type_of(in)};
}

template <class Core>
std::int64_t count_blocks(const AttentionInputs& in, unsigned step = 1) {
  const auto tiles = ceil_div<std::int64_t>(in.length - in.first_query, kAttentionWarps * Core::kWarpRows);
  return in.samples * in.heads / step * tiles * Core::slices(static_cast<int>(in.head_size));
}

/// The lowest `count` bits. Any count is allowed.
__device__ __forceinline__ std::uint64_t low_bits(int count) {
  return count <= 0 ? 0 : ~std::uint64_t{0} >> max(64 - count, 0);
}

struct ColumnTile {
  int first;
  std::uint64_t present;  ///< A bit for each column that exists and is not masked. 0 ends a sweep.
};

/// The first tile of columns in [first, end) that the mask, which may be null, does not wholly hide.
template <int kColumns>
__device__ __forceinline__ ColumnTile find_tile(const std::int64_t* mask, int first, int end) {
  if (mask == nullptr) return {first, low_bits(min(end - first, kColumns))};
  for (; first < end; first += kColumns) {
    std::uint64_t present = 0;
#pragma unroll
    for (int part = 0; part < kColumns; part += kWarp) {
      const bool shown = mask[min(first + part + lane_in_warp(), end - 1)] != 0;
      present |= std::uint64_t{__ballot_sync(~0U, shown)} << part;
    }
    present &= low_bits(end - first);
    if (present != 0) return {first, present};
  }
  return {first, 0};
}

/// Calls `work` for each such tile, while the core fetches the next.
template <class Core, class Work>
__device__ __forceinline__ void sweep(Core& core, const std::int64_t* mask, int begin, int end, Work work) {
  ColumnTile tile{begin - Core::kColumns, 0};
#pragma unroll 1
  do {
    const ColumnTile next = find_tile<Core::kColumns>(mask, tile.first + Core::kColumns, end);
    if (next.present != 0) core.fetch(next.first);
    if (tile.present != 0) work(tile);
    core.advance();
    tile = next;
  } while (tile.present != 0);
}

/// Sets to `value` the cells of each row r whose bit in `seen(r)` is clear.
template <class Tile, class Seen>
__device__ __forceinline__ void hide(Tile& cells, float value, Seen seen) {
  Tile::each([&](int r, int c) {
    const bool shown = (seen(r) >> first_column() >> column_offset(c) & 1) != 0;
    cells.at[r][c] = shown ? cells.at[r][c] : value;
  });
}

/// Whether dropout keeps the probability that has this half of `word`.
__device__ __forceinline__ bool is_kept(const DropoutMask& mask, std::uint32_t word, int half) {
  return (half == 0 ? word << 16 : word) >= mask.threshold;
}

/// Sets the cells that dropout takes to 0, in a tile whose rows are queries and whose keys start at `first`.
template <class Tile>
__device__ __forceinline__ void drop_by_query(Tile& cells, const DropoutMask& mask, const BlockPlace& place,
                                              int first) {
#pragma unroll
  for (int draw = 0; draw < Tile::kRows * Tile::kPerRow / 8; ++draw) {
    const int r = draw / (Tile::kPerRow / 4) * 2, turn = draw % (Tile::kPerRow / 4),
              c = turn / 2 * 8 + turn % 2;
    const philox::Words drawn = mask.attention_words(place.sample, place.head, place.row(r),
                                                     first + first_column() + column_offset(c));
    const std::uint32_t words[] = {drawn.x, drawn.y, drawn.z, drawn.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& cell = cells.at[r + i % 2][c + i / 2 * 2];
      cell = is_kept(mask, words[i / 2], i % 2) ? cell : 0;
    }
  }
}

/// The cells that dropout keeps of a tile whose rows are keys. They are drawn into one word before the
/// products, which leave no registers for it.
template <class Tile>
class KeptByKey {
 public:
  /// The queries start at `first`.
  __device__ __forceinline__ void draw(const DropoutMask& mask, const BlockPlace& place, int first) {
    // A draw is for keys over 32 rows. A warp with only 16 uses half of it.
    const bool second_half = Tile::kRows == 2 && place.warp_row % 32 != 0;
#pragma unroll
    for (int turn = 0; turn < Tile::kPerRow / 2; ++turn) {
      const int c = turn / 2 * 4 + turn % 2;  // and c + 2 is eight columns on
      const philox::Words drawn = mask.attention_words(
          place.sample, place.head, first + first_column() + column_offset(c), place.row(0) & ~16);
      const std::uint32_t words[] = {second_half ? drawn.z : drawn.x, second_half ? drawn.w : drawn.y,
                                     drawn.z, drawn.w};
#pragma unroll
      for (int i = 0; i < 2 * Tile::kRows; ++i)
        bits_ |= is_kept(mask, words[i / 2], i % 2) ? bit(i / 2, c + i % 2 * 2) : 0;
    }
  }

  __device__ __forceinline__ void clear_dropped(Tile& cells) const {
    Tile::each([&](int r, int c) { cells.at[r][c] = (bits_ & bit(r, c)) != 0 ? cells.at[r][c] : 0; });
  }

 private:
  static_assert(Tile::kRows * Tile::kPerRow <= 32);

  __device__ static std::uint32_t bit(int r, int c) { return 1U << (r * Tile::kPerRow + c); }

  std::uint32_t bits_ = 0;
};

}  // namespace lockstep::detail::cuda
