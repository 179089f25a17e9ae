#include "formats/weights/shards.h"

#include <filesystem>
#include <set>

#include "formats/weights/safetensors.h"
#include "formats/weights/torch_checkpoint.h"
#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/core/json.h"
#include "runtime/core/text.h"

namespace lockstep {

using namespace detail;

namespace {

constexpr std::uint64_t kMaxIndexBytes = std::uint64_t{16} << 20;

/// By its contents, whatever its name says.
Tensors open_weight_file(const std::string& path) {
  const std::string start = first_bytes_of(path, 512);
  if (is_safetensors(start)) return open_safetensors(path);
  if (is_torch_file(start)) return open_torch_weights(path, "");
  const std::string what =
      start.starts_with("\x1f\x8b") ? "it is gzipped; unpack it first" : diagnose_foreign_file(start);
  reject("{} is neither a safetensors file nor a PyTorch file{}", path,
         what.empty() ? "; save the weights with safetensors or torch.save" : ": " + what);
}

Tensors open_shards(const std::string& index) {
  const Json places = parse_json_object(read_file(index, kMaxIndexBytes), index)["weight_map"];
  if (!places.is_object() || places.empty()) reject("{} has no weight_map; save the model again", index);
  std::set<std::string> shards;
  for (const Json& place : places) {
    const std::string name = place.is_string() ? place.get<std::string>() : dump(place, -1);
    if (!name.ends_with(shard_extension(index)) ||
        name.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
      reject("{} names {}, which is not a {} file beside it; save the model again", index, quote(name),
             shard_extension(index));
    shards.insert(name);
  }
  Tensors tensors;
  for (const std::string& name : shards) {
    const std::string path = std::filesystem::path(index).replace_filename(name);
    if (!path_exists(path)) reject("{} is missing, though {} lists it; copy all the shards", path, index);
    Tensors shard = open_weight_file(path);
    tensors.merge(shard);
    if (!shard.empty())
      reject("{}: another shard has {} too; save the model again", path, quote(shard.begin()->first));
  }
  for (const auto& place : places.items()) {
    if (!tensors.contains(place.key()))
      reject("{} lists {}, which no shard has; save the model again", index, quote(place.key()));
  }
  return tensors;
}

}  // namespace

Tensors open_weights(const std::string& path, const std::string& key) {
  if (!is_folder(path) && is_torch_file(first_bytes_of(path, 512))) return open_torch_weights(path, key);
  if (!is_folder(path)) {
    Tensors all = is_shard_index(path) ? open_shards(path) : open_weight_file(path), chosen;
    if (key.empty()) return all;
    for (const auto& [name, tensor] : all) {
      if (name.starts_with(key + ".")) chosen[name.substr(key.size() + 1)] = tensor;
    }
    if (chosen.empty()) refuse_key(path, key);
    return chosen;
  }
  for (const char* name : kWeightFiles) {
    if (const std::string file = path + "/" + name; path_exists(file) && !is_folder(file))
      return open_weights(file, key);
  }
  reject(
      "{} has no model.safetensors or pytorch_model.bin; name a folder that has, a checkpoint of an "
      "unfinished run, or the file itself with `weights`",
      path);
}

Tensors read_weights(const std::string& path, const std::string& key) {
  return read_all(open_weights(path, key));
}

}  // namespace lockstep
