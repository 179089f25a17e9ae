#pragma once

#include <algorithm>
#include <vector>

#include "runtime/device/transformer_kernels.h"
#include "tests/device/reference_values.h"

// The definitions of the kernels in runtime/device/transformer_kernels.h.
namespace lockstep::detail::reference {

inline Index named_row(const RowIndex& index, Index row) {
  return index.ids != nullptr ? index.ids[row] : row % index.period * index.step;
}

inline void apply(const Gather& k) {
  for (Index i = 0; i < k.rows * k.width; ++i) {
    const double entry = get(k.table, k.table_type, named_row(k.index, i / k.width) * k.width + i % k.width);
    k.out[i] = single(k.base != nullptr ? k.base[i] + entry : entry);
  }
}

inline void apply(const ScatterAdd& k) {
  std::vector<double> totals;
  for (Index i = 0; i < k.rows * k.width; ++i) {
    const Index row = named_row(k.index, i / k.width), place = row * k.width + i % k.width;
    if (place >= std::ssize(totals)) totals.resize(place + 1);
    if (row != k.frozen_row) totals[place] += k.in[i];
  }
  for (Index i = 0; i < std::ssize(totals); ++i) k.table[i] = single(k.table[i] + totals[i]);
}

inline void apply(const Arange& k) {
  for (Index i = 0; i < k.count; ++i) k.out[i] = i;
}

inline void apply(const ShiftLabels& k) {
  std::fill_n(k.out, k.count, kIgnoredLabel);
  for (Index i = 1; i < k.count; ++i) {
    const bool padding = k.mask != nullptr && (k.mask[i - 1] == 0 || k.mask[i] == 0);
    if (i % k.length != 0 && !padding) k.out[i - 1] = k.labels[i];
  }
}

inline void apply(const Normalize& k) {
  const Index sample_size = k.rows_per_sample * k.width;
  for (Index i = 0; k.branch != nullptr && i < k.rows * k.width; ++i)
    k.sum[i] = k.x[i] + dropped(k.dropout, i / sample_size, i % sample_size, get(k.branch, k.type, i));
  const auto width = static_cast<double>(k.width);
  for (Index row = 0; row < k.rows; ++row) {
    const float* const s = (k.branch != nullptr ? k.sum : k.x) + row * k.width;
    double mean = 0, variance = 0;
    for (Index i = 0; k.means != nullptr && i < k.width; ++i) mean += s[i] / width;
    for (Index i = 0; i < k.width; ++i) variance += (s[i] - mean) * (s[i] - mean) / width;
    const double inverse_deviation = 1 / std::sqrt(variance + k.eps);
    if (k.means != nullptr) k.means[row] = single(mean);
    k.inverse_deviations[row] = single(inverse_deviation);
    for (Index i = 0; i < k.width; ++i) {
      put(k.out, k.out_type, row * k.width + i,
          (s[i] - mean) * inverse_deviation * get(k.weight, k.type, i) +
              (k.bias != nullptr ? get(k.bias, k.type, i) : 0));
    }
  }
}

inline void apply(const NormalizeGradient& k) {
  const auto width = static_cast<double>(k.width);
  std::vector<double> dweight(k.width), dbias(k.width), dbranch_sums(k.width);
  for (Index row = 0; row < k.rows; ++row) {
    const double inverse = k.inverse_deviations[row];
    const auto centred = [&](Index i) { return double{k.s[row * k.width + i]} - k.mean(row); };
    const auto upstream = [&](Index i) { return get(k.upstream, k.upstream_type, row * k.width + i); };
    double dmean = 0, dvariance = 0;
    for (Index i = 0; i < k.width; ++i) {
      dweight[i] += upstream(i) * centred(i) * inverse;
      dbias[i] += upstream(i);
      if (k.means != nullptr) dmean -= upstream(i) * get(k.weight, k.type, i) * inverse;
      dvariance -= upstream(i) * get(k.weight, k.type, i) * centred(i) * inverse * inverse * inverse / 2;
    }
    for (Index i = 0; i < k.width; ++i) {
      float& ds = k.ds[row * k.width + i];
      ds = single((k.accumulate ? ds : 0) + upstream(i) * get(k.weight, k.type, i) * inverse +
                  (dmean + dvariance * 2 * centred(i)) / width);
      const float dbranch =
          dropped(k.dropout, row / k.rows_per_sample, row % k.rows_per_sample * k.width + i, ds);
      if (k.dbranch != nullptr) put(k.dbranch, k.type, row * k.width + i, dbranch);
      dbranch_sums[i] += dbranch;
    }
  }
  if (k.dweight != nullptr) std::transform(dweight.begin(), dweight.end(), k.dweight, single);
  if (k.dbias != nullptr) std::transform(dbias.begin(), dbias.end(), k.dbias, single);
  if (k.dbranch_sums != nullptr)
    std::transform(dbranch_sums.begin(), dbranch_sums.end(), k.dbranch_sums, single);
}

inline void apply(const SwiGlu& k) {
  for (Index i = 0; i < k.count; ++i) {
    const double gate = get(k.gate, k.type, i);
    put(k.out, k.type, i, gate / (1 + std::exp(-gate)) * get(k.up, k.type, i));
  }
}

inline void apply(const SwiGluGradient& k) {
  for (Index i = 0; i < k.count; ++i) {
    const double gate = get(k.gate, k.type, i), open = 1 / (1 + std::exp(-gate)),
                 upstream = get(k.upstream, k.type, i);
    put(k.dgate, k.type, i, upstream * get(k.up, k.type, i) * (open + gate * open * (1 - open)));
    put(k.dup, k.type, i, upstream * gate * open);
  }
}

inline void apply(const Rotate& k) {
  for (Index i = 0; i < k.rows * k.heads * k.pairs; ++i) {
    const Index head = i / k.pairs, first = 2 * head * k.pairs + i % k.pairs;
    const auto position = static_cast<float>(k.first_position + head / k.heads % k.length);
    const double angle = position * k.frequencies[i % k.pairs] * k.direction;
    const double x = get(k.in, k.type, first), y = get(k.in, k.type, first + k.pairs);
    put(k.out, k.type, first, x * std::cos(angle) - y * std::sin(angle));
    put(k.out, k.type, first + k.pairs, y * std::cos(angle) + x * std::sin(angle));
  }
}

/// One query's view of its head's keys.
struct Query {
  const AttentionInputs& in;
  Index sample, head, position;
  std::vector<double> probabilities = std::vector<double>(in.length);
  std::vector<double> dropout_factors = std::vector<double>(in.length);
  double log_sum = 0;

