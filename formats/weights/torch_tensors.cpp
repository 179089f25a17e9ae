#include "formats/weights/torch_tensors.h"

#include <algorithm>
#include <cstring>

#include "runtime/core/fail.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep::detail::torch {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr std::size_t kMaxTensorDimensions = 16;
// Views may repeat their storage's elements, by a stride of 0 or by overlapping, and so may be of any size.
constexpr std::uint64_t kFreeElements = std::uint64_t{1} << 22, kElementsPerByte = 4;
/// A tied tensor takes no memory, but is still hashed and compared.
constexpr std::uint64_t kTiedDiscount = 16;

/// The arguments of the call that makes a tensor, beneath any Parameter around it. Null if it is no tensor.
const Value* tensor_arguments(const Value& value) {
  constexpr int kMostWrappers = 4;
  const Value* inner = &value;
  for (int depth = 0; depth < kMostWrappers && inner->kind == Kind::call; ++depth) {
    const bool has_attributes = inner->text == kTensorWithAttributes;
    const Value& function = has_attributes ? inner->argument(0) : *inner;
    const Value& arguments = has_attributes ? inner->argument(2) : *inner->items[0];
    if (rebuilds_tensor(function.text)) return &arguments;
    if (!wraps_tensor(function.text)) break;
    inner = &arguments.at(0);
  }
  return nullptr;
}

bool is_size(const Value* value) { return value->kind == Kind::integer && value->integer >= 0; }

/// A tuple, or a torch.Size, of numbers that are not negative.
std::optional<Shape> sizes_in(const Value& value) {
  const Value& list = value.calls("torch.Size") ? value.argument(0) : value;
  if (list.kind != Kind::list || list.items.size() > kMaxTensorDimensions ||
      !std::all_of(list.items.begin(), list.items.end(), is_size))
    return std::nullopt;
  Shape sizes;
  for (const Value* item : list.items) sizes.push_back(item->integer);
  return sizes;
}

/// With empty dimensions as 1, so that no part of the shape can overflow later. It saturates.
std::uint64_t bounded_elements(const Shape& shape) {
  std::uint64_t count = 1;
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count)) return UINT64_MAX;
  }
  return count;
}

bool is_empty(const Shape& shape) { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

bool lies_within(std::uint64_t elements, std::uint64_t offset, const Shape& shape, const Shape& strides) {
  std::uint64_t last = offset;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::uint64_t reach = 0;
    if (__builtin_mul_overflow(shape[d] - 1, strides[d], &reach) ||
        __builtin_add_overflow(last, reach, &last))
      return false;
  }
  return last < elements;
}

/// Copies a view that is not empty into row-major order, in the longest runs that are contiguous.
void gather(const View& view, const std::byte* from, std::byte* into) {
  const std::size_t size = size_of(view.element);
  std::size_t outer = view.shape.size();
  std::int64_t run = 1;
  for (; outer > 0 && (view.shape[outer - 1] == 1 || view.strides[outer - 1] == run); --outer)
    run *= view.shape[outer - 1];
  Shape index(outer, 0);
  std::int64_t at = 0;
  for (std::int64_t left = count_elements(view.shape) / run; left > 0; --left, into += run * size) {
    std::memcpy(into, from + at * size, run * size);
    for (std::size_t d = outer; d-- > 0;) {
      if (++index[d] < view.shape[d]) {
        at += view.strides[d];
        break;
      }
      at -= (view.shape[d] - 1) * view.strides[d];
      index[d] = 0;
    }
  }
}

/// numpy's `scalar(dtype(code), bytes)`, from a little-endian machine.
std::optional<double> numpy_number(const Value& scalar) {
  const std::string_view code = scalar.argument(0).argument(0).text;
  const Value& given = scalar.argument(1);
  // Protocol 2 has no bytes, and spells each as the UTF-8 of a Latin-1 character.
  const bool is_spelled = given.calls("_codecs.encode");
  const std::string_view text = (is_spelled ? given.argument(0) : given).text.substr(0, 32);
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_pair = is_spelled && (text[i] & 0x80) != 0 && i + 1 < text.size();
    bytes += is_pair ? static_cast<char>((text[i] & 3) << 6 | (text[i + 1] & 0x3F)) : text[i];
    i += is_pair ? 1 : 0;
  }
  const auto as = [&](auto number) -> std::optional<double> {
    if (bytes.size() != sizeof number) return std::nullopt;
    std::memcpy(&number, bytes.data(), sizeof number);
    return static_cast<double>(number);
  };
  if (code == "f8") return as(double{});
  if (code == "f4") return as(float{});
  if (code == "i8") return as(std::int64_t{});
  return code == "i4" ? as(std::int32_t{}) : std::nullopt;
}

}  // namespace

