#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/sums_inl.h"
#include "runtime/cpu/tiles_inl.h"

// One head of keys at a time is packed, and the queries of its group are taken a band at a time against the
// keys that they can see. A band's scores stay in the cache, and nothing grows with the square of the length.

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {

constexpr std::int64_t kBand = 32, kSums = order::kAttentionSums;

/// Some queries, and how many of the keys any of them sees.
struct Band {
  std::int64_t first, rows, keys;
};

class Head {
 public:
  Head(const AttentionInputs& in, std::byte* workspace)
      : in_(in),
        pairs_(goes_in_pairs(in.type)),
        length_(round_up(in.length, kBand)),
        width_(round_up(in.head_size, kMaxLanes)),
        workspace_(workspace) {}

  std::size_t workspace_bytes() const { return workspace_.used(); }

  void select(std::int64_t sample, std::int64_t key_head) {
    sample_ = sample;
    key_head_ = key_head;
    visible_end_ = 0;
    for (std::int64_t key = 0; key < length_; ++key) {
      const bool visible =
          key < in_.length && (in_.mask == nullptr || in_.mask[sample * in_.length + key] != 0);
      hidden_.data[key] = visible ? 0 : 1;
      if (visible) visible_end_ = key + 1;
    }
    pack(k_transposed_, key_rows_of(in_.k).transposed(), in_.head_size, visible_end_, pairs_);
  }

  void forward(void* out, float* log_sums) {
    pack(k_or_v_, key_rows_of(in_.v), visible_end_, in_.head_size, pairs_);
    for_each_band([&](const Band& band) HWY_ATTR {
      float tops[kBand] = {}, sums[kBand] = {};
      // In two loops, so that one row's reduction overlaps the next row's loads.
      for (std::int64_t row = 0; row < band.rows; ++row) tops[row] = scale_and_find_top(band, row);
      for (std::int64_t row = 0; row < band.rows; ++row) sums[row] = exponentiate(band, row, tops[row]);
      multiply(into(band_), plain(weights_), k_or_v_, band.rows, in_.head_size, words_in(band.keys, pairs_),
               pairs_);
      for (std::int64_t row = 0; row < band.rows; ++row)
        copy_out(out, out_stride(), band.first + row, head_, band_.row(row),
                 sums[row] == 0 ? 0 : in_.dropout.scale / sums[row]);
      for (std::int64_t row = 0; row < band.rows; row += kLanes) {
        const Floats sum = load(sums + row), log_sum = hn::Add(load(tops + row), formula::log(sum));
        store(hn::IfThenElse(hn::Gt(sum, splat(0)), log_sum, sum),  // which keeps 0 and NaN
              log_sums + row_of_log_sums() + band.first + row, band.rows - row);
      }
    });
  }

  void backward(const AttentionGradient& k) {
    pack(k_or_v_, key_rows_of(in_.k), visible_end_, in_.head_size, pairs_);
    pack(v_transposed_, key_rows_of(in_.v).transposed(), in_.head_size, visible_end_, pairs_);
    std::fill_n(dk_.data, length_ * width_, 0.0F);
    std::fill_n(dv_.data, length_ * width_, 0.0F);
    for_each_band([&](const Band& band) HWY_ATTR {
      const Matrix queries = rows_of(in_.q, in_.stride), upstream = rows_of(k.upstream, out_stride());
      multiply_by_keys(dscores_, upstream, v_transposed_, band);
      differentiate_softmaxes(k, band);
      add_over_queries(dv_, weights_, upstream, band);
      add_over_queries(dk_, dweights_, queries, band);
      multiply(into(band_), plain(dweights_), k_or_v_, band.rows, in_.head_size, words_in(band.keys, pairs_),
               pairs_);
      for (std::int64_t row = 0; row < band.rows; ++row)
        copy_out(k.dq, in_.stride, band.first + row, head_, band_.row(row), in_.scale, k.sums[0]);
    });
    for (std::int64_t row = 0; row < in_.length; ++row) {
      copy_out(k.dk, in_.key_stride, row, key_head_, dk_.row(row), in_.scale, k.sums[1]);
      copy_out(k.dv, in_.key_stride, row, key_head_, dv_.row(row), in_.dropout.scale, k.sums[2]);
    }
  }

 private:
  std::int64_t out_stride() const { return in_.heads * in_.head_size; }
  std::int64_t row_of_log_sums() const { return (sample_ * in_.heads + head_) * in_.length; }

  template <class Work>
  void for_each_band(const Work& work) {
    for (head_ = key_head_ * in_.group; head_ < (key_head_ + 1) * in_.group; ++head_) {
      for (std::int64_t first = in_.first_query; first < in_.length; first += kBand) work(score(first));
    }
  }

  Matrix rows_of(const void* array, std::int64_t stride) const {
    return Matrix{array, in_.type, stride}.from(sample_ * in_.length, head_ * in_.head_size);
  }

  Matrix key_rows_of(const void* array) const {
    return Matrix{array, in_.type, in_.key_stride}.from(sample_ * in_.length, key_head_ * in_.head_size);
  }

  void copy_out(void* array, std::int64_t stride, std::int64_t position, std::int64_t head, const float* row,
                float factor, float* column_sums = nullptr) const {
    const Target to{array, in_.type};
    const std::int64_t first = (sample_ * in_.length + position) * stride + head * in_.head_size,
                       size = in_.head_size;
    for (std::int64_t i = 0; i < size; i += kLanes) {
      const Floats values = hn::MulAdd(load(row + i), splat(factor), splat(0));  // clears the sign of a zero
      to.set(first + i, size - i, values);
      if (column_sums == nullptr) continue;
      float* const sums = column_sums + head * size + i;
      store(hn::Add(load(sums, size - i), values), sums, size - i);
    }
  }

  void multiply_by_keys(Dense out, Matrix rows, Dense columns, const Band& band) const {
    pack_rows(band_, rows.from(band.first), band.rows, in_.head_size, pairs_);
    multiply(into(out), plain(band_), columns, band.rows, band.keys, words_in(in_.head_size, pairs_), pairs_);
  }

  /// totals += weights^T @ rows. Pairs then run along the queries, so the weights are packed once more.
  void add_over_queries(Dense totals, Dense weights, Matrix rows, const Band& band) const {
    pack(band_, rows.from(band.first), band.rows, in_.head_size, pairs_);
    if (pairs_)
      pack(scores_, {weights.data, in_.type, 2 * weights.stride}, band.rows, round_up(band.keys, kLanes),
           true);
    multiply(onto(totals), transposed(pairs_ ? scores_ : weights), band_, band.keys, in_.head_size,
             words_in(band.rows, pairs_), pairs_);
  }

  /// Leaves the band's unscaled scores, and its random words.
  Band score(std::int64_t first) const {
    const std::int64_t rows = std::min(kBand, in_.length - first);
    const Band band{first, rows, in_.causal ? std::min(first + rows, visible_end_) : visible_end_};
    multiply_by_keys(scores_, rows_of(in_.q, in_.stride), k_transposed_, band);
    if (in_.dropout.threshold != 0) draw(first, band.keys);
    return band;
  }

  /// Reads a query's scaled scores, with minus infinity for the keys that it does not see.
  HWY_INLINE auto scaled_scores(const Band& band, std::int64_t row) const {
    const std::int64_t end = in_.causal ? band.first + row + 1 : in_.length,
                       surely_seen = in_.mask != nullptr ? 0 : end;
    return [=, scores = scores_.row(row), hidden = hidden_.data, scale = in_.scale](std::int64_t i) HWY_ATTR {
      const Floats scaled = hn::Mul(load(scores + i), splat(scale));
      if (i + kLanes <= surely_seen) return scaled;
      const auto seen = hn::And(hn::FirstN(FloatTag(), std::clamp<std::int64_t>(end - i, 0, kLanes)),
                                hn::Eq(load(hidden + i), splat(0)));
      return hn::IfThenElse(seen, scaled, splat(kMinusInfinity));
    };
  }

  HWY_INLINE auto probabilities(const Band& band, std::int64_t row, float log_sum) const {
    return [log_sum, score_at = scaled_scores(band, row)](std::int64_t i)
               HWY_ATTR { return formula::exp(score_at(i) - splat(log_sum)); };
  }

  /// Applies a query's dropout, without its scale.
  HWY_INLINE auto keeper(std::int64_t row) const {
    return [words = words_of(row), threshold = in_.dropout.threshold](Floats x, std::int64_t i)
               HWY_ATTR { return threshold == 0 ? x : hn::IfThenZeroElse(dropped(words + i, threshold), x); };
  }

  /// Writes a row of a product's left factor.
  HWY_INLINE auto writer(Dense factor, std::int64_t row) const {
    return [words = factor.row(row), pairs = pairs_](Floats x, std::int64_t i)
               HWY_ATTR { pairs ? store_for_pairs(x, words + i / 2) : store(x, words + i); };
  }

  float scale_and_find_top(Band band, std::int64_t row) const {
    const auto score_at = scaled_scores(band, row);
    float* const scores = scores_.row(row);
    Floats largest = splat(kMinusInfinity);
    for (std::int64_t i = 0; i < round_up(band.keys, kSums); i += kLanes) {
      const Floats scaled = score_at(i);
      store(scaled, scores + i);
      largest = hn::Max(largest, scaled);
    }
    const float top = hn::GetLane(hn::MaxOfLanes(FloatTag(), largest));
    return top == kMinusInfinity ? 0 : top;
  }

  float exponentiate(Band band, std::int64_t row, float top) const {
    const auto keep = keeper(row);
    const auto write = writer(weights_, row);
    const float* const scores = scores_.row(row);
    return sum_in_turn(band.keys, [&](std::int64_t i, Floats sum) HWY_ATTR {
      const Floats weight = formula::exp(load(scores + i) - splat(top));
      write(keep(weight, i), i);
      return sum + weight;
    });
  }

  /// `add(i, sum)` returns the running sums with the terms from i, which goes on to a multiple of `kSums`.
  template <class Add>
  static HWY_INLINE float sum_in_turn(std::int64_t count, const Add& add) {
    Floats sums[kSums / kLanes];
    for (Floats& sum : sums) sum = splat(0);
    for (std::int64_t i = 0; i < count;) {
      for (Floats& sum : sums) {
        sum = add(i, sum);
        i += kLanes;
      }
    }
    return add_pairwise(sums);
  }

  /// The mean of a query's probabilities' gradients under them, which is upstream . out.
  float mean_from_output(const AttentionGradient& k, std::int64_t position) const {
    const auto row_of = [&](const void* array) {
      return Source{rows_of(array, out_stride()).from(position).data, in_.type};
    };
    const Source upstream = row_of(k.upstream), out = row_of(k.out);
    return sum_in_turn(in_.head_size, [&, size = in_.head_size](std::int64_t i, Floats sum) HWY_ATTR {
      return i < size ? hn::MulAdd(upstream.at(i, size - i), out.at(i, size - i), sum) : sum;
    });
  }

  /// The same without an output that was rounded to 16 bits. It leaves the probabilities in the scores'
  /// place.
  float mean_from_scores(Band band, std::int64_t row, float log_sum) const {
    const auto probability_at = probabilities(band, row, log_sum);
    const auto keep = keeper(row);
    float *const scores = scores_.row(row), *const gradients = dscores_.row(row);
    Floats total[1] = {splat(0)};
    for (std::int64_t i = 0; i < band.keys; i += kLanes) {
      const Floats probability = probability_at(i);
      total[0] = hn::MulAdd(probability, keep(load(gradients + i), i), total[0]);
      store(probability, scores + i);
    }
    return add_pairwise(total) * in_.dropout.scale;
  }

  template <class ProbabilityAt>
  void differentiate_softmax(Band band, std::int64_t row, ProbabilityAt probability_at, float mean) const {
    const auto keep = keeper(row);
    const auto write_weight = writer(weights_, row), write_gradient = writer(dweights_, row);
    const float* const gradients = dscores_.row(row);
    const Floats rescale = splat(in_.dropout.scale);
    for (std::int64_t i = 0; i < band.keys; i += kLanes) {
      const Floats probability = probability_at(i);
      write_gradient(probability * hn::MulSub(keep(load(gradients + i), i), rescale, splat(mean)), i);
      write_weight(keep(probability, i), i);
    }
  }

  void differentiate_softmaxes(const AttentionGradient& k, Band band) const {
    float means[kBand];
    const float* const log_sums = k.log_sums + row_of_log_sums() + band.first;
    if (in_.type == DType::f32) {
      for (std::int64_t row = 0; row < band.rows; ++row) means[row] = mean_from_output(k, band.first + row);
      for (std::int64_t row = 0; row < band.rows; ++row)
        differentiate_softmax(band, row, probabilities(band, row, log_sums[row]), means[row]);
    } else {
      for (std::int64_t row = 0; row < band.rows; ++row)
        means[row] = mean_from_scores(band, row, log_sums[row]);
      for (std::int64_t row = 0; row < band.rows; ++row)
        differentiate_softmax(
            band, row, [stored = scores_.row(row)](std::int64_t i) HWY_ATTR { return load(stored + i); },
            means[row]);
    }
  }

  void draw(std::int64_t first, std::int64_t keys) const {
    constexpr std::uint32_t kCounters =
        16;  // a fixed length, for the compiler to vectorise: 8 keys of 2 queries
    const DropoutMask mask = in_.dropout;
    const std::uint32_t sample = philox::low(sample_), head = philox::low(head_);
    for (std::uint32_t row = 0; row < 8; ++row) {
      for (std::int64_t begin = 0; begin < keys; begin += kBand) {
        std::uint32_t drawn[4][kCounters];
        for (std::uint32_t c = 0; c < kCounters; ++c) {
          const philox::Words words = mask.attention_words(
              sample, head, philox::low(first) + row + c / 8 * 16, philox::low(begin) + c % 8);
          drawn[0][c] = words.x;
          drawn[1][c] = words.y;
          drawn[2][c] = words.z;
          drawn[3][c] = words.w;
        }
        for (std::uint32_t query = 0; query < 4; ++query) {
          std::uint32_t* const to = words_of(row + 8 * query) + begin;
          const int shift = query % 2 == 0 ? 16 : 0;
          for (std::uint32_t word = 0; word < 4; ++word) {
            for (std::uint32_t c = 0; c < 8; ++c) to[8 * word + c] = drawn[word][query / 2 * 8 + c] << shift;
          }
        }
      }
    }
  }

  std::uint32_t* words_of(std::int64_t row) const {
    return reinterpret_cast<std::uint32_t*>(words_.row(row));
  }

  Dense per_key(std::int64_t rows) { return workspace_.take(rows, staggered(length_)); }

  const AttentionInputs in_;
  const bool pairs_;
  const std::int64_t length_, width_;  // padded
  Workspace workspace_;
  const Dense k_or_v_ = workspace_.take(length_, width_), dk_ = workspace_.take(length_, width_),
              dv_ = workspace_.take(length_, width_), band_ = workspace_.take(kBand, width_);
  const Dense k_transposed_ = per_key(width_), v_transposed_ = per_key(width_), scores_ = per_key(kBand),
              dscores_ = per_key(kBand), words_ = per_key(kBand), hidden_ = per_key(1);
  // The probabilities that dropout kept, and the scores' gradients, as products read them.
  const Dense weights_ = pairs_ ? per_key(kBand) : scores_, dweights_ = pairs_ ? per_key(kBand) : dscores_;
  std::int64_t sample_ = 0, key_head_ = 0, head_ = 0, visible_end_ = 0;
};

std::size_t attention_workspace(const AttentionInputs& in) { return Head(in, nullptr).workspace_bytes(); }

void attention(const Attention& k, std::byte* workspace) {
  Head head(k.in, workspace);
  for (std::int64_t i = 0, heads = k.in.heads / k.in.group; i < k.in.samples * heads; ++i) {
    head.select(i / heads, i % heads);
    head.forward(k.out, k.log_sums);
  }
}

void attention_gradient(const AttentionGradient& k, std::byte* workspace) {
  for (float* const sums : k.sums) {
    if (sums != nullptr) std::fill_n(sums, k.in.heads * k.in.head_size, 0.0F);
  }
  Head head(k.in, workspace);
  for (std::int64_t i = 0, heads = k.in.heads / k.in.group; i < k.in.samples * heads; ++i) {
    head.select(i / heads, i % heads);
    head.backward(k);
  }
}

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail::cpu {

HWY_EXPORT(attention_workspace);
HWY_EXPORT(attention);
HWY_EXPORT(attention_gradient);

std::size_t workspace_of(const AttentionInputs& in) { return HWY_DYNAMIC_DISPATCH(attention_workspace)(in); }
void run(const Attention& kernel, std::byte* workspace) {
  HWY_DYNAMIC_DISPATCH(attention)(kernel, workspace);
}
void run(const AttentionGradient& kernel, std::byte* workspace) {
  HWY_DYNAMIC_DISPATCH(attention_gradient)(kernel, workspace);
}

}  // namespace lockstep::detail::cpu
#endif