  Index query_start() const { return (sample * in.length + position) * in.stride + head * in.head_size; }
  Index key_start(Index key) const {
    return (sample * in.length + key) * in.key_stride + head / in.group * in.head_size;
  }
  Index output_start() const { return ((sample * in.length + position) * in.heads + head) * in.head_size; }

  double dot(const void* a, Index a_start, const void* b, Index b_start) const {
    double total = 0;
    for (Index i = 0; i < in.head_size; ++i)
      total += get(a, in.type, a_start + i) * get(b, in.type, b_start + i);
    return total;
  }

  void look() {
    double total = 0;
    for (Index key = 0; key < (in.causal ? position + 1 : in.length); ++key) {
      if (in.mask != nullptr && in.mask[sample * in.length + key] == 0) continue;
      total += probabilities[key] = std::exp(in.scale * dot(in.q, query_start(), in.k, key_start(key)));
      const philox::Words words = philox::generate(
          in.dropout.keys.key(), {philox::low(key & ~24), philox::low(position & ~8), philox::low(head),
                                  philox::low(in.dropout.first_sample + sample)});
      const std::uint32_t word = std::array{words.x, words.y, words.z, words.w}[key / 8 % 4];
      const std::uint32_t bits = position / 8 % 2 == 0 ? word % 65536 : word / 65536;
      dropout_factors[key] = bits * 65536 >= in.dropout.threshold ? in.dropout.scale : 0;
    }
    if (total == 0) return;
    for (double& probability : probabilities) probability /= total;
    log_sum = std::log(total);
  }
};

template <class Visit>
void for_each_query(const AttentionInputs& in, Visit visit) {
  for (Index i = 0; i < in.samples * in.heads * in.length; ++i) {
    Query query{in, i / in.length / in.heads, i / in.length % in.heads, i % in.length};
    if (query.position < in.first_query) continue;
    query.look();
    visit(query);
  }
}

inline void apply(const Attention& k) {
  const AttentionInputs& in = k.in;
  for_each_query(in, [&](const Query& query) {
    k.log_sums[(query.sample * in.heads + query.head) * in.length + query.position] = single(query.log_sum);
    for (Index i = 0; i < in.head_size; ++i) {
      double total = 0;
      for (Index key = 0; key < in.length; ++key)
        total += query.probabilities[key] * query.dropout_factors[key] *
                 get(in.v, in.type, query.key_start(key) + i);
      put(k.out, in.type, query.output_start() + i, total);
    }
  });
}

/// From the inputs alone: `out` and `log_sums` only save the back ends some work.
inline void apply(const AttentionGradient& k) {
  const AttentionInputs& in = k.in;
  std::vector<double> dq(in.samples * in.length * in.stride), dk = dq, dv = dq, dprobabilities(in.length);
  for_each_query(in, [&](const Query& query) {
    const Index own = query.query_start();
    double mean = 0;
    for (Index key = 0; key < in.length; ++key) {
      dprobabilities[key] = query.dropout_factors[key] *
                            query.dot(k.upstream, query.output_start(), in.v, query.key_start(key));
      mean += query.probabilities[key] * dprobabilities[key];
    }
    for (Index key = 0; key < in.length; ++key) {
      const Index other = query.key_start(key);
      const double dscore = query.probabilities[key] * (dprobabilities[key] - mean) * in.scale;
      for (Index i = 0; i < in.head_size; ++i) {
        dq[own + i] += dscore * get(in.k, in.type, other + i);
        dk[other + i] += dscore * get(in.q, in.type, own + i);
        dv[other + i] += query.probabilities[key] * query.dropout_factors[key] *
                         get(k.upstream, in.type, query.output_start() + i);
      }
    }
  });
  for (Index i = 0; i < std::ssize(dq); ++i) {
    if (i % in.stride < in.heads * in.head_size) put(k.dq, in.type, i, dq[i]);
    if (i >= in.samples * in.length * in.key_stride || i % in.key_stride >= in.heads * in.head_size) continue;
    put(k.dk, in.type, i, dk[i]);
    put(k.dv, in.type, i, dv[i]);
  }
  const std::vector<double>* const gradients[] = {&dq, &dk, &dv};
  for (Index i = 0; k.sums[0] != nullptr && i < 3 * in.heads * in.head_size; ++i) {
    double total = 0;
    for (Index place = i / 3; place < std::ssize(dq); place += in.stride) total += (*gradients[i % 3])[place];
    k.sums[i % 3][i / 3] = single(total);
  }
}

}  // namespace lockstep::detail::reference
