#include "runtime/cuda/attention_passes.cuh"

// Two cores of attention_passes.cuh in fp32 multiply-adds, on slices of 64 elements of the head.
namespace lockstep::detail::cuda {
namespace {

/// What they share: how a slice comes into shared memory, and the two products on it there.
class Fp32Tiles {
 public:
  static constexpr int kWarpRows = 16, kColumns = 32, kSlice = 64;
  static constexpr int kBlockRows = kAttentionWarps * kWarpRows;

  static constexpr bool kIsExact = true;

  using Scores = Cells<kWarpRows, kColumns>;
  using Sums = Cells<kWarpRows, kSlice>;

  __device__ static bool is_supported() { return true; }
  __device__ static int element_of(int c) { return c / 4 * kGroup + 4 * lane_in_quad() + c % 4; }
  __device__ const QueryFacts* facts() const { return facts_ + current_; }

  __device__ __forceinline__ void sweep_over(HeadRows a, HeadRows b, const QueryFacts* facts = nullptr) {
    swept_[0] = a;
    swept_[1] = b;
    facts_ = facts;
  }

 protected:
  static constexpr int kPitch = kSlice + 4;  // so that eight rows lie in different banks
  // Of every 16 elements of the sums, a lane has four neighbours, which it can read in one access.
  static constexpr int kGroup = 4 * kQuad;

  __device__ explicit Fp32Tiles(const BlockPlace& place) : place_(place) {}

  /// The row of a thread's cells at[r], among the block's.
  __device__ static std::ptrdiff_t own_row(int r) {
    return warp_in_block() * kWarpRows + 8 * r + quad_in_warp();
  }
  __device__ int rows_in_block() const { return min(kBlockRows, place_.length - place_.first_row); }

  /// Copies a slice of `rows` rows, rounded up to whole warps' worth, with zeros past the length and the
  /// head.
  template <int N>
  __device__ __forceinline__ void copy_rows(float* to, HeadRows from, int first_row, int rows,
                                            int first_element) const {
    constexpr int kRowsAtOnce = kAttentionThreads / (kSlice / N);
    const auto thread = static_cast<int>(threadIdx.x);
    const int in_slice = thread % (kSlice / N) * N, element = first_element + in_slice;
    const int end = element < place_.head_size ? place_.length : 0;
    if (element >= round_up(place_.head_size, kGroup)) return;
#pragma unroll(N)
    for (int first = 0; first < round_up(rows, kWarpRows); first += kRowsAtOnce) {
      const int row = first + thread / (kSlice / N), position = first_row + row;
      Floats<N> values = read<N>(from, position, element);
      for (float& value : values.at) value = position < end ? value : 0;
      store(values, to + (row * kPitch + in_slice));
    }
  }

  /// The nearest elements that exist. Several at once are fp32.
  template <int N>
  __device__ __forceinline__ Floats<N> read(HeadRows from, int position, int element) const {
    return load_floats<N>(from.data, N > 1 ? DType::f32 : place_.type,
                          from.index(min(position, place_.length - 1), min(element, place_.head_size - N)));
  }

  __device__ __forceinline__ static void add_dot_products(Scores& product, const float* own,
                                                          const float* swept, int elements) {
#pragma unroll 1
    for (int element = 0; element < elements; element += 4) {
      const Floats<4> upper = load<4>(own + own_row(0) * kPitch + element),
                      lower = load<4>(own + own_row(1) * kPitch + element);
#pragma unroll
      for (int c = 0; c < Scores::kPerRow; ++c) {
        const Floats<4> other = load<4>(swept + ((first_column() + column_offset(c)) * kPitch + element));
        product.at[0][c] = add_dot(product.at[0][c], upper, other);
        product.at[1][c] = add_dot(product.at[1][c], lower, other);
      }
    }
  }

  template <int kWeightPitch>
  __device__ __forceinline__ static void stage(const Scores& scores, float* weights) {
    Scores::each([&](int r, int c) {
      weights[own_row(r) * kWeightPitch + first_column() + column_offset(c)] = scores.at[r][c];
    });
  }

  template <int kWeightPitch>
  __device__ __forceinline__ static void add_weighted_rows(Sums& sums, const float* weights,
                                                           const float* swept, int elements) {
#pragma unroll 1
    for (int column = 0; column < kColumns; column += 4) {
      const Floats<4> upper = load<4>(weights + own_row(0) * kWeightPitch + column),
                      lower = load<4>(weights + own_row(1) * kWeightPitch + column);
#pragma unroll
      for (int group = 0; group < kSlice / kGroup; ++group) {
        if (group * kGroup >= elements) continue;
        const float* const from = swept + (column * kPitch + element_of(4 * group));
        constexpr std::ptrdiff_t kRow = kPitch;
        const Floats<4> rows[] = {load<4>(from), load<4>(from + kRow), load<4>(from + 2 * kRow),
                                  load<4>(from + 3 * kRow)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Floats<4> other{{rows[0].at[j], rows[1].at[j], rows[2].at[j], rows[3].at[j]}};
          sums.at[0][4 * group + j] = add_dot(sums.at[0][4 * group + j], upper, other);
          sums.at[1][4 * group + j] = add_dot(sums.at[1][4 * group + j], lower, other);
        }
      }
    }
  }

