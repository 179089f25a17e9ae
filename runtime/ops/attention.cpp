#include <cmath>

#include "lockstep/layers.h"
#include "runtime/core/fail.h"
#include "runtime/ops/strided.h"

namespace lockstep {

using namespace detail;

void detail::check_mask(const char* op, const Tensor& mask, const Shape& shape) {
  if (!mask.defined()) return;
  Pass::of(op, {&mask});
  if (mask.dtype() != DType::i64 || mask.shape() != shape) {
    reject("{}: the mask must be int64 {}, not {} {}", op, to_string(shape), to_string(mask.dtype()),
           to_string(mask.shape()));
  }
}

namespace {

/// All but the addresses of q, k and v, for an input whose rows hold `parts` of them.
AttentionInputs describe_attention(Pass& pass, const Shape& shape, std::int64_t parts,
                                   const AttentionOptions& options) {
  if (shape.size() != 3 || options.heads < 1 || shape[2] % (parts * options.heads) != 0) {
    reject("attention: an input {} is not [samples, length, {}{} heads * head size]", to_string(shape),
           parts > 1 ? "3 * " : "", options.heads);
  }
  const std::int64_t head_size = shape[2] / parts / options.heads;
  if (head_size > AttentionInputs::kMaxHeadSize) {
    reject("attention: a head of {} elements is over the limit of {}; use more heads", head_size,
           AttentionInputs::kMaxHeadSize);
  }
  const std::int64_t key_heads = options.key_value_heads != 0 ? options.key_value_heads : options.heads;
  if (key_heads < 1 || options.heads % key_heads != 0 || (parts > 1 && key_heads != options.heads)) {
    reject(
        "attention: {} heads cannot share {} heads of keys; give a divisor, and keys and values of their own",
        options.heads, key_heads);
  }
  const std::int64_t group = options.heads / key_heads;
  check_mask("attention", options.mask, {shape[0], shape[1]});
  DropoutMask dropout = pass.next_mask(options.dropout, shape);
  if (dropout.threshold != 0 && shape[0] != pass.options.samples.size()) {
    reject("attention: dropout needs one sequence a sample, but an input {} is of {} samples",
           to_string(shape), pass.options.samples.size());
  }
  dropout.keys = philox::RoundKeys(philox::derive(dropout.keys.key(), dropout.step));
  dropout.threshold -= dropout.threshold % DropoutMask::kAttentionStep;
  dropout.scale = static_cast<float>(1 / (1 - dropout.threshold * 0x1p-32));
  const double scale = options.scale != 0 ? options.scale : 1 / std::sqrt(static_cast<double>(head_size));
  return {nullptr,
          nullptr,
          nullptr,
          data<std::int64_t>(options.mask),
          shape[0],
          shape[1],
          options.heads,
          head_size,
          shape[2],
          shape[2] / group,
          static_cast<float>(scale),
          options.causal,
          dropout,
          pass.type,
          pass.options.precision == Precision::tf32,
          pass.is_portable(),
          group};
}

/// The kernels add those in orders of their own.
bool gives_column_sums(const AttentionInputs& in) { return !in.portable && in.group == 1; }

struct Attended {
  Tensor out, log_sums;

