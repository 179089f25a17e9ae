#pragma once

#include "runtime/cuda/attention_tiles.cuh"

// Attention's three kernels. Each output row has one owner, so no block adds to another's result, at the
// price of computing the scores in both backward passes.
//
// A `Core` multiplies the tiles. It is made from one or two operands with the block's own rows, and has:
//
//   Scores                       a thread's cells of [kWarpRows, kColumns]
//   Sums                         its cells of [kWarpRows, a slice of the head]
//   element_of(c)                the element of the slice that a lane has in its cells c of the sums
//   sweep_over(a, b, facts)      names the two operands whose rows are swept
//   fetch(first), advance()      name the next tile of swept rows, and make it the current one
//   scores<i>()                  own[i] @ swept[i]^T
//   accumulate<i>(sums, scores)  sums += scores @ swept[i]
//   dot_rows(a, b, row)          the dot product of that row of two arrays, to each lane of a quad
//   facts()                      the QueryFacts of the current tile
//   write<i>(sums, rows)         stores the sums; own[i] is lost
//   kIsExact                     whether it computes as docs/portable.md says, with no approximations
//   kWarpsMayRest                whether the warps need not all call the products
namespace lockstep::detail::cuda {

// Leaves each thread all 255 registers. Without a number, ptxas may spill to fit one more block.
inline constexpr int kResidentBlocks = 2;

/// Exact cores work in powers of e, and the others in powers of 2, which the card has an instruction for.
template <class Core>
struct Powers {
  static constexpr float kOfE = Core::kIsExact ? 1 : kLog2E;  ///< The exponent that gives e.

  __device__ __forceinline__ static float of(float score, float factor, float base) {
    if constexpr (Core::kIsExact) return formula::exp(score * factor - base);
    return fast_exp2(fmaf(score, factor, -base));
  }
  __device__ __forceinline__ static float exponent_of(float power) {
    if constexpr (Core::kIsExact) return formula::log(power);
    return log2f(power);
  }
};

struct GradientPass : AttentionGradient {
  QueryFacts* facts;
  float* shares;  ///< Of the column sums, or null: [3, samples, warps along a sequence, heads * head size].
  unsigned heads_per_block;  ///< In the pass for dk and dv, which have a head for each so many.
  std::int64_t key_gradient_stride;
};

/// It clears the sign of a zero, which would show whether hidden tiles were skipped.
__device__ __forceinline__ float scaled(float sum, float factor) { return fmaf(sum, factor, 0); }

__device__ __forceinline__ const std::int64_t* mask_of(const AttentionInputs& in, const BlockPlace& place) {
  return in.mask != nullptr ? in.mask + place.sample * in.length : nullptr;
}

/// Where a head starts in [samples, heads, length].
__device__ __forceinline__ std::int64_t head_start(const AttentionInputs& in, const BlockPlace& place,
                                                   int length) {
  return (place.sample * in.heads + place.head) * length;
}

/// For a block that owns queries: calls `work(tile, hide_unseen)` for each tile with a key that they see.
template <class Core, class Work>
__device__ __forceinline__ void sweep_keys(Core& core, const AttentionInputs& in, const BlockPlace& place,
                                           Work work) {
  const int end =
      in.causal ? min(place.length, place.first_row + kAttentionWarps * Core::kWarpRows) : place.length;
  const int warp_end = in.causal ? place.warp_row + Core::kWarpRows : end;
  sweep(core, mask_of(in, place), 0, end, [&](const ColumnTile& tile) {
    if (Core::kWarpsMayRest && tile.first >= (place.warp_row < place.length ? warp_end : 0)) return;
    work(tile, [&](typename Core::Scores& cells, float value) {
      const bool on_diagonal = in.causal && tile.first + Core::kColumns > place.first_row;
      if (!on_diagonal && tile.present == low_bits(Core::kColumns)) return;
      hide(cells, value, [&](int r) {
        return tile.present & low_bits(in.causal ? place.row(r) - tile.first + 1 : Core::kColumns);
      });
    });
  });
}

/// Each row's softmax over the tiles so far. Powers are counted from the row's `top`.
template <class Core>
struct RunningSoftmax {
  using Scores = typename Core::Scores;
  using Sums = typename Core::Sums;
  /// Of a row's running sums, those that a lane has.
  static constexpr int kTotals = Core::kIsExact ? order::kAttentionSums / kQuad : 1;

  float top[Scores::kRows];
  float totals[Scores::kRows][kTotals] = {};

  __device__ __forceinline__ RunningSoftmax() {
    for (float& value : top) value = -INFINITY;
  }

  __device__ __forceinline__ float top_with(const Scores& scores, float factor, int r) const {
    float largest = -INFINITY;
#pragma unroll
    for (const float score : scores.at[r]) largest = fmaxf(largest, score);
    return fmaxf(top[r], across_lanes<kQuad>(largest, Max()) * factor);
  }

