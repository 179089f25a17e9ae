#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "lockstep/error.h"
#include "lockstep/facts.h"
#include "lockstep/tensor.h"

// One checkpoint's folder. docs/checkpoints.md describes the format.
namespace lockstep::detail {

/// The newest, which may name a `base`. A checkpoint without one is still written in the first.
inline constexpr std::int64_t kCheckpointFormat = 2;
inline constexpr const char* kManifestName = "manifest.json";

struct Checkpoint {
  std::string path{};  ///< Where it was read from.
  std::int64_t step = 0;
  Facts recipe{}, data{}, arithmetic_class{};
  Facts algorithms{};  ///< Empty on CPUs.
  Facts loss_scale{};  ///< Empty unless the precision is fp16.
  std::string base{};  ///< Under LoRA, the fingerprint of the frozen tensors. `weights` is then the adapter.
  Tensors weights{}, optimizer{};
  std::map<std::string, std::string> files{};  ///< Written beside the tensors; checked, but not read back.
};

/// An intact checkpoint of a later format. Unlike a damaged one, it must not be passed over.
class NewerFormat : public InputError {
 public:
  using InputError::InputError;
};

/// Writes and syncs the files into an existing, empty folder.
void write_checkpoint(const std::string& folder, const Checkpoint& checkpoint);

/// Checks every file against its checksum, and throws an InputError that names the first bad one.
/// Returns its step.
std::int64_t verify_checkpoint(const std::string& folder);

/// Its tensors are deferred.
Checkpoint read_checkpoint(const std::string& folder);

}  // namespace lockstep::detail
