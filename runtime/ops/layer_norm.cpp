#include "lockstep/layers.h"
#include "runtime/core/fail.h"
#include "runtime/ops/pass.h"

namespace lockstep {

using namespace detail;

namespace {

/// One norm of the fp32 rows `s`, which its kernel may still have to write.
class Norm {
 public:
  Norm(const LayerNorm& layer, const Tensor& s)
      : pass_(Pass::of_floats("layer_norm", {&s, &layer.weight})),
        s_(s),
        weight_(pass_.for_products(layer.weight)),
        width_(layer.weight.numel()),
        rows_(s.numel() / width_),
        means_(layer.bias.defined() ? pass_.floats({rows_}) : Tensor()),
        inverse_deviations_(pass_.floats({rows_})) {
    if (means_.defined()) Pass::of_floats("layer_norm", {&layer.bias});
    if (s.shape().empty() || s.shape().back() != width_ ||
        (means_.defined() && layer.bias.numel() != width_)) {
      reject("layer_norm: a weight {} and a bias {} do not fit an input {}", to_string(layer.weight.shape()),
             to_string(layer.bias.shape()), to_string(s.shape()));
    }
  }

  /// `kernel` says what its rows are made of; the rest is filled in here. If they are a sum, its terms are
  /// given.
  Tensor run(const LayerNorm& layer, Normalize kernel, const Tensor& stream = {}, const Tensor& branch = {}) {
    dropout_ = kernel.dropout;
    rows_per_sample_ = kernel.rows_per_sample;
    const Tensor bias = pass_.for_products(layer.bias);
    kernel.out_type = layer.output == LayerNorm::Output::fp32 ? DType::f32 : pass_.type;
    Tensor y = make_tensor(pass_.device, kernel.out_type, s_.shape());
    kernel.out = data(y);
    kernel.means = data(means_);
    kernel.inverse_deviations = data(inverse_deviations_);
    kernel.weight = data(weight_);
    kernel.bias = data(bias);
    kernel.rows = rows_;
    kernel.width = width_;
    kernel.eps = static_cast<float>(layer.eps);
    kernel.type = pass_.type;
    pass_.device.run(kernel);
    pass_.record(y, {&s_, &layer.weight, &layer.bias, &stream, &branch}, *this);
    return y;
  }

  /// The backward pass.
  void operator()(const Tensor& dy, Gradients& gradients) const {
    const auto floats = [&](std::size_t input, const Tensor& like) {
      return static_cast<float*>(gradients.output_or_scratch(input, DType::f32, like.shape()));
    };
    const Gradients::Total ds =
        gradients.wanted(0) ? gradients.total(0) : Gradients::Total{floats(0, s_), false};
    const bool sums_columns =
        gradients.wanted(1) || gradients.wanted(2) || gradients.wants_column_sums(kBranch);
    NormalizeGradient kernel{static_cast<float*>(ds.data),
                             sums_columns ? floats(1, weight_) : nullptr,
                             sums_columns && means_.defined() ? floats(2, weight_) : nullptr,
                             data(dy),
                             data(s_),
                             data(means_),
                             data(inverse_deviations_),
                             data(weight_),
                             rows_,
                             width_,
                             dy.dtype(),
                             pass_.type,
                             ds.started};
    if (gradients.wanted(kBranch)) {
      // The norm was the sum's first use, so its kernel completes the sum's gradient, and can go on from it.
      const Tensor dsum = gradients.take(0);
      gradients.pass(kStream, dsum);
      if (dropout_.threshold == 0 && gradients.type(kBranch) == DType::f32) {
        gradients.pass(kBranch, dsum);
      } else {
        kernel.dbranch = gradients.output(kBranch, pass_.type);
      }
      kernel.dbranch_sums = gradients.column_sums(kBranch);
      kernel.dropout = dropout_;
      kernel.rows_per_sample = rows_per_sample_;
    }
    pass_.device.run(kernel);
  }

 private:
  static constexpr std::size_t kStream = 3, kBranch = 4;

  Pass& pass_;
  Tensor s_, weight_;
  std::int64_t width_, rows_;
  Tensor means_, inverse_deviations_;
  DropoutMask dropout_;
  std::int64_t rows_per_sample_ = 1;
};

}  // namespace

LayerNorm::LayerNorm(const Scope& scope, std::int64_t width, double epsilon, Output type)
    : weight(scope.parameter("weight", {width}, Init::constant(1))),
      bias(scope.parameter("bias", {width}, {})),
      eps(epsilon),
      output(type) {}

RmsNorm::RmsNorm(const Scope& scope, std::int64_t width, double epsilon, Output type)
    : LayerNorm(scope.parameter("weight", {width}, Init::constant(1)), epsilon, type) {}

Tensor LayerNorm::operator()(const Tensor& x) const {
  Pass::of_floats("layer_norm", {&x});
  const Tensor rows = cast(x, DType::f32);
  Normalize kernel{};
  kernel.x = data(rows);
  return Norm(*this, rows).run(*this, kernel);
}

LayerNorm::Added LayerNorm::add(const Tensor& residual, const Tensor& branch, const Dropout& dropout) const {
  Pass& pass = Pass::of_pair("layer_norm", residual, branch);
  if (weight.numel() % 8 != 0 || branch.dtype() != pass.type || branch.shape().size() < 2) {
    const Tensor sum = dropout.add(residual, branch);
    return {sum, (*this)(sum)};
  }
  const Tensor stream = cast(residual, DType::f32);
  Tensor sum = pass.floats(branch.shape());
  Normalize kernel{};
  kernel.x = data(stream);
  kernel.branch = data(branch);
  kernel.sum = data(sum);
  kernel.dropout = pass.next_mask(&dropout, branch.shape());
  if (kernel.dropout.threshold != 0)
    kernel.rows_per_sample = sum.numel() / sum.shape().back() / pass.options.samples.size();
  record_residual(pass, sum, stream, branch, kernel.dropout);  // for when only the sum has a gradient
  return {sum, Norm(*this, sum).run(*this, kernel, stream, branch)};
}

}  // namespace lockstep