  /// Turns the scores into powers of `factor` times them, and brings `sums` to the new top.
  __device__ __forceinline__ void add(Scores& scores, float factor, Sums& sums) {
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
      const float new_top = top_with(scores, factor, r);
      const float base = new_top == -INFINITY ? 0 : new_top, shrink = Powers<Core>::of(top[r], 1, base);
      top[r] = new_top;
      for (float& total : totals[r]) total *= shrink;
#pragma unroll
      for (int c = 0; c < Scores::kPerRow; ++c)
        totals[r][c % kTotals] += scores.at[r][c] = Powers<Core>::of(scores.at[r][c], factor, base);
#pragma unroll
      for (float& sum : sums.at[r]) sum *= shrink;
    }
  }

  /// Pairwise in the order of the columns, of which a lane has two in every eight.
  __device__ __forceinline__ float total(int r) const {
    if constexpr (kTotals == 1) {
      return across_lanes<kQuad>(totals[r][0], Add());
    } else {
      return across_lanes<kQuad>(pairwise<2>(totals[r]), Add()) +
             across_lanes<kQuad>(pairwise<2>(totals[r] + 2), Add());
    }
  }
};

template <class Core>
__global__ void __launch_bounds__(kAttentionThreads, kResidentBlocks) attend(const Attention k) {
  using Scores = typename Core::Scores;
  if (!Core::is_supported()) return __trap();
  const AttentionInputs& in = k.in;
  const BlockPlace place = place_block<Core>(in, Owns::queries);
  Core core(place, {place.rows_of(in.q, in.stride)});
  core.sweep_over(place.key_rows_of(in.k, in), place.key_rows_of(in.v, in));

  // Only a positive factor can wait until after the mask and the maximum.
  const float whole_factor = in.scale * Powers<Core>::kOfE;
  const bool scales_first = Core::kIsExact || whole_factor <= 0;
  const float factor = scales_first ? 1 : whole_factor;
  const auto seen_scores = [&](auto hide_unseen) {
    Scores scores = core.template scores<0>();
    if (scales_first) Scores::each([&](int r, int c) { scores.at[r][c] *= whole_factor; });
    hide_unseen(scores, -INFINITY);
    return scores;
  };
  RunningSoftmax<Core> softmax;
  // With the tops known, every rescaling is by exactly 1, so the size of a tile does not show.
  if (Core::kIsExact && in.portable) {
    sweep_keys(core, in, place, [&](const ColumnTile& /*tile*/, auto hide_unseen) {
      const Scores scores = seen_scores(hide_unseen);
#pragma unroll
      for (int r = 0; r < Scores::kRows; ++r) softmax.top[r] = softmax.top_with(scores, factor, r);
    });
  }
  typename Core::Sums out{};
  sweep_keys(core, in, place, [&](const ColumnTile& tile, auto hide_unseen) {
    Scores scores = seen_scores(hide_unseen);
    softmax.add(scores, factor, out);
    if (in.dropout.threshold != 0) drop_by_query(scores, in.dropout, place, tile.first);
    core.template accumulate<1>(out, scores);
  });

  float* const log_sums = k.log_sums + head_start(in, place, place.length);
#pragma unroll
  for (int r = 0; r < Scores::kRows; ++r) {
    const float total = softmax.total(r), inverse = in.dropout.scale / (total == 0 ? 1 : total);
    const float log_sum = (softmax.top[r] + Powers<Core>::exponent_of(total)) * (1 / Powers<Core>::kOfE);
#pragma unroll
    for (float& sum : out.at[r]) sum = scaled(sum, inverse);
    if (place.slice == 0 && lane_in_quad() == 0 && place.row(r) < place.length)
      log_sums[place.row(r)] = total == 0 ? 0 : log_sum;
  }
  core.template write<0>(out, place.rows_of(k.out, in.heads * in.head_size));
}

/// Lanes that far apart add up their values: the first lane the first half of them, and the other the rest.
template <int kDistance, int N>
__device__ __forceinline__ Floats<N / 2> halve(const Floats<N>& values) {
  const bool is_second = (lane_in_warp() & kDistance) != 0;
  Floats<N / 2> sums;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float first = values.at[i], second = values.at[N / 2 + i];
    sums.at[i] = (is_second ? second : first) + __shfl_xor_sync(~0U, is_second ? first : second, kDistance);
  }
  return sums;
}