  Attended(Pass& pass, const AttentionInputs& in)
      : out(make_tensor(pass.device, in.type, {in.samples, in.length, in.heads * in.head_size})),
        log_sums(pass.floats({in.samples, in.heads, in.length})) {
    pass.device.run(Attention{data(out), data(log_sums), in});
  }
};

/// Stores the new keys and values, and has the new queries attend to all that the cache then holds.
Tensor attend_through_cache(Pass& pass, AttentionInputs in, const AttentionOptions& options) {
  const auto& [keys, values] = *options.cache;
  const std::int64_t first = options.first_position, added = in.length,
                     width = in.heads / in.group * in.head_size;
  if (pass.tape || in.samples != 1 || in.mask != nullptr || !in.causal)
    reject("attention: a cache serves one causal sequence with no mask, outside training");
  if (first < 0 || first + added > keys.shape()[0] || width != keys.shape()[1]) {
    reject("attention: keys [{}, {}] from the position {} do not fit a cache {}", added, width, first,
           to_string(keys.shape()));
  }
  const auto bytes = static_cast<std::int64_t>(size_of(in.type));
  const Walk rows = walk_over({added, width}, {width, 1}, {in.key_stride, 1});
  pass.device.run(StridedCopy{element(keys, first * width), in.k, rows, bytes});
  pass.device.run(StridedCopy{element(values, first * width), in.v, rows, bytes});

  Tensor out = make_tensor(pass.device, in.type, {1, added, in.heads * in.head_size});
  const Tensor log_sums = pass.floats({in.heads, keys.shape()[0]});
  // The kernel counts rows from position 0, and touches no query before the first.
  in.q = static_cast<const std::byte*>(in.q) - first * in.stride * bytes;
  in.k = data(keys);
  in.v = data(values);
  in.key_stride = width;
  in.length = first + added;
  in.first_query = first;
  pass.device.run(
      Attention{data<std::byte>(out) - first * in.heads * in.head_size * bytes, data(log_sums), in});
  return out;
}

}  // namespace

KeyValueCache::KeyValueCache(const Scope& scope, std::int64_t positions, std::int64_t width)
    : keys(scope.buffer({positions, width})), values(scope.buffer({positions, width})) {}

Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const AttentionOptions& options) {
  Pass::of_pair("attention", keys, values);
  Pass& pass = Pass::of_floats("attention", {&queries});
  AttentionInputs in = describe_attention(pass, queries.shape(), 1, options);
  if (const Shape wanted{in.samples, in.length, in.key_stride}; keys.shape() != wanted) {
    reject("attention: queries {} need keys {}, not {}", to_string(queries.shape()), to_string(wanted),
           to_string(keys.shape()));
  }
  const Tensor q = pass.for_products(queries), k = pass.for_products(keys), v = pass.for_products(values);
  in.q = data(q);
  in.k = data(k);
  in.v = data(v);
  if (options.cache != nullptr) return attend_through_cache(pass, in, options);
  const Attended result(pass, in);
  Tensor y = result.out;
  pass.record(y, {&queries, &keys, &values},
              [&pass, in, result, q, k, v, mask = options.mask](const Tensor& dy, Gradients& gradients) {
                const auto output = [&](std::size_t input) {
                  return gradients.output_or_scratch(input, in.type, (input == 0 ? q : k).shape());
                };
                AttentionGradient kernel{
                    output(0), output(1), output(2), data(result.out), data(dy), data(result.log_sums), in};
                if (gives_column_sums(in) && gradients.wants_column_sums(0) &&
                    gradients.wants_column_sums(1) && gradients.wants_column_sums(2)) {
                  for (std::size_t input = 0; input < 3; ++input)
                    kernel.sums[input] = gradients.column_sums(input);
                }
                pass.device.run(kernel);
              });
  return y;
}

Tensor attention(const Tensor& packed, const AttentionOptions& options) {
  Pass& pass = Pass::of_floats("attention", {&packed});
  AttentionInputs in = describe_attention(pass, packed.shape(), 3, options);
  const Tensor qkv = pass.for_products(packed);
  const std::int64_t width = in.heads * in.head_size;
  in.q = element(qkv, 0);
  in.k = element(qkv, width);
  in.v = element(qkv, 2 * width);
  if (options.cache != nullptr) return attend_through_cache(pass, in, options);
  const Attended result(pass, in);
  Tensor y = result.out;
  pass.record(y, {&packed},
              [&pass, in, result, qkv, width, mask = options.mask](const Tensor& dy, Gradients& gradients) {
                auto* const dq = static_cast<std::byte*>(gradients.output(0, in.type));
                const std::size_t third = width * size_of(in.type);
                AttentionGradient kernel{
                    dq, dq + third, dq + 2 * third, data(result.out), data(dy), data(result.log_sums), in};
                if (float* const sums = gives_column_sums(in) ? gradients.column_sums(0) : nullptr) {
                  for (int part = 0; part < 3; ++part) kernel.sums[part] = sums + part * width;
                }
                pass.device.run(kernel);
              });
  return y;
}

}  // namespace lockstep
