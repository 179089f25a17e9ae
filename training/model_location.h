#pragma once

#include <string>

namespace lockstep::detail {

/// Where the files of a `model` that is no preset are.
struct ModelLocation {
  std::string config, folder;  ///< The folder of the config has the tokenizer too, if there is one.
  std::string weights{};       ///< A path, or a hub name. Empty for a config alone.
  bool is_on_hub = false;
  std::string adapter{};  ///< A folder with a LoRA adapter, to add to those weights.
};

/// From a folder, a config.json, an adapter's folder or a hub name. It downloads no weights.
ModelLocation locate_model(const std::string& model);

/// A mistyped path is not worth a request to the hub.
bool could_be_on_hub(const std::string& name);

}  // namespace lockstep::detail