bool is_tensor(const Value& value) { return tensor_arguments(value) != nullptr; }

// The arguments are (storage, offset, shape, strides, requires_grad, hooks, [dtype], [flags]).
View TensorReader::describe(const Value& value, std::string_view name) {
  const Value* const arguments = tensor_arguments(value);
  if (arguments == nullptr) file_.damaged(quote(name) + " is not a tensor");
  const Container::Extent extent = file_.locate(arguments->at(0));
  const Value& offset = arguments->at(1);
  const std::optional<Shape> shape = sizes_in(arguments->at(2)), strides = sizes_in(arguments->at(3));
  if (!is_size(&offset) || !shape || !strides || shape->size() != strides->size()) {
    file_.damaged(fmt::format("{} lacks a proper offset, or a shape and strides of at most {} dimensions",
                              quote(name), kMaxTensorDimensions));
  }
  const bool has_dtype = arguments->at(6).kind == Kind::name;
  const NumberType* const type = has_dtype ? number_type(arguments->at(6).text) : extent.type;
  if (type == nullptr || !type->element) {
    reject("{}: the tensor {} has the unsupported dtype {}; save it as float32", file_.path(), quote(name),
           type == nullptr ? arguments->at(6).text : type->dtype);
  }
  if (arguments->at(has_dtype ? 7 : 6).entries() > 0) {
    reject("{}: the tensor {} is a negated or conjugated view; save its clone()", file_.path(), quote(name));
  }
  const std::uint64_t elements = (extent.end - extent.begin) / type->bytes;
  if (!is_empty(*shape) && !lies_within(elements, offset.integer, *shape, *strides))
    file_.damaged(quote(name) + " reaches beyond its storage");
  View view{extent.key, *type->element, is_empty(*shape) ? 0 : extent.begin + offset.integer * type->bytes,
            *shape, *strides};
  count(view, elements, name);
  return view;
}

void TensorReader::count(const View& view, std::uint64_t storage_elements, std::string_view name) {
  const std::uint64_t limit = kFreeElements + kElementsPerByte * file_.size();
  const bool is_new = tensors_.emplace(view, Tensor()).second;
  // A storage counts too, since a deflated one is unpacked whole.
  for (const std::uint64_t cost : {bounded_elements(view.shape) / (is_new ? 1 : kTiedDiscount),
                                   storages_.insert(view.storage).second ? storage_elements : 0}) {
    if (cost > limit - spent_) {
      reject(
          "{}: with {} of shape {}, its tensors are over the limit of {} elements for a file of its size; "
          "save "
          "expanded views as contiguous() tensors, and do not compress the file",
          file_.path(), quote(name), to_string(view.shape), limit);
    }
    spent_ += cost;
  }
}

Tensor read_view(Container& file, const View& view) {
  return read_elements(view.element, file.byte_order(), view.shape, [&](std::byte* into, std::size_t bytes) {
    if (bytes == 0) return;
    const ByteRange storage = file.storage(view.storage, bytes);
    gather(view, storage.data() + view.begin, into);
  });
}

Tensor TensorReader::read(const View& view) {
  Tensor& tensor = tensors_.at(view);
  if (!tensor.defined()) tensor = read_view(file_, view);
  return tensor;
}

std::optional<double> TensorReader::number(const Value& value, std::string_view name) {
  if (value.kind == Kind::integer) return static_cast<double>(value.integer);
  if (value.kind == Kind::real) return value.real;
  if (value.kind == Kind::call && is_numpy_scalar(value.text)) return numpy_number(value);
  if (!is_tensor(value)) return std::nullopt;
  const View view = describe(value, name);
  if (count_elements(view.shape) != 1) return std::nullopt;
  const Tensor tensor = read(view);
  return tensor.dtype() == DType::i64 ? static_cast<double>(*data<std::int64_t>(tensor))
                                      : *data(host_floats(tensor));
}

}  // namespace lockstep::detail::torch
