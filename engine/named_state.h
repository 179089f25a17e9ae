#pragma once

#include "engine/model_state.h"
#include "lockstep/weights.h"

// Between the engine's state, by parameter index, and files' tensors, by name.
namespace lockstep::detail {

Tensors name_weights(const Layout& layout, const std::vector<Tensor>& weights);

/// LoRA's trained tensors, under PEFT's names.
Tensors name_adapter(const Layout& layout, const std::vector<Tensor>& weights);
/// Its inverse, with undefined tensors for the frozen parameters.
std::vector<Tensor> match_adapter(const Layout& layout, const Tensors& tensors, const std::string& origin);
/// The model's own tensors, with any adapters added to them.
Tensors name_merged_weights(const Layout& layout, const std::vector<Tensor>& weights, const Lora& lora);

/// The tensor for each parameter: a copy, unless it is deferred. Throws a list of whatever is missing,
/// unexpected or of another shape.
std::vector<Tensor> match_weights(const Layout& layout, const Tensors& tensors, const std::string& origin);

/// "<parameter>.<moment>" and "<parameter>.step", as PyTorch calls them.
Tensors name_optimizer_state(const Layout& layout, const Optimizer& optimizer, const HostState& state);
void match_optimizer_state(const Layout& layout, const Optimizer& optimizer, const Tensors& tensors,
                           const std::string& origin, HostState& state);

/// The moments and counts of updates from another program's state, with zeros for a parameter that it lacks.
HostState adopt_optimizer_state(const Layout& layout, const Optimizer& optimizer, const OptimizerState& given,
                                const std::string& origin);

}  // namespace lockstep::detail
