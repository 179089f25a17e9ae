#include "runtime/core/elements.h"

#include <algorithm>

#include "runtime/core/float_types.h"
#include "runtime/core/storage.h"

namespace lockstep::detail {
namespace {

template <class To, class From>
Tensor convert(
    const std::byte* raw, const Shape& shape, To (*one)(From) = [](From x) { return static_cast<To>(x); }) {
  Tensor result = uninitialized_host_tensor(dtype_of<To>(), shape);
  const auto* const values = reinterpret_cast<const From*>(raw);
  std::transform(values, values + result.numel(), data<To>(result), one);
  return result;
}

}  // namespace

std::size_t size_of(Element element) {
  constexpr std::size_t kSizes[] = {2, 2, 4, 8, 1, 1, 1, 2, 2, 4, 4, 8, 8};
  return kSizes[static_cast<int>(element)];
}

DType dtype_for(Element element) {
  if (element == Element::bf16) return DType::bf16;
  if (element <= Element::f64) return DType::f32;
  return element == Element::u8 ? DType::u8 : element == Element::i32 ? DType::i32 : DType::i64;
}

Tensor read_elements(Element element, std::endian order, const Shape& shape,
                     const std::function<void(std::byte*, std::size_t)>& read) {
  const std::size_t size = size_of(element), bytes = count_elements(shape) * size;
  const std::shared_ptr<std::byte> memory = allocate_host(bytes);
  std::byte* const raw = memory.get();
  read(raw, bytes);
  if (order != std::endian::native && size > 1) {
    for (std::size_t at = 0; at < bytes; at += size) std::reverse(raw + at, raw + at + size);
  }
  const auto as_is = [&](DType dtype) {
    return TensorAccess::make({.data = raw, .owner = memory}, dtype, shape);
  };
  switch (element) {
    case Element::bf16:
      return as_is(DType::bf16);
    case Element::f32:
      return as_is(DType::f32);
    case Element::u8:
      return as_is(DType::u8);
    case Element::i32:
      return as_is(DType::i32);
    case Element::i64:
      return as_is(DType::i64);
    case Element::f16:
      return convert<float, Float16>(raw, shape, widened);
    case Element::f64:
      return convert<float, double>(raw, shape);
    case Element::boolean:
      return convert<std::int64_t, std::uint8_t>(raw, shape);
    case Element::i8:
      return convert<std::int64_t, std::int8_t>(raw, shape);
    case Element::i16:
      return convert<std::int64_t, std::int16_t>(raw, shape);
    case Element::u16:
      return convert<std::int64_t, std::uint16_t>(raw, shape);
    case Element::u32:
      return convert<std::int64_t, std::uint32_t>(raw, shape);
    case Element::u64:
      break;
  }
  // Saturated, so that a huge label is reported as one and does not wrap into range.
  return convert<std::int64_t, std::uint64_t>(raw, shape, [](std::uint64_t x) {
    return static_cast<std::int64_t>(std::min<std::uint64_t>(x, INT64_MAX));
  });
}

}  // namespace lockstep::detail
