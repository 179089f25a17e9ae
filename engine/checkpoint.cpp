#include "engine/checkpoint.h"

#include <algorithm>

#include "formats/weights/adapter.h"
#include "formats/weights/safetensors.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/core/hash.h"
#include "runtime/core/json.h"
#include "runtime/core/text.h"

namespace lockstep::detail {
namespace {

constexpr const char* kOptimizerName = "optimizer.safetensors";
constexpr std::uint64_t kMaxManifestBytes = std::uint64_t{1} << 20;

// The manifest's own checksum is taken over its bytes, with the checksum's digits as zeros.
constexpr std::string_view kSealKey = "\n  \"checksum\": \"", kBlankSeal = "0000000000000000";

const char* weights_name(const std::string& base) {
  return base.empty() ? "model.safetensors" : kAdapterName;
}

std::string base_in(const Json& manifest) {
  const Json base = manifest.value("base", Json());
  return base.is_string() ? base.get<std::string>() : "";
}

std::string sealed(std::string manifest) {
  const std::size_t key = manifest.find(kSealKey);
  if (key == std::string::npos) return {};
  manifest.replace(key + kSealKey.size(), kBlankSeal.size(), kBlankSeal);
  return manifest.replace(key + kSealKey.size(), kBlankSeal.size(), to_hex(hash(manifest)));
}

bool is_plain_name(const std::string& name) {
  return !name.empty() && name[0] != '.' &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
}

void verify_file(const std::string& path, const Json& expected) {
  const File file(path, File::Mode::read);
  const std::uint64_t size = file.size();
  if (!expected.is_object() || expected.value("bytes", Json()) != size) {
    reject("{} has {} bytes, not the size that the manifest gives", path, size);
  }
  Hasher hasher;
  std::string chunk(std::min(size, std::uint64_t{1} << 20), '\0');
  for (std::uint64_t offset = 0; offset < size; offset += chunk.size()) {
    chunk.resize(std::min<std::uint64_t>(chunk.size(), size - offset));
    file.read(offset, chunk.data(), chunk.size());
    hasher.add(chunk);
  }
  if (expected.value("xxh3", Json()) != hasher.hex()) reject("{} does not match its checksum", path);
}

Json verified_manifest(const std::string& folder) {
  const std::string path = folder + "/" + kManifestName, text = read_file(path, kMaxManifestBytes);
  if (text.empty() || sealed(text) != text) reject("{} does not match its checksum", path);
  Json manifest = parse_json_object(text, path);
  const auto is_count = [&](const char* key) {
    return manifest[key].is_number_unsigned() && manifest[key].get<std::int64_t>() >= 0;
  };
  if (is_count("format_version") && manifest["format_version"] > kCheckpointFormat) {
    throw NewerFormat(
        fmt::format("{} has format version {}, and Lockstep {} reads up to {}; use a newer Lockstep", path,
                    manifest["format_version"].get<std::int64_t>(), version(), kCheckpointFormat));
  }
  const Json files = manifest["files"];
  if (!is_count("format_version") || !is_count("step") || !files.contains(weights_name(base_in(manifest))) ||
      !files.contains(kOptimizerName)) {
    reject("{} lacks its format version, its step or its list of files", path);
  }
  for (const auto& file : files.items()) {
    if (!is_plain_name(file.key()))
      reject("{} lists {}, which is not a file of the checkpoint", path, quote(file.key()));
    verify_file(folder + "/" + file.key(), file.value());
  }
  return manifest;
}

}  // namespace

void write_checkpoint(const std::string& folder, const Checkpoint& checkpoint) {
  using Sink = std::function<void(const void*, std::size_t)>;
  Json files = Json::object();
  const auto write_file = [&](const std::string& name, const std::function<void(const Sink&)>& produce) {
    if (!is_plain_name(name) || name == kManifestName || files.contains(name))
      reject("a checkpoint cannot hold an extra file named {}", quote(name));
    File file(folder + "/" + name, File::Mode::replace);
    Hasher hasher;
    produce([&](const void* bytes, std::size_t count) {
      hasher.add(bytes, count);
      file.write(bytes, count);
    });
    file.sync();
    files[name] = {{"bytes", file.size()}, {"xxh3", hasher.hex()}};
  };
  write_file(weights_name(checkpoint.base),
             [&](const Sink& sink) { serialize_safetensors(checkpoint.weights, sink); });
  write_file(kOptimizerName, [&](const Sink& sink) { serialize_safetensors(checkpoint.optimizer, sink); });
  for (const auto& file : checkpoint.files)
    write_file(file.first, [&](const Sink& sink) { sink(file.second.data(), file.second.size()); });

  Json manifest = {{"format", "lockstep-checkpoint"},
                   {"format_version", checkpoint.base.empty() ? 1 : kCheckpointFormat},
                   {"written_by", version()},
                   {"step", checkpoint.step},
                   {"recipe", facts_to_json(checkpoint.recipe)},
                   {"data", facts_to_json(checkpoint.data)},
                   {"arithmetic_class", facts_to_json(checkpoint.arithmetic_class)},
                   {"files", files},
                   {"checksum", kBlankSeal}};
  if (!checkpoint.base.empty()) manifest["base"] = checkpoint.base;
  if (!checkpoint.algorithms.empty()) manifest["algorithms"] = facts_to_json(checkpoint.algorithms);
  if (!checkpoint.loss_scale.empty()) manifest["loss_scale"] = facts_to_json(checkpoint.loss_scale);
  File file(folder + "/" + kManifestName, File::Mode::replace);
  file.write(sealed(dump(manifest) + "\n"));
  file.sync();
  sync_folder(folder);
}

std::int64_t verify_checkpoint(const std::string& folder) { return verified_manifest(folder)["step"]; }

Checkpoint read_checkpoint(const std::string& folder) {
  Json manifest = verified_manifest(folder);
  return {.path = folder,
          .step = manifest["step"],
          .recipe = facts_from_json(manifest["recipe"]),
          .data = facts_from_json(manifest["data"]),
          .arithmetic_class = facts_from_json(manifest["arithmetic_class"]),
          .algorithms = facts_from_json(manifest["algorithms"]),
          .loss_scale = facts_from_json(manifest["loss_scale"]),
          .base = base_in(manifest),
          .weights = open_safetensors(folder + "/" + weights_name(base_in(manifest))),
          .optimizer = open_safetensors(folder + "/" + kOptimizerName)};
}

}  // namespace lockstep::detail
