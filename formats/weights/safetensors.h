#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "lockstep/weights.h"

namespace lockstep::detail {

/// By a file's first bytes. The header's length comes first, and its low bytes may spell anything.
inline bool is_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5);
}

/// As deferred tensors.
Tensors open_safetensors(const std::string& path);

/// On the host. Tensors that are one and the same are read once.
Tensors read_all(Tensors tensors);

/// Hands the file's bytes to `write`, part by part.
void serialize_safetensors(const Tensors& tensors,
                           const std::function<void(const void*, std::size_t)>& write);

/// A tensor's name without the prefixes that PyTorch's DataParallel, DDP and torch.compile put before it.
std::string without_wrappers(std::string_view name);

}  // namespace lockstep::detail
