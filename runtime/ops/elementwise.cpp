#include "lockstep/elementwise.h"

#include <algorithm>

#include "runtime/core/fail.h"
#include "runtime/core/float_types.h"
#include "runtime/ops/strided.h"

namespace lockstep {

using namespace detail;

namespace {

enum class Keeps { input, output };

Tensor activation(const char* name, const Tensor& x, Map::Op forward, Map::Op backward, Keeps keeps) {
  Pass& pass = Pass::of_floats(name, {&x});
  Tensor y = make_tensor(pass.device, x.dtype(), x.shape());
  pass.device.run(Map{forward, data(y), data(x), nullptr, x.numel(), 1, x.dtype()});
  pass.record(
      y, {&x},
      [&pass, backward, kept = keeps == Keeps::input ? x : y](const Tensor& dy, Gradients& gradients) {
        const Map map{backward,  gradients.output(0, dy.dtype()), data(dy), data(kept), dy.numel(), 1,
                      dy.dtype()};
        float* const sums = gradients.column_sums(0);
        pass.device.run(sums != nullptr ? Kernel(MapAndSum{map, sums, dy.shape().back()}) : Kernel(map));
      });
  return y;
}

using Op = BroadcastMap::Op;

/// `forward.a` is the input, and the result is of `type`.
Tensor unary(const char* name, const Formula& forward, Op backward, DType type, Keeps keeps = Keeps::input) {
  const Tensor& x = forward.a;
  Pass& pass = Pass::of_floats(name, {&x});
  Tensor y = forward.compute(pass, x.shape(), type);
  pass.record(y, {&x},
              [&pass, backward, kept = keeps == Keeps::input ? x : y, p = forward.p, q = forward.q](
                  const Tensor& dy, Gradients& gradients) {
                Formula{backward, dy, kept, p, q}.write(pass, gradients.output(0, gradients.type(0)),
                                                        gradients.type(0), dy.shape());
              });
  return y;
}

}  // namespace

Tensor relu(const Tensor& x) {
  return activation("relu", x, Map::Op::relu, Map::Op::relu_gradient, Keeps::output);
}

Tensor tanh(const Tensor& x) {
  return activation("tanh", x, Map::Op::tanh, Map::Op::tanh_gradient, Keeps::output);
}

Tensor gelu(const Tensor& x, Gelu form) {
  if (form == Gelu::exact) return activation("gelu", x, Map::Op::gelu, Map::Op::gelu_gradient, Keeps::input);
  return activation("gelu", x, Map::Op::gelu_tanh, Map::Op::gelu_tanh_gradient, Keeps::input);
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  Pass& pass = Pass::of_pair("swiglu", gate, up);
  if (gate.dtype() != up.dtype()) {
    const Tensor wide = cast(gate, DType::f32);
    return swiglu(wide, cast(up, DType::f32));
  }
  Tensor y = make_tensor(pass.device, gate.dtype(), gate.shape());
  pass.device.run(SwiGlu{data(y), data(gate), data(up), y.numel(), y.dtype()});
  pass.record(y, {&gate, &up}, [&pass, gate, up](const Tensor& dy, Gradients& gradients) {
    pass.device.run(SwiGluGradient{gradients.output_or_scratch(0, dy.dtype(), dy.shape()),
                                   gradients.output_or_scratch(1, dy.dtype(), dy.shape()), data(dy),
                                   data(gate), data(up), dy.numel(), dy.dtype()});
  });
  return y;
}

Tensor leaky_relu(const Tensor& x, float negative_slope) {
  return unary("leaky_relu", {Op::leaky, x, x, negative_slope}, Op::leaky, x.dtype());
}

Tensor sigmoid(const Tensor& x) {
  return unary("sigmoid", {Op::sigmoid, x}, Op::sigmoid_gradient, x.dtype());
}
Tensor silu(const Tensor& x) { return unary("silu", {Op::silu, x}, Op::silu_gradient, x.dtype()); }
Tensor abs(const Tensor& x) { return unary("abs", {Op::abs, x}, Op::abs_gradient, x.dtype()); }
Tensor sqrt(const Tensor& x) { return unary("sqrt", {Op::sqrt, x}, Op::sqrt_gradient, x.dtype()); }

Tensor clamp(const Tensor& x, float low, float high) {
  if (!(low <= high))
    reject("clamp: the bounds {} and {} for {} are not in order", low, high, to_string(x.shape()));
  return unary("clamp", {Op::clamp, x, {}, low, high}, Op::clamp_gradient, x.dtype());
}

Tensor exp(const Tensor& x) { return unary("exp", {Op::exp, x}, Op::multiply, DType::f32, Keeps::output); }
Tensor log(const Tensor& x) { return unary("log", {Op::log, x}, Op::divide, DType::f32); }

Tensor pow(const Tensor& x, float exponent) {
  return unary("pow", {Op::power, x, {}, exponent}, Op::power_gradient, DType::f32);
}

Tensor softplus(const Tensor& x) {
  return unary("softplus", {Op::softplus, x}, Op::softplus_gradient, DType::f32);
}

Tensor cast(const Tensor& x, DType dtype) {
  Pass& pass = Pass::of("cast", {&x});
  if (x.dtype() == dtype) return x;
  if (dtype != DType::f32 && (!is_16_bit(dtype) || x.dtype() != DType::f32)) {
    reject("cast: cannot convert {} to {}; anything converts to fp32, and fp32 to bf16 or fp16",
           to_string(x.dtype()), to_string(dtype));
  }
  Tensor y = converted(pass.device, x, dtype);
  pass.record(y, {&x}, [](const Tensor& dy, Gradients& gradients) { gradients.pass(0, dy); });
  return y;
}

Tensor detach(const Tensor& x) {
  Pass::of("detach", {&x});
  return TensorAccess::view(x, x.shape());
}

Tensor full(Shape shape, float value) {
  const Pass& pass = Pass::of("full", {});
  if (std::any_of(shape.begin(), shape.end(), [](std::int64_t size) { return size < 1; }))
    reject("full: every size of {} must be positive", to_string(shape));
  Tensor y = pass.floats(std::move(shape));
  pass.device.run(Fill{data(y), y.numel(), value});
  return y;
}

}  // namespace lockstep
