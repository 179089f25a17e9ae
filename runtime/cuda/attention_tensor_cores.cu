#include "runtime/cuda/attention_passes.cuh"

namespace lockstep::detail::cuda {
namespace {

/// The core of attention_passes.cuh for a 16-bit type T, or for float as tf32, and heads that zeros pad to
/// `kHead` elements. The block's own rows stay in shared memory. The swept ones have two buffers, so a tile
/// arrives while the last is in use. On sm_75, which cannot copy in the background, a thread waits for its
/// part of the tile.
template <class T, int kHead, int kOwnOperands, int kRowsPerWarp, int kTileColumns>
class TensorCore {
  static constexpr int kPack = kPerPack<T>, kPacksPerRow = kHead / kPack;
  static constexpr int kBlockRows = kAttentionWarps * kRowsPerWarp, kStrips = kRowsPerWarp / 16;

  static constexpr DType kType = dtype_of<T>();
  static constexpr bool kTf32 = kType == DType::f32;

  struct alignas(16) Memory {
    T own[kOwnOperands][kBlockRows * kHead];
    T swept[2][2 * kTileColumns * kHead];  ///< An operand's two buffers follow each other.
    QueryFacts facts[2][kTileColumns];
  };

 public:
  static constexpr int kWarpRows = kRowsPerWarp, kColumns = kTileColumns;
  static constexpr int kSharedBytes = sizeof(Memory);
  static constexpr bool kWarpsMayRest = true, kIsExact = false;
  static_assert(kSharedBytes <= 99 << 10, "the least that a card from sm_80 on gives a block");
  static_assert(kTf32 || kHead > kMostHeadSizeOnSm75 || kSharedBytes <= 64 << 10);

  using Scores = Cells<kWarpRows, kColumns>;
  using Sums = Cells<kWarpRows, kHead>;

  __device__ static DType type_of(const AttentionInputs& /*in*/) { return kType; }
  __device__ static bool is_supported() {
    return has_sm_80() || (kType == DType::f16 && kHead <= kMostHeadSizeOnSm75);
  }
  __host__ __device__ static int slices(int /*head_size*/) { return 1; }
  __device__ static int element_of(int c) { return first_column() + column_offset(c); }

  __device__ __forceinline__ TensorCore(const BlockPlace& place, const HeadRows (&own)[kOwnOperands])
      : place_(place) {
#pragma unroll
    for (int i = 0; i < kOwnOperands; ++i) start_rows<kBlockRows>(memory().own[i], own[i], place.first_row);
  }

  __device__ __forceinline__ void sweep_over(HeadRows a, HeadRows b, const QueryFacts* facts = nullptr) {
    swept_[0] = a;
    swept_[1] = b;
    facts_ = facts;
  }

  __device__ __forceinline__ void fetch(int first) {
    start_rows<kColumns>(&memory().swept[0][(current_ ^ 1) * kColumns * kHead], swept_[0], first);
    start_rows<kColumns>(&memory().swept[1][(current_ ^ 1) * kColumns * kHead], swept_[1], first);
    const int fact = static_cast<int>(threadIdx.x) * kPerPack<QueryFacts>;
    if (facts_ != nullptr && fact < kColumns)
      copy_pack(&memory().facts[current_ ^ 1][fact], facts_ + first + fact, true);
  }

  __device__ __forceinline__ void advance() {
    if (has_sm_80()) finish_copies();
    __syncthreads();
    current_ ^= 1;
  }

  __device__ const QueryFacts* facts() const { return memory().facts[current_]; }

  __device__ __forceinline__ float dot_rows(HeadRows a, HeadRows b, int row) const {
    float total = 0;
#pragma unroll
    for (int first = 0; first < kHead; first += kQuad * kPack) {
      const int element = first + lane_in_quad() * kPack;
      const std::int64_t i = a.index(row, min(element, place_.head_size - kPack));
      const Floats<kPack> x = load_floats<kPack>(a.data, kType, i), y = load_floats<kPack>(b.data, kType, i);
      float product = 0;
      for (int j = 0; j < kPack; ++j) product = fmaf(x.at[j], y.at[j], product);
      total += element < place_.head_size ? product : 0;
    }
    return across_lanes<kQuad>(total, Add());
  }

