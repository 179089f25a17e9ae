#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "lockstep/ops.h"
#include "lockstep/tensor.h"

namespace lockstep {

namespace detail {
class Parameters;
}

/// How a parameter starts. Random values depend only on the recipe's seed and the parameter's name.
struct Init {
  enum class Kind : std::uint8_t { constant, uniform, normal };
  Kind kind = Kind::constant;
  double scale = 0;

  static Init constant(double value) { return {Kind::constant, value}; }
  static Init uniform(double bound) { return {Kind::uniform, bound}; }
  static Init normal(double deviation) { return {Kind::normal, deviation}; }
};

/// A place in a model's tree of names: `scope / "head"` names its parameters "head.weight" and so on.
/// A scope is used while its model is being constructed, and not kept.
class Scope {
 public:
  explicit Scope(detail::Parameters& parameters) : parameters_(&parameters) {}

  Scope operator/(std::string_view name) const;
  const std::string& path() const { return path_; }

  /// Declares a parameter. To tie weights, use the returned tensor twice. Declare parameters in the
  /// order of their use, so that buckets can leave while backward is still running.
  Tensor parameter(std::string_view name, Shape shape, Init init) const;

  /// A copy of a host tensor of fp32 or int64 on the model's device, such as a mask or a table of positions.
  /// It keeps its type in every precision, is never trained, and is not saved.
  Tensor constant(const Tensor& values) const;

 private:
  friend struct BatchNorm;
  friend struct KeyValueCache;
  friend class LoraAdapter;

  /// Zeros in the products' type, which keep what an op writes to them. They are not saved.
  Tensor buffer(Shape shape) const;

  /// A running mean of what its op observes. It is saved with the weights, and has no gradient. A mean
  /// `of_squares` can outgrow fp16 where its values do not, so under that precision the model sees its square
  /// root.
  Tensor statistic(std::string_view name, Shape shape, double initial, double momentum,
                   bool of_squares) const;

  detail::Parameters* parameters_;
  std::string path_;
};

/// One micro-batch on its device: the data set's fields by name. Valid until the model's pass ends.
class Batch {
 public:
  explicit Batch(Tensors fields) : fields_(std::move(fields)) {}

  const Tensor& operator[](const std::string& name) const;
  bool contains(const std::string& name) const { return fields_.contains(name); }
  /// The field, or an undefined tensor if the data has none.
  Tensor optional(const std::string& name) const { return contains(name) ? fields_.at(name) : Tensor(); }

 private:
  Tensors fields_;
};

/// A model has no state beside its parameters and any `KeyValueCache`. Each device builds its own and calls
/// it from its own thread.
class Model {
 public:
  virtual ~Model() = default;

  /// The outputs that `predict` gathers, with the samples along dim 0.
  virtual Tensor forward(const Batch& batch) const = 0;
  virtual Loss loss(const Batch& batch) const = 0;
};

/// Builds a model. It is called several times, from several threads, and gives the same model each time.
using ModelFactory = std::function<std::unique_ptr<Model>(const Scope&)>;

/// A factory for `M(scope, arguments...)`.
template <class M, class... Arguments>
ModelFactory build(Arguments... arguments) {
  return [=](const Scope& scope) { return std::make_unique<M>(scope, arguments...); };
}

}  // namespace lockstep
