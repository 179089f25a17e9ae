#include <cmath>

#include "lockstep/layers.h"
#include "runtime/core/fail.h"
#include "runtime/ops/parameters.h"
#include "runtime/ops/pass.h"

namespace lockstep {

using namespace detail;

std::int64_t detail::check_linear(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                                  bool inputs_first) {
  Pass::of_floats(op, {&x, &weight});
  if (x.shape().empty() || weight.shape().size() != 2 ||
      x.shape().back() != weight.shape()[inputs_first ? 0 : 1]) {
    reject("{}: cannot apply a weight {} to an input {}: the weight is {} and the input [..., in]", op,
           to_string(weight.shape()), to_string(x.shape()), inputs_first ? "[in, out]" : "[out, in]");
  }
  const std::int64_t out = weight.shape()[inputs_first ? 1 : 0];
  if (bias.defined()) {
    Pass::of_floats(op, {&bias});
    if (bias.shape() != Shape{out})
      reject("{}: a bias {} does not fit {} outputs", op, to_string(bias.shape()), out);
  }
  return out;
}

namespace {

/// With `onto`, the result is added to that, in its memory, which nothing else may read.
Tensor product(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias, bool inputs_first,
               const Tensor& onto = {}) {
  const std::int64_t out = check_linear(op, x, weight, bias, inputs_first);
  const std::int64_t in = x.shape().back(), rows = x.numel() / in;
  Pass& pass = Pass::of(op, {});
  const Tensor a = pass.for_products(x), w = pass.for_products(weight), b = pass.for_products(bias);
  Shape shape = x.shape();
  shape.back() = out;
  Tensor y = onto.defined() ? TensorAccess::view(onto, shape) : make_tensor(pass.device, pass.type, shape);
  pass.multiply({data(y), data(a), data(w), data(b), rows, out, in, false, !inputs_first, pass.type,
                 pass.type, false, onto.defined()});

  // A frozen weight needs no gradient, and so no copy of its input.
  const Tensor kept = TensorAccess::variable(weight) ? a : Tensor();
  const auto backward = [=, &pass](const Tensor& dy, Gradients& gradients) {
    const auto add_product = [&](std::size_t input, Matmul kernel) {
      if (!gradients.wanted(input)) return;
      const Gradients::Total total = gradients.total(input);
      kernel.out = total.data;
      kernel.out_type = gradients.type(input);
      kernel.accumulate = total.started;
      const std::optional<Fold> fold = gradients.take_fold(input, total);
      if (fold) kernel.fold = &*fold;
      pass.multiply(kernel);
    };
    add_product(0, {nullptr, data(dy), data(w), nullptr, rows, in, out, false, inputs_first});
    if (gradients.more().defined()) {
      gradients.pass(2, gradients.more());
    } else if (gradients.wanted(2)) {
      pass.device.run(ColumnSums{gradients.output(2), data(dy), rows, out, pass.type});
    }
    add_product(1, inputs_first ? Matmul{nullptr, data(kept), data(dy), nullptr, in, out, rows, true}
                                : Matmul{nullptr, data(dy), data(kept), nullptr, out, in, rows, true});
    gradients.pass(3, dy);
  };
  pass.record(y, {&x, &weight, &bias, &onto}, backward,
              TensorAccess::variable(bias) ? Takes::column_sums : Takes::nothing_more);
  return y;
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return product("linear", x, weight, bias, /*inputs_first=*/false);
}

Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return product("affine", x, weight, bias, /*inputs_first=*/true);
}

LoraAdapter::LoraAdapter(const Scope& layer, const Tensor& weight, bool inputs_first)
    : inputs_first_(inputs_first) {
  Parameters& parameters = *layer.parameters_;
  std::tie(down_, up_) = parameters.declare_adapter(layer.path(), weight, inputs_first);
  if (!down_.defined()) return;
  adapted_ = weight;
  dropout_ = Dropout(layer / "lora_dropout", parameters.lora().dropout);
  scale_ = static_cast<float>(parameters.lora().scale());
}

Tensor LoraAdapter::apply(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
  const char* const op = inputs_first_ ? "affine" : "linear";
  Tensor y = product(op, x, weight, bias, inputs_first_);
  if (!down_.defined()) return y;
  if (&TensorAccess::storage(weight) != &TensorAccess::storage(adapted_))
    reject(
        "{}: the layer's weight was replaced, so its adapter could not be merged; leave it out of LoRA's "
        "targets",
        op);
  return product(op, linear(dropout_(x), down_) * scale_, up_, {}, /*inputs_first=*/false, y);
}

Linear::Linear(const Scope& scope, std::int64_t inputs, std::int64_t outputs, Init init, bool with_bias)
    : weight(scope.parameter("weight", {outputs, inputs}, init)),
      bias(with_bias ? scope.parameter("bias", {outputs}, {}) : Tensor()),
      adapter(scope, weight) {}

Linear::Linear(const Scope& scope, std::int64_t inputs, std::int64_t outputs, bool with_bias) {
  const Init init = Init::uniform(1 / std::sqrt(static_cast<double>(inputs)));
  weight = scope.parameter("weight", {outputs, inputs}, init);
  if (with_bias) bias = scope.parameter("bias", {outputs}, init);
  adapter = LoraAdapter(scope, weight);
}

}  // namespace lockstep
