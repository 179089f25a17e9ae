#pragma once

#include <cstdint>

#include "lockstep/tensor.h"

// Ops on each element. Under bf16 precision a result is bf16 if all its input tensors are, unless it says
// otherwise, and likewise under fp16.
namespace lockstep {

/// Shapes broadcast as in NumPy.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);

Tensor operator+(const Tensor& x, float number);
Tensor operator-(const Tensor& x, float number);
Tensor operator*(const Tensor& x, float number);
Tensor operator/(const Tensor& x, float number);
Tensor operator+(float number, const Tensor& x);
Tensor operator-(float number, const Tensor& x);
Tensor operator*(float number, const Tensor& x);
Tensor operator/(float number, const Tensor& x);
Tensor operator-(const Tensor& x);

Tensor relu(const Tensor& x);
Tensor leaky_relu(const Tensor& x, float negative_slope = 0.01F);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
/// `silu(gate) * up` in one pass, for inputs of one shape.
Tensor swiglu(const Tensor& gate, const Tensor& up);

/// BERT uses the exact function, and GPT-2 the approximation.
enum class Gelu : std::uint8_t { exact, tanh };
Tensor gelu(const Tensor& x, Gelu form = Gelu::exact);

Tensor abs(const Tensor& x);
Tensor sqrt(const Tensor& x);
/// A bound may be infinite.
Tensor clamp(const Tensor& x, float low, float high);

/// These four give fp32, as under PyTorch's autocast.
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor pow(const Tensor& x, float exponent);
Tensor softplus(const Tensor& x);

/// Converts any dtype to fp32, or fp32 to bf16 or fp16 (to nearest, ties to even).
Tensor cast(const Tensor& x, DType dtype);

/// The same elements, without a copy. No gradient flows back through them.
Tensor detach(const Tensor& x);

/// An fp32 constant on this pass's device.
Tensor full(Shape shape, float value);

}  // namespace lockstep
