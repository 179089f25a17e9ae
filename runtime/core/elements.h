#pragma once

#include <bit>
#include <cstddef>
#include <functional>

#include "lockstep/tensor.h"

namespace lockstep::detail {

/// The number types that files hold.
enum class Element { f16, bf16, f32, f64, boolean, i8, u8, i16, u16, i32, u32, i64, u64 };

std::size_t size_of(Element element);

/// The nearest, and fp32 for f16.
DType dtype_for(Element element);

/// A host tensor of that type. `read` fills a buffer with the file's bytes.
Tensor read_elements(Element element, std::endian order, const Shape& shape,
                     const std::function<void(std::byte*, std::size_t)>& read);

}  // namespace lockstep::detail
