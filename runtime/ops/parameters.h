#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/model.h"
#include "lockstep/recipe.h"
#include "runtime/core/numbers.h"

namespace lockstep::detail {

class Device;

/// A parameter's place in the flat buffers of weights and gradients. No placement changes it.
struct ParameterInfo {
  std::string name;
  Shape shape;
  Init init;
  /// Among the trained tensors. It starts on a block, and the rest of its last block is zero. It is empty for
  /// a frozen tensor, which has no gradient, master copy or optimizer state.
  Range elements;
  Range frozen_elements{};  ///< The same among the frozen tensors, and empty for a trained one.
  /// Set for a running statistic. Its place among the gradients holds its observations, each times its
  /// weight.
  std::optional<double> momentum{};
  ParameterGroup group{};
  bool seen_as_root = false;  ///< The model sees its square root, which fits fp16.

  /// Of a weight that LoRA adds to.
  struct Adapter {
    std::size_t down, up;  ///< The parameters A and B.
    bool inputs_first;
  };
  std::optional<Adapter> adapter{};
  bool is_in_adapter = false;

  bool is_frozen() const { return elements.empty(); }
  Range padded() const { return {elements.begin, round_up(elements.end, kBlock)}; }
  bool operator==(const ParameterInfo& other) const { return name == other.name && shape == other.shape; }
};

using Layout = std::vector<ParameterInfo>;

/// Of the trained tensors.
inline std::int64_t padded_elements(const Layout& layout) {
  return layout.empty() ? 0 : layout.back().padded().end;
}

inline std::int64_t padded_frozen_elements(const Layout& layout) {
  return layout.empty() ? 0 : round_up(layout.back().frozen_elements.end, kBlock);
}

/// The trained parameter at this offset of a flat buffer. The last one, for the padding after it.
const ParameterInfo& parameter_at(const Layout& layout, std::int64_t offset);

/// What one model has declared, in order.
class Parameters {
 public:
  Parameters(DType type, const Recipe& recipe)
      : type_(type), freeze_(recipe.freeze), groups_(recipe.groups), lora_(recipe.lora) {}

  Tensor declare(std::string name, Shape shape, Init init, std::optional<double> momentum = std::nullopt,
                 bool of_squares = false);

  const Lora& lora() const { return lora_; }
  /// A and B for this layer's weight, or undefined tensors if it is no target.
  std::pair<Tensor, Tensor> declare_adapter(const std::string& layer, const Tensor& weight,
                                            bool inputs_first);

  /// Throws if a pattern has matched nothing, or if nothing is left to train.
  void check_patterns() const;

  Tensor declare_constant(const Tensor& values);
  Tensor declare_buffer(Shape shape);

  /// Points every parameter into `weights`, which holds the frozen tensors and then the trained ones. A
  /// kernel's read of a trained one is preceded by `await`, with the end of its elements.
  void bind(Device& device, std::byte* weights, const std::function<void(std::int64_t)>& await);
  /// Queues the constants' upload to `memory` and the clearing of the buffers, and points them there.
  void upload_constants(Device& device, std::byte* memory);
  std::size_t constant_bytes() const;

  const Layout& layout() const { return layout_; }
  /// Changes with their values.
  std::string constants_digest() const;
  const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  bool is_trained_whole(const std::string& name) const;

  DType type_;
  std::vector<std::string> freeze_;
  std::vector<ParameterGroup> groups_;
  Lora lora_;
  std::vector<std::string> adaptable_;  // the layers that could be targets
  bool is_in_adapter_ = false;          // while one is being declared
  Layout layout_;
  std::vector<Tensor> tensors_;
  std::set<std::string> names_;
  std::vector<std::pair<Tensor, Tensor>> constants_;  // on the host, and as the model sees it
  std::vector<Tensor> buffers_;
};

/// Writes the initial values of `part`, counted from the parameter's start and beginning on a block.
void initial_values(const ParameterInfo& parameter, std::uint64_t seed, Range part, float* out);
/// All of them, as a deferred tensor.
Tensor initial_tensor(const ParameterInfo& parameter, std::uint64_t seed);

}  // namespace lockstep::detail
