#pragma once

#include <string>
#include <string_view>

#include "lockstep/weights.h"

namespace lockstep::detail {

/// From a file's first 512 bytes.
bool is_torch_file(std::string_view start);

/// The model's state dict in a file of `torch.save`, be it bare or part of a checkpoint, as deferred tensors.
Tensors open_torch_weights(const std::string& path, const std::string& key);

[[noreturn]] void refuse_key(const std::string& path, const std::string& key);

}  // namespace lockstep::detail