  template <int kOperand>
  __device__ __forceinline__ Scores scores() const {
    const int lane = lane_in_warp();
    // Two packs of 16 rows are four matrices: down and then across for the left factor, across first for the
    // right.
    const int left = place_in_tile(lane % 16, lane / 16 * kPack);
    const int right =
        current_ * kColumns * kHead + place_in_tile(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kPack);
    Scores product{};
    // Unrolled further, the backward passes would load so far ahead that they spill.
#pragma unroll(kOwnOperands == 1 ? kHead / 16 : 2)
    for (int element = 0; element < kHead; element += 2 * kPack) {
      std::uint32_t a[kStrips][4];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        load_factor(a[strip], warp_rows<kOperand>() + moved(left, 16 * strip, element));
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        std::uint32_t b[4];
        load_factor(b, memory().swept[kOperand] + moved(right, column, element));
        add_squares(product, column, a, b);
      }
    }
    return product;
  }

  // ldmatrix cannot transpose 32-bit elements, so each lane reads its own. The order of a sum's terms is
  // free, so the two that a lane has of the scores stand for the two that the instruction wants of it.
  template <int kOperand>
  __device__ __forceinline__ void accumulate(Sums& sums, const Scores& scores) const requires kTf32 {
    const auto rounded = [](float value) { return convert_to_tf32(__float_as_uint(value)); };
    const int buffer = current_ * kColumns * kHead;
    const int right[] = {buffer + place_in_tile(first_column(), quad_in_warp()),
                         buffer + place_in_tile(first_column() + 1, quad_in_warp())};
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      std::uint32_t a[kStrips][4];
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i)
        a[i / 4][i % 4] = rounded(scores.at[i / 4 * 2 + i % 2][column / kQuad + i % 4 / 2]);
#pragma unroll
      for (int element = 0; element < kHead; element += 16) {
        std::uint32_t b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          b[i] = rounded(memory().swept[kOperand][moved(right[i % 2], column, element + i / 2 * 8)]);
        add_squares(sums, element, a, b);
      }
    }
  }

  template <int kOperand>
  __device__ __forceinline__ void accumulate(Sums& sums, const Scores& scores) const requires(!kTf32) {
    const int lane = lane_in_warp();
    const int right = current_ * kColumns * kHead + place_in_tile(lane % 16, lane / 16 * 8);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      // A product's cells are already where a left factor's must be.
      std::uint32_t a[kStrips][4];
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        const int r = i / 4 * 2 + i % 2, c = column / kQuad + i % 4 / 2 * 2;
        a[i / 4][i % 4] = narrow_pair(T{}, scores.at[r][c], scores.at[r][c + 1]);
      }