  template <int N>
  __device__ __forceinline__ float dot_in_packs(HeadRows a, HeadRows b, int row) const {
    static_assert(kGroup == order::kAttentionSums);
    float totals[4] = {};
#pragma unroll 1
    for (int first = 0; first < place_.head_size; first += kGroup) {
#pragma unroll
      for (int i = 0; i < 4; i += N) {
        const int element = first + element_of(i);
        const Floats<N> x = read<N>(a, row, element), y = read<N>(b, row, element);
        for (int j = 0; j < N; ++j)
          totals[i + j] = element < place_.head_size ? fmaf(x.at[j], y.at[j], totals[i + j]) : totals[i + j];
      }
    }
    return across_lanes<kQuad>(pairwise<4>(totals), Add());
  }

  BlockPlace place_;
  HeadRows swept_[2] = {};
  const QueryFacts* facts_ = nullptr;
  int current_ = 0, next_ = 0;

 private:
  __device__ __forceinline__ static float add_dot(float sum, const Floats<4>& a, const Floats<4>& b) {
    return fmaf(a.at[3], b.at[3],
                fmaf(a.at[2], b.at[2], fmaf(a.at[1], b.at[1], fmaf(a.at[0], b.at[0], sum))));
  }
};

/// For fp32 heads of whole packs in one slice, which are the usual ones. The block's own rows stay in shared
/// memory, and the next tile waits in registers while the last is in use.
template <int kOwnOperands>
class ResidentCore : public Fp32Tiles {
  static constexpr int kWeightPitch = kColumns + 4, kRowsAtOnce = kAttentionThreads / (kSlice / 4);

  struct alignas(16) Memory {
    float own[kOwnOperands][kBlockRows * kPitch];
    float swept[2][kColumns * kPitch];
    float weights[kBlockRows * kWeightPitch];
  };

 public:
  static constexpr int kSharedBytes = sizeof(Memory);
  static constexpr bool kWarpsMayRest = true;
  static_assert(kSharedBytes <= 64 << 10, "all that sm_75 has");

  __device__ static DType type_of(const AttentionInputs& /*in*/) { return DType::f32; }
  __host__ __device__ static int slices(int /*head_size*/) { return 1; }

  __device__ __forceinline__ ResidentCore(const BlockPlace& place, const HeadRows (&own)[kOwnOperands])
      : Fp32Tiles(place) {
#pragma unroll
    for (int i = 0; i < kOwnOperands; ++i)
      copy_rows<4>(memory().own[i], own[i], place.first_row, rows_in_block(), 0);
  }

  __device__ __forceinline__ void fetch(int first) {
    next_ = first;
    for_fetched([&](Floats<4>& pack, int operand, int row) {
      pack = read<4>(swept_[operand], first + row, own_element());
    });
  }

  __device__ __forceinline__ void advance() {
    const int rows = own_element() < place_.head_size ? place_.length - next_ : 0;
    __syncthreads();
    for_fetched([&](Floats<4> pack, int operand, int row) {
      for (float& value : pack.at) value = row < rows ? value : 0;
      store(pack, &memory().swept[operand][row * kPitch + own_element()]);
    });
    __syncthreads();
    current_ = next_;
  }

  __device__ __forceinline__ float dot_rows(HeadRows a, HeadRows b, int row) const {
    return dot_in_packs<4>(a, b, row);
  }

  template <int kOperand>
  __device__ __forceinline__ Scores scores() const {
    Scores product{};
    add_dot_products(product, memory().own[kOperand], memory().swept[kOperand], place_.head_size);
    return product;
  }

  template <int kOperand>
  __device__ __forceinline__ void accumulate(Sums& sums, const Scores& scores) const {
    __syncwarp();
    stage<kWeightPitch>(scores, memory().weights);
    __syncwarp();
    add_weighted_rows<kWeightPitch>(sums, memory().weights, memory().swept[kOperand], place_.head_size);
  }

  template <int kOperand>
  __device__ __forceinline__ void write(const Sums& sums, HeadRows out) const {
    Sums::each([&](int r, int c) {
      if (c % 4 != 0) return;
      const Floats<4> pack{{sums.at[r][c], sums.at[r][c + 1], sums.at[r][c + 2], sums.at[r][c + 3]}};
      const int end = element_of(c) < place_.head_size ? place_.length : 0;
      if (place_.row(r) < end)
        store(pack, reinterpret_cast<float*>(out.data) + out.index(place_.row(r), element_of(c)));
    });
  }

