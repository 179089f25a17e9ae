#pragma once

#include <string>
#include <vector>

#include "lockstep/recipe.h"
#include "lockstep/tensor.h"

// LoRA adapters as PEFT saves them.
namespace lockstep::detail {

inline constexpr const char* kAdapterName = "adapter_model.safetensors";
inline constexpr const char* kAdapterConfigName = "adapter_config.json";
/// Before the name that a tensor has in the model.
inline constexpr const char* kAdapterPrefix = "base_model.model.";

struct AdapterConfig {
  Lora lora;
  bool inputs_first = false;  ///< The layers' weights are [in, out].
  std::string base{};         ///< A path or a hub name, or empty.
  std::string task{};         ///< PEFT's `task_type`, or empty.
};

std::string format_adapter_config(const AdapterConfig& config);

/// Of a folder. It gives what merging needs, and refuses any variant of LoRA that would merge otherwise.
AdapterConfig read_adapter_config(const std::string& folder);

/// weight + scale * up @ down, as a deferred fp32 tensor whose bits are the same on every machine.
Tensor with_adapter(const Tensor& weight, const Tensor& down, const Tensor& up, double scale,
                    bool inputs_first);

/// Adds a folder's adapter to its base's weights. Layers that it holds in full replace theirs.
void merge_adapter(const std::string& folder, Tensors& weights);

}  // namespace lockstep::detail