#pragma unroll
      for (int element = 0; element < kHead; element += 16) {
        std::uint32_t b[4];
        load_transposed_matrices(b, memory().swept[kOperand] + moved(right, column, element));
        add_squares(sums, element, a, b);
      }
    }
  }

  // Through the warp's own rows in shared memory, which turns pairs into whole packs.
  template <int kOperand>
  __device__ __forceinline__ void write(const Sums& sums, HeadRows out) const {
    T* const staged = warp_rows<kOperand>();
    Sums::each([&](int r, int c) {
      T* const to = staged + moved(place_in_tile(quad_in_warp(), first_column()), 8 * r, column_offset(c));
      if (c % 2 == 0) store_floats(Floats<2>{{sums.at[r][c], sums.at[r][c + 1]}}, to);
    });
    __syncwarp();
    const int element = lane_in_warp() % kPacksPerRow * kPack;
    const int rows = element < place_.head_size ? place_.length - place_.warp_row : 0;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kWarp / kPacksPerRow) {
      const int row = first + lane_in_warp() / kPacksPerRow;
      // As a uint4, since nvcc splits the store of one of our own packs here.
      const uint4 pack = *reinterpret_cast<const uint4*>(staged + place_in_tile(row, element));
      T* const to = reinterpret_cast<T*>(out.data) + out.index(place_.warp_row + row, element);
      if (row < rows) *reinterpret_cast<uint4*>(to) = pack;
    }
  }

 private:
  __device__ static Memory& memory() { return *dynamic_shared<Memory>(); }

  __device__ __forceinline__ static void load_factor(std::uint32_t (&words)[4], const T* row) {
    load_matrices(words, row);
    if constexpr (kTf32) {
      for (std::uint32_t& word : words) word = convert_to_tf32(word);
    }
  }

  /// `from` can be read even if the pack is not `present`.
  __device__ __forceinline__ static void copy_pack(void* to, const void* from, bool present) {
    if (has_sm_80()) return start_copy(to, from, present);
    const uint4 pack = *static_cast<const uint4*>(from);
    const unsigned kept = present ? ~0U : 0U;
    *static_cast<uint4*>(to) = {pack.x & kept, pack.y & kept, pack.z & kept, pack.w & kept};
  }

  /// Rows permute their packs, so that the eight rows of a matrix lie in different banks. Padding would do
  /// that too, but two blocks with heads of 64 would then not fit an SM with 100 KiB.
  __device__ static int place_in_tile(int row, int element) {
    constexpr int kRowsPerLine =
        kPacksPerRow < 8 ? 8 / kPacksPerRow : 1;  // of 128 bytes, which is all the banks
    return row * kHead + (element ^ (row % 8 / kRowsPerLine * kPack));
  }

  /// The place a multiple of 8 rows down, and `elements` across. That must share no bit with the element at
  /// `place`.
  __device__ static int moved(int place, int rows, int elements) { return (place ^ elements) + rows * kHead; }

  template <int kOperand>
  __device__ static T* warp_rows() {
    return &memory().own[kOperand][warp_in_block() * kWarpRows * kHead];
  }

  template <int kRows>
  __device__ __forceinline__ void start_rows(T* to, HeadRows from, int first_row) const {
    constexpr int kRowsAtOnce = kAttentionThreads / kPacksPerRow;
    static_assert(kRows % kRowsAtOnce == 0);
    const auto thread = static_cast<int>(threadIdx.x);
    const int element = thread % kPacksPerRow * kPack, end = element < place_.head_size ? place_.length : 0;

#pragma unroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int position = first_row + first + thread / kPacksPerRow;
      const std::int64_t source =
          from.index(min(position, place_.length - 1), min(element, place_.head_size - kPack));
      copy_pack(to + moved(place_in_tile(thread / kPacksPerRow, element), first, 0),
                reinterpret_cast<const T*>(from.data) + source, position < end);
    }
  }

  /// Adds a[strip] @ b, which is two packs deep, to 16 of each strip's columns from `column`.
  template <class Tile>
  __device__ __forceinline__ static void add_squares(Tile& cells, int column,
                                                     const std::uint32_t (&a)[kStrips][4],
                                                     const std::uint32_t (&b)[4]) {
    const int c = column / kQuad;
#pragma unroll
    for (int r = 0; r < Tile::kRows; r += 2) {
      multiply_add(T{}, &cells.at[r][c], &cells.at[r + 1][c], a[r / 2], b[0], b[1]);
      multiply_add(T{}, &cells.at[r][c + 2], &cells.at[r + 1][c + 2], a[r / 2], b[2], b[3]);
    }
  }

  BlockPlace place_;
  HeadRows swept_[2] = {};
  const QueryFacts* facts_ = nullptr;
  int current_ = 0;
};

// Two strips of 16 rows a warp halve the reads of the swept tile. They are used where the registers allow.
template <int kHead>
constexpr int kWarpRowsFor = kHead <= 64 ? 32 : 16;

template <class T, int kHead>
void run_padded(const Attention& kernel, const Context& context) {
  launch_attention<TensorCore<T, kHead, 1, kWarpRowsFor<kHead>, std::is_same_v<T, float> ? 32 : 64>>(kernel,
                                                                                                     context);
}

template <class T, int kHead>
void run_padded(const AttentionGradient& kernel, const Context& context) {
  launch_attention<TensorCore<T, kHead, 2, kWarpRowsFor<kHead>, 32>>(kernel, context);
}

template <class K>
void run_typed(const K& kernel, const Context& context) {
  const std::int64_t head_size = kernel.in.head_size;
  with_type(kernel.in.type, [&]<class T>(T) {
    if constexpr (std::is_same_v<T,
                                 BFloat16>) {  // such heads are too rare to be worth compiling for each type
      if (head_size <= 32) return run_padded<T, 32>(kernel, context);
    }
    if constexpr (!std::is_same_v<T, float>) {
      if (head_size > 64) return run_padded<T, kMostTensorCoreHeadSize>(kernel, context);
    }
    run_padded<T, 64>(kernel, context);
  });
}

}  // namespace

void run_on_tensor_cores(const Attention& kernel, const Context& context) { run_typed(kernel, context); }
void run_on_tensor_cores(const AttentionGradient& kernel, const Context& context) {
  run_typed(kernel, context);
}

}  // namespace lockstep::detail::cuda
