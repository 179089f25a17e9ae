#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "lockstep/tensor.h"

namespace lockstep::detail {

class Device;

/// The memory behind a tensor. A parameter's is empty until the engine has laid out the flat buffer.
struct Storage {
  std::byte* data = nullptr;
  Device* device = nullptr;           ///< Null on the host.
  const std::byte* mirror = nullptr;  ///< A host copy, which a batch's inputs have.
  std::shared_ptr<void> owner{};      ///< Gives the memory back. Null for a view.
  std::weak_ptr<Storage> rounded{};   ///< A copy in 16 bits, for as long as some op keeps it.
  /// Set for a parameter, whose elements change only between steps.
  const std::string* parameter_name = nullptr;
  /// Set for weights that may still be on their way from other devices. It has the compute queue wait for
  /// them.
  std::function<void()> await{};
  std::function<Tensor()> read{};  ///< Set in place of `data` for a deferred tensor.
};

/// The library's way into a tensor.
struct TensorAccess {
  static Tensor make(Storage storage, DType dtype, Shape shape);
  static Tensor share(std::shared_ptr<Storage> storage, DType dtype, Shape shape);
  static Storage& storage(const Tensor& tensor) { return *tensor.storage_; }
  static const std::shared_ptr<Storage>& shared_storage(const Tensor& tensor) { return tensor.storage_; }
  static const std::shared_ptr<Variable>& variable(const Tensor& tensor) { return tensor.variable_; }
  static void set_variable(Tensor& tensor, std::shared_ptr<Variable> variable) {
    tensor.variable_ = std::move(variable);
  }
  /// The same storage under a shape with as many elements, outside the gradient's graph.
  static Tensor view(const Tensor& tensor, Shape shape);
};

/// The address of the first element, on the host or on a device. Null for an undefined tensor.
template <class T = float>
T* data(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const Storage& storage = TensorAccess::storage(tensor);
  if (storage.await) storage.await();
  return reinterpret_cast<T*>(storage.data);
}

std::size_t size_of(DType dtype);

/// The address of element `index`.
inline void* element(const Tensor& tensor, std::int64_t index) {
  return tensor.defined() ? data<std::byte>(tensor) + index * size_of(tensor.dtype()) : nullptr;
}

/// Throws for a negative size, or for more than 2^48 elements.
std::int64_t count_elements(const Shape& shape);

inline std::size_t byte_size(const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype()); }

/// Gives a device's tensor a host tensor of the same values, and keeps that alive.
inline void set_mirror(const Tensor& tensor, Tensor mirror) {
  Storage& storage = TensorAccess::storage(tensor);
  storage.mirror = data<std::byte>(mirror);
  storage.owner =
      std::make_shared<std::pair<std::shared_ptr<void>, Tensor>>(std::move(storage.owner), std::move(mirror));
}

/// Aligned host memory that is not cleared.
std::shared_ptr<std::byte> allocate_host(std::size_t bytes);

/// A host tensor that the caller is about to fill.
Tensor uninitialized_host_tensor(DType dtype, Shape shape);

/// A tensor that holds no memory. Each `to_host()` calls `read`, for a host tensor of this type and shape.
inline Tensor deferred(DType dtype, Shape shape, std::function<Tensor()> read) {
  return TensorAccess::make({.read = std::move(read)}, dtype, std::move(shape));
}
inline bool is_deferred(const Tensor& tensor) {
  return tensor.defined() && TensorAccess::storage(tensor).read;
}

/// Of a host tensor, in memory of its own.
Tensor host_copy(const Tensor& tensor);

/// Any tensor as an fp32 one on the host.
Tensor host_floats(const Tensor& any);
/// The same for a matrix, with its rows as columns.
Tensor host_transposed(const Tensor& matrix);

}  // namespace lockstep::detail
