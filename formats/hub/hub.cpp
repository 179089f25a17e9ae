#include "lockstep/hub.h"

#include <set>

#include "formats/hub/snapshot.h"
#include "formats/weights/shards.h"
#include "runtime/core/fail.h"
#include "runtime/core/json.h"
#include "runtime/core/text.h"

namespace lockstep {

using namespace detail;
using hub::Snapshot;

namespace {

constexpr std::uint64_t kMaxHubJsonBytes = std::uint64_t{64} << 20;
constexpr std::size_t kMaxHubShards = 4096;

Json read_snapshot_json(const Snapshot& snapshot, const std::string& file) {
  return parse_json_object(read_file(snapshot.path(file), kMaxHubJsonBytes), snapshot.path(file));
}

/// False if none could be had. The options come first, so that a vocabulary is never here without them.
bool fetch_tokenizer(Snapshot& snapshot) {
  const bool lists_added_tokens =
      snapshot.fetch_optional("tokenizer_config.json") &&
      read_snapshot_json(snapshot, "tokenizer_config.json").contains("added_tokens_decoder");
  if (!lists_added_tokens) {
    snapshot.fetch_optional("special_tokens_map.json");
    snapshot.fetch_optional("added_tokens.json");
  }
  const bool found = snapshot.fetch_optional("tokenizer.json") || snapshot.fetch_optional("vocab.txt") ||
                     (snapshot.fetch_optional("vocab.json") && snapshot.fetch_optional("merges.txt"));
  if (found) {
    snapshot.require_known("tokenizer_config.json");
    snapshot.fetch_optional("chat_template.jinja");
  }
  return found;
}

void fetch_shards(Snapshot& snapshot, const std::string& name, const std::string& index) {
  const std::string path = snapshot.path(index), extension = shard_extension(index);
  const Json map = read_snapshot_json(snapshot, index).value("weight_map", Json());
  if (!map.is_object() || map.empty())
    reject("{} has no weight_map; use another revision of the model", path);
  std::set<std::string> shards;
  for (const Json& value : map) {
    const std::string shard = value.is_string() ? value.get<std::string>() : dump(value, -1);
    if (!hub::is_plain_name(shard) || !shard.ends_with(extension))
      reject("{} names the shard {}, but a shard must be a {} file in the same folder", path, quote(shard),
             extension);
    shards.insert(shard);
  }
  if (shards.size() > kMaxHubShards)
    reject("{} names {} shards, over the limit of {}", path, shards.size(), kMaxHubShards);
  for (const std::string& shard : shards) {
    if (!snapshot.fetch(shard))
      reject("{} lacks the shard {} that its index names; use another revision", name, shard);
  }
}

/// A form that the cache has comes first, so that no model is downloaded twice.
void fetch_weights(Snapshot& snapshot, const std::string& name) {
  for (const bool may_download : {false, true}) {
    for (const char* file : kWeightFiles) {
      if (may_download ? !snapshot.fetch(file) : !snapshot.holds(file)) continue;
      if (is_shard_index(file)) fetch_shards(snapshot, name, file);
      return;
    }
  }
  reject("{} has no weights: none of {}; name another model", name, join(kWeightFiles));
}

}  // namespace

bool is_hub_name(const std::string& name) { return hub::parse_model_name(name).has_value(); }

std::string fetch_from_hub(const std::string& name, HubFiles files) {
  std::optional<hub::ModelName> parsed = hub::parse_model_name(name);
  if (!parsed)
    reject("{} is not a model's name on the hub; write it as owner/name, or owner/name@revision",
           quote(name));
  Snapshot snapshot(std::move(*parsed), hub::read_settings());

  if (files == HubFiles::tokenizer) {
    snapshot.fetch_optional("config.json");  // it may decide the tokenizer's class
  } else if (!snapshot.fetch("config.json")) {
    reject("{} has no config.json; check the name and the revision, and that it is a model for transformers",
           name);
  }
  // Weights serve without a tokenizer, on data that are ids already.
  const bool has_tokenizer = fetch_tokenizer(snapshot);
  if (files != HubFiles::tokenizer) {
    const Json type = read_snapshot_json(snapshot, "config.json").value("model_type", Json());
    if (type == "gpt2" || type == "llama" || type == "qwen2" || type == "qwen3")
      snapshot.fetch_optional("generation_config.json");
    if (!has_tokenizer) snapshot.fetch_optional("preprocessor_config.json");
    if (type == "resnet") snapshot.require_known("preprocessor_config.json");
  }
  if (!has_tokenizer && files == HubFiles::tokenizer) {
    snapshot.require_hub("the tokenizer");
    reject(
        "{} has no tokenizer: neither tokenizer.json, nor vocab.json and merges.txt, nor vocab.txt; name "
        "another model",
        name);
  }
  if (files == HubFiles::all) fetch_weights(snapshot, name);
  return snapshot.folder();
}

}  // namespace lockstep
