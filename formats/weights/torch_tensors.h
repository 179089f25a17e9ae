#pragma once

#include <set>
#include <tuple>

#include "formats/weights/torch_file.h"

namespace lockstep::detail::torch {

inline constexpr std::size_t kMaxTensors = 65'536;

/// Where a tensor's elements lie. Tied tensors have equal views.
struct View {
  std::string_view storage;
  Element element;
  std::uint64_t begin;  ///< In bytes.
  Shape shape, strides;

  bool operator<(const View& other) const {
    return std::tie(storage, element, begin, shape, strides) <
           std::tie(other.storage, other.element, other.begin, other.shape, other.strides);
  }
};

bool is_tensor(const pickle::Value& value);

Tensor read_view(Container& file, const View& view);

/// Makes dense host tensors of a file's views, and no more of them than the file's size accounts for.
class TensorReader {
 public:
  explicit TensorReader(Container& file) : file_(file) {}

  /// Checks a tensor against its storage and counts it against the limits, without touching its elements.
  View describe(const pickle::Value& value, std::string_view name);
  /// Equal views give one tensor.
  Tensor read(const View& view);

  /// The value of a Python number, a NumPy scalar or a tensor of one element.
  std::optional<double> number(const pickle::Value& value, std::string_view name);

 private:
  void count(const View& view, std::uint64_t storage_elements, std::string_view name);

  Container& file_;
  std::map<View, Tensor> tensors_;  // undefined until read
  std::set<std::string_view> storages_;
  std::uint64_t spent_ = 0;
};

}  // namespace lockstep::detail::torch
