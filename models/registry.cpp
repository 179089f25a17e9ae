#include "models/families.h"
#include "runtime/core/fail.h"
#include "runtime/core/text.h"

namespace lockstep::detail {

// A row for each `model_type`. Its family's folder defines the function.
#define LOCKSTEP_FAMILIES(ROW) \
  ROW(mlp_family)              \
  ROW(cnn_family)              \
  ROW(resnet_family)           \
  ROW(gpt2_family)             \
  ROW(llama_family)            \
  ROW(qwen2_family)            \
  ROW(qwen3_family)            \
  ROW(bert_family)

#define LOCKSTEP_DECLARE(family) Family family();
#define LOCKSTEP_CALL(family) family(),
LOCKSTEP_FAMILIES(LOCKSTEP_DECLARE)

namespace {

const std::vector<Family>& families() {
  static const std::vector<Family> all{LOCKSTEP_FAMILIES(LOCKSTEP_CALL)};
  return all;
}

}  // namespace

const Preset* find_preset(const std::string& name) {
  for (const Family& family : families()) {
    for (const Preset& preset : family.presets) {
      if (preset.name == name) return &preset;
    }
  }
  return nullptr;
}

std::string preset_names() {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    for (const Preset& preset : family.presets) names.emplace_back(preset.name);
  }
  return join(names);
}

std::unique_ptr<Architecture> parse_config(const std::string& text, const std::string& origin) {
  const ConfigFile file(text, origin);
  const Json type = file["model_type"];
  std::vector<std::string> known;
  for (const Family& family : families()) {
    if (type == family.model_type ||
        (type.is_null() && family.recognises != nullptr && family.recognises(file)))
      return family.read(file);
    known.push_back(quote(family.model_type));
  }
  if (type.is_null()) reject(R"({} gives no model_type; add one, such as "model_type": "bert")", origin);
  reject(
      "{}: the model_type {} is not supported; the built-in ones are {}. Lockstep's PyTorch package trains "
      "any other",
      origin, quote(type.is_string() ? type.get<std::string>() : dump(type, -1)), join(known));
}

}  // namespace lockstep::detail
