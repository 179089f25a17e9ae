#include "formats/weights/torch_checkpoint.h"

#include <algorithm>

#include "formats/weights/safetensors.h"
#include "formats/weights/torch_optimizer.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/core/host_math.h"
#include "runtime/core/log.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep {

using namespace detail;

namespace {

constexpr const char* kStateDictKeys[] = {"model_state_dict", "state_dict", "model"};
constexpr int kMaxStateDictDepth = 3;
constexpr std::size_t kMaxTensorNameBytes = 1024;

bool has_tensor(const pickle::Value& dict) {
  for (std::size_t i = 0; i < dict.entries(); ++i) {
    if (dict.key(i).kind == pickle::Kind::text && torch::is_tensor(dict.value(i))) return true;
  }
  return false;
}

/// By names such as "fc.weight" among its first entries, which tell it from a dict of metrics.
bool looks_like_state_dict(const pickle::Value& dict) {
  constexpr std::size_t kSampled = 64;
  for (std::size_t i = 0; i < std::min(dict.entries(), kSampled) && torch::is_tensor(dict.value(i)); ++i) {
    const std::string_view name = dict.key(i).text.substr(0, kMaxTensorNameBytes);
    if (name == "weight" || name.find('.') != std::string_view::npos) return true;
  }
  return false;
}

/// Under one of the usual keys; else the only one under any key; else `dict` itself. Null if there is none.
const pickle::Value* find_state_dict(const pickle::Value& dict, int depth, const std::string& path) {
  std::map<const pickle::Value*, std::string_view> found;
  for (const char* key : kStateDictKeys) {
    const pickle::Value* const inner = depth > 0 ? find_state_dict(dict.find(key), depth - 1, path) : nullptr;
    if (inner != nullptr) found.emplace(inner, key);
  }
  const bool has_usual_key = !found.empty();
  for (std::size_t i = 0; !has_usual_key && i < dict.entries(); ++i) {
    if (looks_like_state_dict(dict.value(i))) found.emplace(&dict.value(i), dict.key(i).text);
  }
  if (found.size() > 1) {
    std::set<std::string> keys;
    for (const auto& entry : found) keys.insert(quote(entry.second));
    reject("{} holds several state dicts: {}; choose one with `weights_key`", path, join(keys, ", ", 16));
  }
  return !found.empty() ? found.begin()->first : has_tensor(dict) ? &dict : nullptr;
}

[[noreturn]] void refuse_for_lack_of_weights(const torch::Container& file) {
  std::vector<std::string> keys;
  for (std::size_t i = 0; i < std::min<std::size_t>(file.root().entries(), 16); ++i)
    keys.push_back(quote(file.root().key(i).text));
  reject("{} holds no state dict{}; save the weights with torch.save(model.state_dict(), path)", file.path(),
         keys.empty() ? "" : " under its keys " + join(keys));
}

/// What is not a tensor, such as a module's extra state, is passed over.
torch::StateDict describe_state_dict(const torch::Container& file, torch::TensorReader& reader,
                                     const std::string& key) {
  const pickle::Value& root = file.root();
  const bool has_key = !key.empty() && root.find(key).kind != pickle::Kind::none;
  const pickle::Value* const dict =
      find_state_dict(has_key ? root.find(key) : root, kMaxStateDictDepth, file.path());
  if (dict == nullptr) refuse_for_lack_of_weights(file);
  std::vector<std::string> taken, others;
  for (std::size_t i = 0; dict != &root && i < root.entries(); ++i) {
    if (&root.value(i) == dict || looks_like_state_dict(root.value(i)))
      (&root.value(i) == dict ? taken : others).emplace_back(root.key(i).text);
  }
  if (!others.empty()) {
    log::info("{}: reading {}, and not {}; `weights_key` chooses", file.path(),
              taken.empty() ? "the usual state dict" : quote(taken[0]), quoted_list(others));
  }
  if (dict->entries() > torch::kMaxTensors)
    reject("{} has {} tensors, over the limit of {}", file.path(), dict->entries(), torch::kMaxTensors);
  const std::string prefix = key.empty() || has_key ? "" : key + ".";
  torch::StateDict described;
  std::set<std::string_view> names;
  for (std::size_t i = 0; i < dict->entries(); ++i) {
    if (!torch::is_tensor(dict->value(i))) continue;
    const std::string_view name = dict->key(i).text;
    if (dict->key(i).kind != pickle::Kind::text || name.size() > kMaxTensorNameBytes ||
        !names.insert(name).second)
      file.damaged(fmt::format("a tensor lacks a name of its own, of at most {} bytes", kMaxTensorNameBytes));
    if (prefix.empty() || name.starts_with(prefix))
      described.push_back({std::string(name.substr(prefix.size())), reader.describe(dict->value(i), name)});
  }
  if (described.empty()) refuse_key(file.path(), key);
  return described;
}

}  // namespace

void detail::refuse_key(const std::string& path, const std::string& key) {
  reject("{} has no state dict {}, and no tensor whose name starts so; correct `weights_key`", path,
         quote(key));
}

bool detail::is_torch_file(std::string_view start) {
  return !is_safetensors(start) && torch::is_container(start);
}

Tensors detail::open_torch_weights(const std::string& path, const std::string& key) {
  const auto file = std::make_shared<torch::Container>(path);
  torch::TensorReader reader(*file);
  Tensors tensors;
  std::map<torch::View, Tensor> by_view;
  for (const auto& [name, view] : describe_state_dict(*file, reader, key)) {
    const auto read = [file, view = view] {
      const host_math::DefaultModes modes;
      return torch::read_view(*file, view);
    };
    tensors[name] = by_view.emplace(view, deferred(dtype_for(view.element), view.shape, read)).first->second;
  }
  return tensors;
}

TorchCheckpoint read_torch_checkpoint(const std::string& path, const std::string& key) {
  const host_math::DefaultModes modes;
  const std::string start = is_folder(path) ? "a folder" : first_bytes_of(path, 512);
  if (!is_torch_file(start)) {
    const std::string what = diagnose_foreign_file(start);
    reject("{} is not a PyTorch checkpoint: {}", path,
           what.empty() ? "only one file of torch.save can hold both a model and the optimizer to take over"
                        : what);
  }
  torch::Container file(path);
  torch::TensorReader reader(file);
  const torch::StateDict described = describe_state_dict(file, reader, key);
  TorchCheckpoint checkpoint = torch::read_optimizer(file, reader, described);
  for (const auto& [name, view] : described) checkpoint.weights[name] = reader.read(view);
  return checkpoint;
}

}  // namespace lockstep
