#include "engine/named_state.h"

#include <algorithm>
#include <set>

#include "formats/weights/adapter.h"
#include "formats/weights/safetensors.h"
#include "runtime/core/fail.h"
#include "runtime/core/float_types.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep::detail {
namespace {

/// `match_weights` for the trained parameters alone. The frozen ones get undefined tensors.
std::vector<Tensor> match_trained(const Layout& layout, const Tensors& tensors, const std::string& origin,
                                  const std::string& prefix = {}) {
  Layout trained = layout;
  std::erase_if(trained, [](const ParameterInfo& parameter) { return parameter.is_frozen(); });
  for (ParameterInfo& parameter : trained) parameter.name.insert(0, prefix);
  std::vector<Tensor> matched = match_weights(trained, tensors, origin), all;
  auto next = matched.begin();
  for (const ParameterInfo& parameter : layout) all.push_back(parameter.is_frozen() ? Tensor() : *next++);
  return all;
}

}  // namespace

Tensors name_weights(const Layout& layout, const std::vector<Tensor>& weights) {
  Tensors named;
  for (std::size_t i = 0; i < layout.size(); ++i) named[layout[i].name] = weights[i];
  return named;
}

Tensors name_adapter(const Layout& layout, const std::vector<Tensor>& weights) {
  Tensors named;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (!layout[i].is_frozen()) named[kAdapterPrefix + layout[i].name] = weights[i];
  }
  return named;
}

std::vector<Tensor> match_adapter(const Layout& layout, const Tensors& tensors, const std::string& origin) {
  return match_trained(layout, tensors, origin, kAdapterPrefix);
}

Tensors name_merged_weights(const Layout& layout, const std::vector<Tensor>& weights, const Lora& lora) {
  Tensors named;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].is_in_adapter) continue;
    const auto& adapter = layout[i].adapter;
    named[layout[i].name] = adapter ? with_adapter(weights[i], weights[adapter->down], weights[adapter->up],
                                                   lora.scale(), adapter->inputs_first)
                                    : weights[i];
  }
  return named;
}

std::vector<Tensor> match_weights(const Layout& layout, const Tensors& tensors, const std::string& origin) {
  Tensors left = tensors;
  std::map<std::string, std::string> by_bare_name;
  for (const auto& entry : tensors) by_bare_name.emplace(without_wrappers(entry.first), entry.first);

  std::vector<Tensor> weights;
  std::vector<std::string> missing, misshapen, unexpected, problems;
  for (const ParameterInfo& parameter : layout) {
    auto entry =
        left.extract(tensors.contains(parameter.name) ? parameter.name : by_bare_name[parameter.name]);
    if (entry.empty()) {
      missing.push_back(parameter.name);
    } else if (const Tensor& tensor = entry.mapped(); tensor.shape() != parameter.shape) {
      misshapen.push_back(fmt::format("{} is {}, not {}", parameter.name, to_string(tensor.shape()),
                                      to_string(parameter.shape)));
    } else if (!is_float(tensor.dtype())) {
      misshapen.push_back(
          fmt::format("{} is {}, not floating-point", parameter.name, to_string(tensor.dtype())));
    } else {
      // A copy, so that the caller may change or drop its tensors before the devices take them.
      weights.push_back(is_deferred(tensor) ? tensor : host_copy(tensor.to_host()));
    }
  }
  for (const auto& entry : left) unexpected.push_back(quote(entry.first));
  if (!missing.empty()) problems.push_back("missing: " + join(missing, ", ", 16));
  if (!unexpected.empty()) problems.push_back("unexpected: " + join(unexpected, ", ", 16));
  if (!misshapen.empty()) problems.push_back("different: " + join(misshapen, "; ", 16));
  if (!problems.empty()) {
    reject("{} does not fit the model, so nothing was loaded; use the weights of this architecture\n  {}",
           origin, join(problems, "\n  "));
  }
  return weights;
}

Tensors name_optimizer_state(const Layout& layout, const Optimizer& optimizer, const HostState& state) {
  const std::vector<std::string> moments = moment_names(optimizer);
  Tensors named;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].is_frozen()) continue;
    named[layout[i].name + ".step"] = Tensor({}, std::vector{state.updates[i]});
    for (std::size_t m = 0; m < moments.size(); ++m)
      named[layout[i].name + "." + moments[m]] = state.moments[m][i];
  }
  return named;
}

void match_optimizer_state(const Layout& layout, const Optimizer& optimizer, const Tensors& tensors,
                           const std::string& origin, HostState& state) {
  const auto find = [&](const std::string& name, DType dtype, const Shape& shape) {
    const auto found = tensors.find(name);
    if (found == tensors.end() || found->second.dtype() != dtype || found->second.shape() != shape) {
      reject("{}: the optimizer's state lacks '{}' as {} {}", origin, name, to_string(dtype),
             to_string(shape));
    }
    return found->second;
  };
  const std::vector<std::string> moments = moment_names(optimizer);
  state.moments.resize(moments.size());
  for (const ParameterInfo& parameter : layout) {
    const bool is_kept = !parameter.is_frozen();
    state.updates.push_back(
        is_kept ? *data<std::int64_t>(find(parameter.name + ".step", DType::i64, {}).to_host()) : 0);
    for (std::size_t m = 0; m < moments.size(); ++m)
      state.moments[m].push_back(
          is_kept ? find(parameter.name + "." + moments[m], DType::f32, parameter.shape) : Tensor());
  }
}

HostState adopt_optimizer_state(const Layout& layout, const Optimizer& optimizer, const OptimizerState& given,
                                const std::string& origin) {
  const std::vector<std::string> moments = moment_names(optimizer);
  std::vector<std::string> kinds = moments;
  if (std::holds_alternative<AdamW>(optimizer)) kinds.emplace_back("step");
  OptimizerState bare;
  std::set<std::string> with_state;
  for (const auto& [kind, tensors] : given) {
    if (!tensors.empty() && std::find(kinds.begin(), kinds.end(), kind) == kinds.end())
      reject("{} has {}, which this optimizer does not keep; use the optimizer that it is from", origin,
             quote(kind));
    for (const auto& [name, tensor] : tensors)
      bare[kind][*with_state.insert(without_wrappers(name)).first] = tensor;
  }
  for (const std::string& kind : kinds) {
    for (const std::string& name : with_state) {
      if (!bare[kind].contains(name))
        reject("{} lacks the {} of {}; save it again", origin, kind, quote(name));
    }
  }

  HostState state;
  for (const std::string& moment : moments) {
    for (const ParameterInfo& parameter : layout) {
      const std::string name = without_wrappers(parameter.name);
      if (parameter.is_frozen()) {
        bare[moment].erase(name);
      } else if (!with_state.contains(name)) {
        bare[moment][parameter.name] = Tensor::zeros(DType::f32, parameter.shape);
      }
    }
    state.moments.push_back(match_trained(layout, bare[moment], fmt::format("the {} in {}", moment, origin)));
  }
  const Tensors& steps = bare["step"];
  for (const ParameterInfo& parameter : layout) {
    const auto found = steps.find(without_wrappers(parameter.name));
    const Tensor step = found == steps.end() ? Tensor::zeros(DType::i64, {}) : found->second.to_host();
    if (step.dtype() != DType::i64 || step.numel() != 1 || *data<std::int64_t>(step) < 0)
      reject("{}: the step of {} must be one int64 that is not negative", origin, parameter.name);
    state.updates.push_back(*data<std::int64_t>(step));
  }
  return state;
}

}  // namespace lockstep::detail