/// Leaves this warp's share of the column sums of dq, dk or dv.
template <class Core>
__device__ __forceinline__ void share_column_sums(const GradientPass& k, int which, const BlockPlace& place,
                                                  const typename Core::Sums& sums) {
  using Sums = typename Core::Sums;
  if (k.shares == nullptr) return;
  Floats<Sums::kPerRow> of_lane{};
  Sums::each([&](int r, int c) { of_lane.at[c] += place.row(r) < place.length ? sums.at[r][c] : 0; });
  const auto totals = halve<kQuad>(halve<2 * kQuad>(halve<4 * kQuad>(of_lane)));
  const int first_cell = quad_in_warp() * (Sums::kPerRow / 8);
  const int warps = ceil_div(place.length, Core::kWarpRows),
            end = place.warp_row < place.length ? place.head_size : 0;
  const std::int64_t row = (which * k.in.samples + place.sample) * warps + place.warp_row / Core::kWarpRows;
#pragma unroll
  for (int c = 0; c < Sums::kPerRow / 8; ++c) {
    const int element = place.slice * Sums::kPerRow * kQuad + Core::element_of(first_cell + c);
    if (element < end) k.shares[(row * k.in.heads + place.head) * place.head_size + element] = totals.at[c];
  }
}

template <class Core>
__global__ void __launch_bounds__(kAttentionThreads, kResidentBlocks) query_gradient(const GradientPass k) {
  using Scores = typename Core::Scores;
  static_assert(kFactsPadding % (kAttentionWarps * Core::kWarpRows) == 0);
  if (!Core::is_supported()) return __trap();
  const AttentionInputs& in = k.in;
  const BlockPlace place = place_block<Core>(in, Owns::queries);
  const HeadRows upstream = place.rows_of(k.upstream, in.heads * in.head_size);
  Core core(place, {place.rows_of(in.q, in.stride), upstream});
  core.sweep_over(place.key_rows_of(in.k, in), place.key_rows_of(in.v, in));

  QueryFacts facts[Scores::kRows];
  QueryFacts* const saved = k.facts + head_start(in, place, round_up(place.length, kFactsPadding));
#pragma unroll
  for (int r = 0; r < Scores::kRows; ++r) {
    const int row = min(place.row(r), place.length - 1);
    const float log_sum = k.log_sums[head_start(in, place, place.length) + row];
    const float mean = core.dot_rows(place.rows_of(k.out, upstream.stride), upstream, row);
    // Past the end, q and the upstream read as zeros. With these facts, such rows add nothing to dk and dv.
    facts[r] = row == place.row(r) ? QueryFacts{log_sum * Powers<Core>::kOfE, mean} : QueryFacts{0, 0};
  }
#pragma unroll
  for (int r = 0; r < Scores::kRows; ++r) {
    if (place.slice == 0 && lane_in_quad() == 0) saved[place.row(r)] = facts[r];
  }

  const float factor = in.scale * Powers<Core>::kOfE;
  typename Core::Sums dq{};
  sweep_keys(core, in, place, [&](const ColumnTile& tile, auto hide_unseen) {
    Scores weights = core.template scores<0>(), gradients = core.template scores<1>();
    if (in.dropout.threshold != 0) drop_by_query(gradients, in.dropout, place, tile.first);
    Scores::each([&](int r, int c) {
      const float weight = Powers<Core>::of(weights.at[r][c], factor, facts[r].log_sum);
      gradients.at[r][c] = weight * fmaf(gradients.at[r][c], in.dropout.scale, -facts[r].mean_gradient);
    });
    hide_unseen(gradients, 0);
    core.template accumulate<0>(dq, gradients);
  });
  Core::Sums::each([&](int r, int c) { dq.at[r][c] = scaled(dq.at[r][c], in.scale); });
  core.template write<0>(dq, place.rows_of(k.dq, in.stride));
  share_column_sums<Core>(k, 0, place, dq);
}

