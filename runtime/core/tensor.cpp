#include "lockstep/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "lockstep/facts.h"
#include "runtime/core/fail.h"
#include "runtime/core/float_types.h"
#include "runtime/core/numbers.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep {

using detail::reject;

std::string to_string(DType dtype) {
  constexpr const char* kNames[] = {"fp32", "bf16", "uint8", "int32", "int64", "fp16"};
  return kNames[static_cast<int>(dtype)];
}

std::string to_string(const Shape& shape) { return "[" + detail::join(shape) + "]"; }

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor tensor = detail::uninitialized_host_tensor(dtype, std::move(shape));
  std::memset(tensor.storage_->data, 0, detail::byte_size(tensor));
  return tensor;
}

Tensor::Tensor(DType dtype, Shape shape, const void* values, std::size_t count)
    : Tensor(detail::uninitialized_host_tensor(dtype, std::move(shape))) {
  if (static_cast<std::int64_t>(count) != numel()) {
    reject("Tensor: shape {} holds {} elements, but {} were given", to_string(shape_), numel(), count);
  }
  if (count > 0) std::memcpy(storage_->data, values, detail::byte_size(*this));
}

std::int64_t Tensor::numel() const { return defined() ? detail::count_elements(shape_) : 0; }

void* Tensor::host_data(DType expected) const {
  if (!defined()) reject("values: the tensor is undefined");
  if (storage_->device != nullptr || storage_->data == nullptr) {
    reject("values: this {} tensor is not on the host; call to_host() first", to_string(shape_));
  }
  if (expected != dtype_)
    reject("values: asked for {}, but the tensor is {}", to_string(expected), to_string(dtype_));
  return storage_->data;
}

namespace detail {

Tensor TensorAccess::share(std::shared_ptr<Storage> storage, DType dtype, Shape shape) {
  Tensor tensor;
  tensor.storage_ = std::move(storage);
  tensor.dtype_ = dtype;
  tensor.shape_ = std::move(shape);
  return tensor;
}

Tensor TensorAccess::make(Storage storage, DType dtype, Shape shape) {
  return share(std::make_shared<Storage>(std::move(storage)), dtype, std::move(shape));
}

Tensor TensorAccess::view(const Tensor& tensor, Shape shape) {
  return share(tensor.storage_, tensor.dtype_, std::move(shape));
}

std::size_t size_of(DType dtype) {
  constexpr std::size_t kSizes[] = {4, 2, 1, 4, 8, 2};
  return kSizes[static_cast<int>(dtype)];
}

std::int64_t count_elements(const Shape& shape) {
  constexpr std::int64_t kMost = std::int64_t{1} << 48;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) reject("shape {} has a negative size", to_string(shape));
    if (__builtin_mul_overflow(count, size, &count) || count > kMost) {
      reject("shape {} has more than the limit of 2^48 elements", to_string(shape));
    }
  }
  return count;
}

std::shared_ptr<std::byte> allocate_host(std::size_t bytes) {
  // Weights and gradients are streamed through whole, where small pages cost a TLB miss every 4 KiB.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= kHugePage ? kHugePage : kAlignment, std::max<std::size_t>(bytes, 1)) !=
      0) {
    fail("out of host memory: cannot allocate {}", format_bytes(bytes));
  }
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [](std::byte* pointer) { std::free(pointer); }};
}

Tensor uninitialized_host_tensor(DType dtype, Shape shape) {
  const auto memory = allocate_host(count_elements(shape) * size_of(dtype));
  return TensorAccess::make({.data = memory.get(), .owner = memory}, dtype, std::move(shape));
}

Tensor host_copy(const Tensor& tensor) {
  Tensor copy = uninitialized_host_tensor(tensor.dtype(), tensor.shape());
  std::copy_n(data<std::byte>(tensor), byte_size(tensor), data<std::byte>(copy));
  return copy;
}

Tensor host_floats(const Tensor& any) {
  Tensor tensor = any.to_host();
  if (tensor.dtype() == DType::f32) return tensor;
  Tensor result = uninitialized_host_tensor(DType::f32, tensor.shape());
  const auto convert = [&](auto values, auto to_float) {
    std::transform(values.begin(), values.end(), data(result), to_float);
  };
  const auto from_integer = [](auto value) { return static_cast<float>(value); };
  if (tensor.dtype() == DType::u8) convert(tensor.values<std::uint8_t>(), from_integer);
  if (tensor.dtype() == DType::i32) convert(tensor.values<std::int32_t>(), from_integer);
  if (tensor.dtype() == DType::i64) convert(tensor.values<std::int64_t>(), from_integer);
  const auto from_16_bits = [](auto value) { return widened(value); };
  if (tensor.dtype() == DType::bf16) convert(tensor.values<BFloat16>(), from_16_bits);
  if (tensor.dtype() == DType::f16) convert(tensor.values<Float16>(), from_16_bits);
  return result;
}

Tensor host_transposed(const Tensor& matrix) {
  const Tensor from = host_floats(matrix);
  const std::int64_t rows = from.shape()[0], columns = from.shape()[1];
  Tensor to = uninitialized_host_tensor(DType::f32, {columns, rows});
  const float* const in = data(from);
  float* const out = data(to);
  for (std::int64_t i = 0; i < rows * columns; ++i) out[i % columns * rows + i / columns] = in[i];
  return to;
}

}  // namespace detail
}  // namespace lockstep