 private:
  __device__ static Memory& memory() { return *dynamic_shared<Memory>(); }
  /// Where this thread's packs of a tile lie in their rows.
  __device__ static int own_element() { return static_cast<int>(threadIdx.x) % (kSlice / 4) * 4; }

  template <class Visit>
  __device__ __forceinline__ void for_fetched(Visit visit) {
    constexpr int kTurns = kColumns / kRowsAtOnce;
#pragma unroll
    for (int i = 0; i < 2 * kTurns; ++i)
      visit(fetched_[i], i / kTurns, i % kTurns * kRowsAtOnce + static_cast<int>(threadIdx.x) / (kSlice / 4));
  }

  Floats<4> fetched_[2 * kColumns / kRowsAtOnce] = {};
};

/// For any type and head, on any card. Each product brings its factors into shared memory, a slice at a time.
/// A block writes one slice; a larger head has several blocks, which each compute the whole scores.
class SlicedCore : public Fp32Tiles {
 public:
  static constexpr int kSharedBytes = sizeof(float) * (kBlockRows + kColumns) * kPitch;
  static constexpr bool kWarpsMayRest = false;

  __device__ static DType type_of(const AttentionInputs& in) { return in.type; }
  __host__ __device__ static int slices(int head_size) { return ceil_div(head_size, kSlice); }

  template <int kOwnOperands>
  __device__ __forceinline__ SlicedCore(const BlockPlace& place, const HeadRows (&own)[kOwnOperands])
      : Fp32Tiles(place), own_{own[0], own[kOwnOperands - 1]} {}

  __device__ void fetch(int first) { next_ = first; }
  __device__ void advance() { current_ = next_; }
  __device__ __forceinline__ float dot_rows(HeadRows a, HeadRows b, int row) const {
    return dot_in_packs<1>(a, b, row);
  }

  template <int kOperand>
  __device__ __forceinline__ Scores scores() const {
    Scores product{};
#pragma unroll 1
    for (int first = 0; first < place_.head_size; first += kSlice) {
      __syncthreads();
      copy_slice(left(), own_[kOperand], place_.first_row, rows_in_block(), first);
      copy_slice(right(), swept_[kOperand], current_, kColumns, first);
      __syncthreads();
      if (has_rows()) add_dot_products(product, left(), right(), min(kSlice, place_.head_size - first));
    }
    return product;
  }

  template <int kOperand>
  __device__ __forceinline__ void accumulate(Sums& sums, const Scores& scores) const {
    __syncthreads();
    stage<kPitch>(scores, left());
    copy_slice(right(), swept_[kOperand], current_, kColumns, place_.slice * kSlice);
    __syncthreads();
    if (has_rows())
      add_weighted_rows<kPitch>(sums, left(), right(), place_.head_size - place_.slice * kSlice);
  }

  template <int kOperand>
  __device__ __forceinline__ void write(const Sums& sums, HeadRows out) const {
    __syncthreads();
    Sums::each([&](int r, int c) { left()[own_row(r) * kPitch + element_of(c)] = sums.at[r][c]; });
    __syncthreads();
    const int rows = rows_in_block();
    const auto in_slice = static_cast<int>(threadIdx.x % kSlice);
    const int element = place_.slice * kSlice + in_slice, end = element < place_.head_size ? rows : 0;
#pragma unroll 2
    for (int first = 0; first < rows; first += kAttentionThreads / kSlice) {
      const int row = first + static_cast<int>(threadIdx.x / kSlice);
      if (row >= end) continue;
      store_floats(load<1>(left() + (row * kPitch + in_slice)), out.data, place_.type,
                   out.index(place_.first_row + row, element));
    }
  }

 private:
  __device__ static float* left() { return dynamic_shared<float>(); }
  __device__ static float* right() { return left() + std::ptrdiff_t{kBlockRows} * kPitch; }
  __device__ bool has_rows() const { return place_.warp_row < place_.length; }

  __device__ __forceinline__ void copy_slice(float* to, HeadRows from, int first_row, int rows,
                                             int first_element) const {
    if (place_.type == DType::f32 && place_.head_size % 4 == 0)
      return copy_rows<4>(to, from, first_row, rows, first_element);
    copy_rows<1>(to, from, first_row, rows, first_element);
  }

  HeadRows own_[2];
};

template <int kOwnOperands, class K>
void run_fitting_core(const K& kernel, const Context& context) {
  const AttentionInputs& in = kernel.in;
  if (in.type == DType::f32 && in.head_size % 4 == 0 && in.head_size <= Fp32Tiles::kSlice)
    return launch_attention<ResidentCore<kOwnOperands>>(kernel, context);
  launch_attention<SlicedCore>(kernel, context);
}

}  // namespace

void run_in_fp32(const Attention& kernel, const Context& context) { run_fitting_core<1>(kernel, context); }
void run_in_fp32(const AttentionGradient& kernel, const Context& context) {
  run_fitting_core<2>(kernel, context);
}

}  // namespace lockstep::detail::cuda
