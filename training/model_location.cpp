#include "training/model_location.h"

#include <filesystem>

#include "engine/checkpoint_folder.h"
#include "formats/weights/adapter.h"
#include "lockstep/hub.h"
#include "models/architecture.h"
#include "runtime/core/fail.h"
#include "runtime/core/text.h"
#include "training/run_folder.h"

namespace lockstep::detail {
namespace {

std::string folder_of_model(const std::string& model) {
  if (path_exists(model + "/" + kConfigName)) return model;
  const std::string neither =
      fmt::format("`model` {} is neither a preset nor a folder with config.json", quote(model));
  if (const std::vector<std::int64_t> steps =
          is_folder(model) ? checkpoint_steps(model) : std::vector<std::int64_t>();
      !steps.empty())
    reject("`model` {} is a run that has not finished; resume it, or name {}", quote(model),
           checkpoint_path(model, steps.front()));
  if (!could_be_on_hub(model)) {
    reject(
        "{}; choose one of {}, a hub name, or the folder of a finished run or of a checkpoint. A file of "
        "weights "
        "goes with `weights`",
        neither, preset_names());
  }
  try {
    return fetch_from_hub(model, HubFiles::config_and_tokenizer);
  } catch (const Error& error) {
    if (model.find('/') != std::string::npos) throw;
    reject("{} (the presets are {}), and as a hub name: {}", neither, preset_names(), error.what());
  }
}

/// Such a folder asks for a model of that size with random weights. One that has lost its weights does not.
bool holds_config_alone(const std::string& folder) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    for (const char* sign :
         {"model", "safetensors", ".bin", ".pt", ".ckpt", ".h5", "checkpoint", "manifest", "recipe"}) {
      if (name.find(sign) != std::string::npos) return false;
    }
  }
  return !error;
}

ModelLocation locate_whole_model(const std::string& model) {
  if (model.ends_with(".json") && path_exists(model) && !is_folder(model))
    return {model, std::filesystem::absolute(model).parent_path()};
  const std::string folder = std::filesystem::absolute(folder_of_model(model));
  const bool is_on_hub = !path_exists(model + "/" + kConfigName);
  return {folder + "/" + kConfigName, folder, is_on_hub || !holds_config_alone(folder) ? model : "",
          is_on_hub};
}

}  // namespace

bool could_be_on_hub(const std::string& name) {
  return is_hub_name(name) && !path_exists(name) && !path_exists(name.substr(0, name.find('/')));
}

ModelLocation locate_model(const std::string& model) {
  if (!path_exists(model + "/" + kAdapterConfigName) || path_exists(model + "/" + kModelName))
    return locate_whole_model(model);
  const std::string base = read_adapter_config(model).base;
  // A checkpoint or a best model has its own config, whose head may differ from the base's.
  ModelLocation location =
      locate_whole_model(path_exists(model + "/" + kConfigName) || base.empty() ? model : base);
  location.weights = base;
  location.is_on_hub = could_be_on_hub(base);
  location.adapter = model;
  return location;
}

}  // namespace lockstep::detail
