#include "lockstep/layers.h"
#include "runtime/core/fail.h"
#include "runtime/ops/pass.h"

namespace lockstep {

using namespace detail;

namespace {

/// Rows of `table`, whose last dimension is their width, as an fp32 tensor of this shape. `ids` is what
/// `index` points into, if anything.
Tensor gather_rows(Pass& pass, const Tensor& table, RowIndex index, Shape shape, const Tensor& ids,
                   const Tensor& base = {}, std::int64_t frozen_row = -1) {
  const auto& variable = TensorAccess::variable(table);
  if (variable && variable->gradient_type != DType::f32)
    return gather_rows(pass, cast(table, DType::f32), index, std::move(shape), ids, base, frozen_row);
  Tensor y = pass.floats(std::move(shape));
  const std::int64_t width = y.shape().back(), rows = y.numel() / width;
  pass.device.run(Gather{data(y), data(base), data(table), index, rows, width, table.dtype()});
  pass.record(y, {&table, &base},
              [&pass, index, ids, rows, width, frozen_row, size = table.numel()](const Tensor& dy,
                                                                                 Gradients& gradients) {
                if (gradients.wanted(0)) {
                  const Gradients::Total total = gradients.total(0);
                  auto* const sums = static_cast<float*>(total.data);
                  if (!total.started) pass.device.run(Fill{sums, size});
                  pass.device.run(ScatterAdd{sums, data(dy), index, rows, width, frozen_row});
                }
                gradients.pass(1, dy);
              });
  return y;
}

void require_sequences(const char* op, const Tensor& x) {
  if (x.shape().size() != 3) reject("{}: needs [samples, length, width], not {}", op, to_string(x.shape()));
}

}  // namespace

Tensor embedding(const Tensor& ids, const Tensor& table, std::int64_t padding_id) {
  Pass::of("embedding", {&ids});
  Pass& pass = Pass::of_floats("embedding", {&table});
  if (ids.dtype() != DType::i64 || table.shape().size() != 2) {
    reject("embedding: needs int64 ids and a table [count, width], not {} ids and {}", to_string(ids.dtype()),
           to_string(table.shape()));
  }
  // On the host, which has a batch's ids anyway: a kernel could not say what was wrong.
  const Tensor on_host = ids.to_host();
  const Range samples = pass.options.samples;
  const std::int64_t count = table.shape()[0], size = ids.numel();
  for (std::int64_t i = 0; i < size; ++i) {
    if (const std::int64_t id = data<std::int64_t>(on_host)[i]; id < 0 || id >= count) {
      reject(
          "embedding: the id {} of the batch's sample {} is outside 0 to {}; use data that was made for this "
          "model",
          id, samples.begin + i * samples.size() / size, count - 1);
    }
  }
  Shape shape = ids.shape();
  shape.push_back(table.shape()[1]);
  return gather_rows(pass, table, {.ids = data<std::int64_t>(ids)}, std::move(shape), ids, {}, padding_id);
}

Embedding::Embedding(const Scope& scope, std::int64_t count, std::int64_t width, Init init)
    : weight(scope.parameter("weight", {count, width}, init)) {}

Tensor add_positions(const Tensor& x, const Tensor& table) {
  Pass& pass = Pass::of_floats("add_positions", {&x, &table});
  require_sequences("add_positions", x);
  const std::int64_t length = x.shape()[1];
  if (table.shape().size() != 2 || table.shape()[1] != x.shape()[2])
    reject("add_positions: a table {} does not fit an input {}", to_string(table.shape()),
           to_string(x.shape()));
  if (length > table.shape()[0]) {
    reject(
        "add_positions: a sequence has {} tokens, but the model has {} positions; shorten it with `seq_len`",
        length, table.shape()[0]);
  }
  return gather_rows(pass, table, {.period = length}, x.shape(), {}, cast(x, DType::f32));
}

Tensor rotary(const Tensor& x, const Tensor& frequencies, std::int64_t first_position) {
  Pass& pass = Pass::of_floats("rotary", {&x, &frequencies});
  require_sequences("rotary", x);
  const Shape& shape = x.shape();
  const std::int64_t pairs = frequencies.numel();
  if (frequencies.dtype() != DType::f32 || shape[2] % (2 * pairs) != 0) {
    reject("rotary: an input {} needs one fp32 frequency for each two elements of a head, not {} {}",
           to_string(shape), to_string(frequencies.dtype()), to_string(frequencies.shape()));
  }
  if (first_position < 0) reject("rotary: the first position cannot be {}", first_position);
  Tensor y = make_tensor(pass.device, x.dtype(), shape);
  const Rotate forward{data(y),
                       data(x),
                       data(frequencies),
                       shape[0] * shape[1],
                       shape[1],
                       shape[2] / (2 * pairs),
                       pairs,
                       first_position,
                       1,
                       x.dtype()};
  pass.device.run(forward);
  pass.record(y, {&x}, [&pass, forward, frequencies](const Tensor& dy, Gradients& gradients) {
    Rotate back = forward;
    back.out = gradients.output(0, dy.dtype());
    back.in = data(dy);
    back.direction = -1;
    pass.device.run(back);
  });
  return y;
}

Tensor first_position(const Tensor& x) {
  Pass& pass = Pass::of_floats("first_position", {&x});
  require_sequences("first_position", x);
  const Shape& shape = x.shape();
  return gather_rows(pass, x, {.period = shape[0], .step = shape[1]}, {shape[0], shape[2]}, {});
}

}  // namespace lockstep
