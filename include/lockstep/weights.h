#pragma once

#include <map>
#include <string>

#include "lockstep/facts.h"
#include "lockstep/tensor.h"

namespace lockstep {

/// Reads a safetensors file into host tensors. F16 and F64 become fp32; integer types that `DType` lacks
/// become int64.
Tensors load_safetensors(const std::string& path);

/// The same for a model's weights: a safetensors file, a state dict or checkpoint from `torch.save`, an index
/// of shards, or a Hugging Face folder. Nothing in a file is executed. Tied tensors share their elements.
/// `key` chooses among the state dicts of a checkpoint, such as "state_dict_ema".
Tensors read_weights(const std::string& path, const std::string& key = {});

/// The same, but each tensor stays in its file until its `to_host()`, which reads it anew. `load_weights`,
/// `save_safetensors` and `fingerprint` take such tensors one at a time. The files stay open meanwhile.
Tensors open_weights(const std::string& path, const std::string& key = {});

/// By PyTorch's name for it ("exp_avg", "exp_avg_sq", "step", "momentum_buffer"), then by parameter. A "step"
/// is an int64 scalar.
using OptimizerState = std::map<std::string, Tensors>;

struct TorchCheckpoint {
  Tensors weights;
  OptimizerState optimizer_state;
  /// "optimizer" ("adamw" or "sgd"), and those of "lr", "peak_lr", "beta1", "beta2", "eps", "momentum" and
  /// "weight_decay" on which the parameter groups agree. "epoch" and "steps" (the updates so far), if it
  /// says. "decay_vectors" if biases and norms decay too.
  Facts settings;
};

/// A checkpoint from `torch.save` that holds a model's state dict and that of its Adam, AdamW or SGD. Throws
/// if it leaves open which parameter a state belongs to.
TorchCheckpoint read_torch_checkpoint(const std::string& path, const std::string& key = {});

/// Writes host tensors atomically. Equal tensors give equal bytes.
void save_safetensors(const std::string& path, const Tensors& tensors);

/// Sixteen hex digits that change with any name, shape or bit of the host tensors.
std::string fingerprint(const Tensors& tensors);

}  // namespace lockstep
