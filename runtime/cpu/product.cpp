#include "runtime/cpu/product.h"

#include "runtime/device/sum_orders.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/product.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/tiles_inl.h"

// A block of a waits in the second-level cache while panels of b pass through the first. Each panel is
// fetched while the last is in use, and packed just before its own, so weights need no packed copy. Sums that
// are not finished wait in the workspace, panel by panel, and the result is touched only once.

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kMostDepth = 400, kBlockWords = 100000, kMostColumns = 1536;
/// A shallow product writes more than it reads, so it takes wide panels of this many words.
constexpr std::int64_t kShallow = 64, kPanelWords = 32768;
constexpr std::int64_t kPage = 1024, kFewColumns = 64, kManyColumns = 512;
constexpr std::int64_t kLine = 16, kTermsATurn = 32;

/// The longest piece of `total` cut evenly into multiples of `unit`, none much longer than `most`.
std::int64_t even_piece(std::int64_t total, std::int64_t most, std::int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

/// Whether blocks of a, `depth` terms wide, repay a copy.
bool packs_left(const Matmul& k, std::int64_t depth) {
  if (k.transpose_a) return true;
  // Rows that lie whole pages apart crowd one set of the first-level cache.
  if (k.a_row() % kPage == 0) return k.n > kFewColumns;
  // Rows with gaps fill the second level unevenly, and processors without AVX-512 have little of it.
  return kLanes < kMaxLanes && k.a_row() > depth && k.n >= kManyColumns;
}

/// Brings the rows of a matrix into the cache, a few lines at a time.
class Fetcher {
 public:
  Fetcher(const Matrix& from, std::int64_t inner, std::int64_t columns, std::int64_t turns)
      : row_(static_cast<const float*>(from.data)),
        stride_(from.stride),
        rows_(from.is_transposed ? columns : inner),
        width_((from.is_transposed ? inner : columns) + (from.stride % kLine != 0 ? kLine : 0)),
        lines_a_turn_(ceil_div(rows_ * ceil_div(width_, kLine), turns)) {}

  HWY_INLINE void take_turn() {
    for (std::int64_t line = 0; line < lines_a_turn_ && rows_ > 0; ++line) {
      __builtin_prefetch(row_ + column_, 0, 2);
      if ((column_ += kLine) < width_) continue;
      column_ = 0;
      row_ += stride_;
      --rows_;
    }
  }

 private:
  const float* row_ = nullptr;
  std::int64_t stride_ = 0, rows_ = 0, width_ = 0, lines_a_turn_ = 0, column_ = 0;
};

/// A block of the left factor. In strips, each tile's rows are interleaved.
struct Block {
  Dense words;
  std::int64_t rows, depth;
  bool is_in_strips;
};

/// What becomes of a panel's sums. Each of these starts at the panel's first row and column.
struct Ending {
  Dense from{}, to{};  ///< Without `from`, the sums start at zero.
  Dense addends[Fold::kMaxTerms + 2];
  int addend_count = 0;

  void add(const float* data, std::int64_t stride) {
    addends[addend_count++] = {const_cast<float*>(data), stride};
  }
};

template <int kRows, int kVectors>
HWY_INLINE void product_tile(const Ending& ending, Factor a, Dense b, std::int64_t depth, std::int64_t row,
                             std::int64_t column, Fetcher& next) {
  Tile<kRows, kVectors> tile(ending.from.data != nullptr ? ending.from.from(row, column) : Dense{});
  tile.prefetch(ending.to.from(row, column));
  for (int i = 0; i < ending.addend_count; ++i) {
    if (ending.addends[i].data != ending.to.data) tile.prefetch(ending.addends[i].from(row, column));
  }
  for (std::int64_t done = 0; done < depth; done += kTermsATurn) {
    next.take_turn();
    tile.add_product({static_cast<const std::byte*>(a.data) + done * a.inner_step, a.row_step, a.inner_step},
                     b.from(done), std::min(kTermsATurn, depth - done));
  }
  tile.clear_signs_of_zeros();
  for (int i = 0; i < ending.addend_count; ++i) tile.add(ending.addends[i].from(row, column));
  tile.store_to(ending.to.from(row, column));
}

template <int kVectors>
HWY_NOINLINE void pack_panel(float* packed, const Matrix& from, std::int64_t depth, Range columns) {
  constexpr std::int64_t kWidth = kVectors * kLanes, kRowsAtOnce = 8;
  if (from.is_transposed || columns.size() % kWidth != 0) {
    for (std::int64_t column = columns.begin; column < columns.end; column += kWidth)
      pack({packed + column * depth, kWidth}, from.from(0, column), depth,
           std::min(kWidth, columns.end - column), /*pairs=*/false);
    return;
  }
  const auto* const words = static_cast<const float*>(from.data);
  for (std::int64_t first = 0, stride = from.stride; first < depth; first += kRowsAtOnce) {
    for (std::int64_t column = columns.begin; column < columns.end; column += kWidth) {
      for (std::int64_t row = first; row < std::min(first + kRowsAtOnce, depth); ++row) {
        for (std::int64_t i = 0; i < kWidth; i += kLanes)
          store(load(words + row * stride + column + i), packed + column * depth + row * kWidth + i);
      }
    }
  }
}

/// Row by row, so that the result is written in long runs. `b` holds a matrix for each column of tiles.
template <int kVectors>
HWY_NOINLINE void multiply_panel(const Ending& ending, const Block& a, const float* b, Range columns,
                                 Fetcher& next) {
  constexpr std::int64_t kWidth = kVectors * kLanes;
  for (std::int64_t row = 0; row < a.rows;) {
    with_tile_height(a.rows - row, [&]<int kRows>() HWY_ATTR {
      for (std::int64_t column = columns.begin; column < columns.end; column += kWidth) {
        const Dense right{const_cast<float*>(b) + column * a.depth, kWidth};
        if (a.is_in_strips) {
          product_tile<kRows, kVectors>(ending, transposed({a.words.row(row), kRows}), right, a.depth, row,
                                        column, next);
        } else {
          product_tile<kRows, kVectors>(ending, plain(a.words.from(row)), right, a.depth, row, column, next);
        }
      }
      row += kRows;
    });
  }
}

class Product {
 public:
  Product(const Matmul& k, std::byte* memory)
      : k_(k),
        a_{k.a, DType::f32, k.a_row(), k.transpose_a},
        b_{k.b, DType::f32, k.transpose_b ? k.k : k.n, k.transpose_b},
        part_(std::min(k.k, k.part())),
        depth_(even_piece(part_, kMostDepth, 8)),
        height_(even_piece(k.m, std::min<std::int64_t>(kBlockWords / depth_, 1024), kTileRows)),
        reads_a_in_place_(!packs_left(k, depth_)),
        panel_(kTileColumns * (k.n <= kFewColumns || depth_ <= kShallow
                                   ? std::clamp<std::int64_t>(kPanelWords / depth_ / kTileColumns, 1,
                                                              ceil_div(k.n, kTileColumns))
                                   : 1)),
        width_(k.k > depth_ ? even_piece(k.n, kMostColumns, panel_) : k.n),
        workspace_(memory) {}

  std::size_t workspace_bytes() const { return workspace_.used(); }

  void run(std::int64_t batch) {
    a_.data = static_cast<const float*>(k_.a) + batch * k_.m * k_.k;
    b_.data = static_cast<const float*>(k_.b) + batch * k_.k * k_.n;
    out_ = static_cast<float*>(k_.out) + batch * k_.m * k_.n;
    for (std::int64_t column = 0; column < k_.n; column += width_) {
      for (std::int64_t row = 0; row < k_.m; row += height_) {
        for (Range terms = terms_from(0); !terms.empty(); terms = terms_from(terms.end))
          multiply_block({row, std::min(row + height_, k_.m)}, {column, std::min(column + width_, k_.n)},
                         terms);
      }
    }
  }

 private:
  Range terms_from(std::int64_t first) const {
    return {first, std::min({first + depth_, (first / part_ + 1) * part_, k_.k})};
  }

  Block left_block(Range rows, Range terms) const {
    const Matrix from = a_.from(rows.begin, terms.begin);
    const auto* const words = static_cast<const float*>(from.data);
    if (reads_a_in_place_)
      return {{const_cast<float*>(words), from.stride}, rows.size(), terms.size(), false};
    if (!k_.transpose_a) {
      for (std::int64_t row = 0; row < rows.size(); ++row)
        std::copy_n(words + row * from.stride, terms.size(), packed_a_.row(row));
      return {packed_a_, rows.size(), terms.size(), false};
    }
    constexpr std::int64_t kTermsAtOnce = 8;  // as many as a set of the cache holds
    for (std::int64_t first = 0; first < terms.size(); first += kTermsAtOnce) {
      const std::int64_t last = std::min(first + kTermsAtOnce, terms.size());
      Fetcher next(from.transposed().from(last), std::min(kTermsAtOnce, terms.size() - last), rows.size(),
                   ceil_div(rows.size(), kTileRows));
      for (std::int64_t row = 0; row < rows.size();) {
        with_tile_height(rows.size() - row, [&, stride = from.stride]<int kRows>() HWY_ATTR {
          next.take_turn();
          float* const strip = packed_a_.row(row);
          for (std::int64_t term = first; term < last; ++term)
            std::memcpy(strip + term * kRows, words + term * stride + row, sizeof(float) * kRows);
          row += kRows;
        });
      }
    }
    return {packed_a_, rows.size(), terms.size(), true};
  }

  Ending ending_of(Range rows, std::int64_t column, Range terms) const {
    const std::int64_t place = column % width_ * height_;
    const Dense running{running_.data + place, panel_}, totals{totals_.data + place, panel_};
    Ending ending;
    if (terms.begin % part_ != 0) ending.from = running;
    ending.to = running;
    if (terms.end % part_ != 0 && terms.end != k_.k) return ending;
    if (terms.end > part_) ending.add(totals.data, totals.stride);
    ending.to = totals;
    if (terms.end != k_.k) return ending;

    const std::int64_t stride = k_.out_row(), first = rows.begin * stride + column;
    ending.to = {out_ + first, stride};
    if (k_.bias != nullptr) ending.add(static_cast<const float*>(k_.bias) + column, 0);
    if (k_.accumulate) ending.add(ending.to.data, stride);
    if (k_.fold == nullptr) return ending;
    const std::int64_t in_fold = k_.fold->parts[0].begin + first;
    for (int term = k_.fold->term_count; term > 0; --term)
      ending.add(k_.fold->terms[term - 1] + in_fold, stride);
    ending.to.data = k_.fold->out + in_fold;
    return ending;
  }

  /// Of the panel that is packed after the one that ends at `column`.
  Fetcher next_panel(Range rows, Range columns, Range terms, std::int64_t column) const {
    if (column >= columns.end) {
      column = columns.begin;
      terms = terms_from(terms.end < k_.k ? terms.end : 0);
    }
    return {b_.from(terms.begin, column), terms.size(), std::min(panel_, k_.n - column),
            ceil_div(rows.size(), kTileRows) * (panel_ / kTileColumns) * ceil_div(terms.size(), kTermsATurn)};
  }

  void multiply_block(Range rows, Range columns, Range terms) const {
    const Block a = left_block(rows, terms);
    for (std::int64_t first = columns.begin; first < columns.end; first += panel_) {
      const std::int64_t width = std::min(panel_, columns.end - first);
      const Ending ending = ending_of(rows, first, terms);
      Fetcher next = next_panel(rows, columns, terms, first + panel_);
      const auto multiply = [&]<int kVectors>(const Ending& to, Range part) HWY_ATTR {
        pack_panel<kVectors>(packed_b_.data, b_.from(terms.begin, first), a.depth, part);
        if (!part.empty()) multiply_panel<kVectors>(to, a, packed_b_.data, part, next);
      };
      const std::int64_t tiles = width / kTileColumns * kTileColumns,
                         twos = width / (2 * kLanes) * 2 * kLanes, vectors = width / kLanes * kLanes;
      multiply.template operator()<kTileVectors>(ending, {0, tiles});
      multiply.template operator()<2>(ending, {tiles, twos});
      multiply.template operator()<1>(ending, {twos, vectors});
      if (vectors == width) continue;
      // The last columns are less than a vector, and the result has no room for a whole one.
      Ending staged;
      staged.from = ending.from;
      staged.to = {last_columns_.data, panel_};
      multiply.template operator()<1>(staged, {vectors, width});
      for (std::int64_t row = 0, left = width - vectors; row < a.rows; ++row) {
        Floats sum = load(staged.to.row(row) + vectors);
        for (int i = 0; i < ending.addend_count; ++i)
          sum = hn::Add(load(ending.addends[i].row(row) + vectors, left), sum);
        store(sum, ending.to.row(row) + vectors, left);
      }
    }
  }

  Dense take_if(bool is_needed, std::int64_t rows, std::int64_t stride) {
    return workspace_.take(is_needed ? rows : 0, stride);
  }

  const Matmul& k_;
  Matrix a_, b_;
  float* out_ = nullptr;
  const std::int64_t part_, depth_, height_;
  const bool reads_a_in_place_;
  const std::int64_t panel_, width_;
  Workspace workspace_;
  const Dense packed_a_ = take_if(!reads_a_in_place_, height_, staggered(depth_)),
              packed_b_ = workspace_.take(depth_, panel_),
              running_ = take_if(part_ > depth_, height_, width_),
              totals_ = take_if(k_.k > part_, height_, width_),
              last_columns_ = take_if(k_.n % kLanes != 0, height_, panel_);
};

}  // namespace

std::size_t multiply_in_order(const Matmul& kernel, std::byte* workspace) {
  Product product(kernel, workspace);
  for (std::int64_t batch = 0; workspace != nullptr && batch < kernel.batches; ++batch) product.run(batch);
  return product.workspace_bytes();
}

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail::cpu {

HWY_EXPORT(multiply_in_order);

std::size_t product::run(const Matmul& kernel, std::byte* workspace) {
  return HWY_DYNAMIC_DISPATCH(multiply_in_order)(kernel, workspace);
}

}  // namespace lockstep::detail::cpu
#endif