template <class Core>
__global__ void __launch_bounds__(kAttentionThreads, kResidentBlocks)
    key_value_gradient(const GradientPass k) {
  using Scores = typename Core::Scores;
  if (!Core::is_supported()) return __trap();
  const AttentionInputs& in = k.in;
  BlockPlace place = place_block<Core>(in, Owns::keys, k.heads_per_block);
  Core core(place, {place.key_rows_of(in.k, in), place.key_rows_of(in.v, in)});

  const int last_row = min(place.length, place.first_row + kAttentionWarps * Core::kWarpRows) - 1;
  const bool any_key = find_tile<kWarp>(mask_of(in, place), place.first_row, last_row + 1).present != 0;
  const float factor = in.scale * Powers<Core>::kOfE;
  const bool drops = in.dropout.threshold != 0;
  const int first_query = in.causal ? place.warp_row : 0,
            warp_begin = place.warp_row < place.length ? first_query : INT32_MAX;
  typename Core::Sums dk{}, dv{};
  const auto add_tile = [&](const ColumnTile& tile) {
    if (Core::kWarpsMayRest && tile.first + Core::kColumns <= warp_begin) return;
    KeptByKey<Scores> kept;
    if (drops) kept.draw(in.dropout, place, tile.first);
    const QueryFacts* const facts = core.facts() + first_column();
    Scores weights = core.template scores<0>();
    Scores::each([&](int r, int c) {
      weights.at[r][c] = Powers<Core>::of(weights.at[r][c], factor, facts[column_offset(c)].log_sum);
    });
    if (in.causal && tile.first < last_row)
      hide(weights, 0, [&](int r) { return ~low_bits(place.row(r) - tile.first); });
    Scores gradients = core.template scores<1>();
    if (drops) kept.clear_dropped(gradients);
    Scores::each([&](int r, int c) {
      gradients.at[r][c] = weights.at[r][c] *
                           fmaf(gradients.at[r][c], in.dropout.scale, -facts[column_offset(c)].mean_gradient);
    });
    core.template accumulate<0>(dk, gradients);
    if (drops) kept.clear_dropped(weights);
    core.template accumulate<1>(dv, weights);
  };
  HeadRows queries = place.rows_of(in.q, in.stride),
           upstream = place.rows_of(k.upstream, in.heads * in.head_size);
  const QueryFacts* head_facts = k.facts + head_start(in, place, round_up(place.length, kFactsPadding));
#pragma unroll 1
  do {
    core.sweep_over(queries, upstream, head_facts);
    sweep(core, nullptr, in.causal ? place.first_row : 0, any_key ? place.length : 0, add_tile);
    const int head_bytes = place.head_size * element_bytes(place.type);
    queries.data += head_bytes;
    upstream.data += head_bytes;
    head_facts += round_up(place.length, kFactsPadding);
  } while (++place.head % k.heads_per_block != 0);
  // Again, since there was no register to keep it in.
  place = place_block<Core>(in, Owns::keys, k.heads_per_block);

  // Rows never mix, so whatever a masked key has gathered can wait until now to be thrown away.
  const std::int64_t* const mask = mask_of(in, place);
  bool shown[Scores::kRows];
#pragma unroll
  for (int r = 0; r < Scores::kRows; ++r)
    shown[r] = mask == nullptr || mask[min(place.row(r), last_row)] != 0;
  Core::Sums::each([&](int r, int c) {
    dk.at[r][c] = shown[r] ? scaled(dk.at[r][c], in.scale) : 0;
    dv.at[r][c] = shown[r] ? scaled(dv.at[r][c], in.dropout.scale) : 0;
  });
  core.template write<0>(dk, place.rows_of(k.dk, k.key_gradient_stride, place.head / k.heads_per_block));
  core.template write<1>(dv, place.rows_of(k.dv, k.key_gradient_stride, place.head / k.heads_per_block));
  share_column_sums<Core>(k, 1, place, dk);
  share_column_sums<Core>(k, 2, place, dv);
}

template <class Core>
void launch_attention(const Attention& k, const Context& context) {
  launch<attend<Core>, Core::kSharedBytes>(count_blocks<Core>(k.in), kAttentionThreads, context.stream, k);
}

template <class Core>
void launch_attention(const AttentionGradient& k, const Context& context) {
  static_assert(kAttentionWarps * Core::kWarpRows % Core::kColumns == 0,
                "all facts that are read were written");
  static_assert(Core::kWarpRows >= kLeastWarpRows);
  const AttentionInputs& in = k.in;
  std::byte* const after_facts = context.workspace + facts_bytes(in);
  GradientPass pass{k, reinterpret_cast<QueryFacts*>(context.workspace),
                    k.sums[0] != nullptr ? reinterpret_cast<float*>(after_facts) : nullptr,
                    static_cast<unsigned>(in.group), in.key_stride};
  if (splits_groups(in)) {
    pass.heads_per_block = 1;
    pass.key_gradient_stride = in.heads * in.head_size;
    pass.dk = after_facts;
    pass.dv = after_facts + query_bytes(in);
  }
  launch<query_gradient<Core>, Core::kSharedBytes>(count_blocks<Core>(in), kAttentionThreads, context.stream,
                                                   pass);
  launch<key_value_gradient<Core>, Core::kSharedBytes>(count_blocks<Core>(in, pass.heads_per_block),
                                                       kAttentionThreads, context.stream, pass);
  if (splits_groups(in)) sum_heads_of_groups(k, after_facts, context.stream);
  if (pass.shares == nullptr) return;
  sum_columns_of_each({k.sums[0], k.sums[1], k.sums[2]}, pass.shares,
                      in.samples * ceil_div<std::int64_t>(in.length, Core::kWarpRows),
                      in.heads * in.head_size, context.stream);
}

}  // namespace lockstep::detail::cuda
