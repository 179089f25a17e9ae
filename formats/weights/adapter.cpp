#include "formats/weights/adapter.h"

#include <cmath>
#include <set>

#include "formats/weights/safetensors.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/core/host_math.h"
#include "runtime/core/json.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep::detail {
namespace {

constexpr std::uint64_t kMaxAdapterConfigBytes = std::uint64_t{16} << 20;

/// matrix += scale * left @ right. Each element's terms are added in order.
void add_low_rank(const Tensor& matrix, const Tensor& left, const Tensor& right, float scale) {
  const std::int64_t rank = right.shape()[0], columns = right.shape()[1];
  std::vector<float> sums(columns);
  for (std::int64_t row = 0; row < matrix.shape()[0]; ++row) {
    std::ranges::fill(sums, 0.0F);
    for (std::int64_t term = 0; term < rank; ++term) {
      const float factor = data(left)[row * rank + term], *const from = data(right) + term * columns;
      for (std::int64_t i = 0; i < columns; ++i) sums[i] += factor * from[i];
    }
    float* const to = data(matrix) + row * columns;
    for (std::int64_t i = 0; i < columns; ++i) to[i] += scale * sums[i];
  }
}

}  // namespace

std::string format_adapter_config(const AdapterConfig& config) {
  const auto or_null = [](const auto& value) { return value.empty() ? Json() : Json(value); };
  const Lora& lora = config.lora;
  const std::size_t at = config.base.starts_with('/') ? std::string::npos : config.base.find('@');
  return dump({{"peft_type", "LORA"},
               {"task_type", or_null(config.task)},
               {"base_model_name_or_path", or_null(config.base.substr(0, at))},
               {"revision", at != std::string::npos ? Json(config.base.substr(at + 1)) : Json()},
               {"r", lora.rank},
               {"lora_alpha", lora.alpha},
               {"lora_dropout", lora.dropout},
               {"target_modules", lora.targets},
               {"modules_to_save", or_null(lora.trained_whole)},
               {"fan_in_fan_out", config.inputs_first},
               {"bias", "none"},
               {"inference_mode", true}}) +
         "\n";
}

AdapterConfig read_adapter_config(const std::string& folder) {
  const std::string path = folder + "/" + kAdapterConfigName;
  Json json = parse_json_object(read_file(path, kMaxAdapterConfigBytes), path);
  const auto shown = [&](const std::string& key) { return dump(json[key], -1).substr(0, 60); };
  const auto refuse = [&](const std::string& key) {
    reject("{}: {} {} is not supported; merge the adapter with PEFT, and name the result", path, key,
           shown(key));
  };
  if (json["peft_type"] != "LORA") refuse("peft_type");
  // These start from other weights than the base's.
  if (const Json& init = json["init_lora_weights"]; init.is_string() && init != "gaussian")
    refuse("init_lora_weights");
  // Whatever else is switched on may change the arithmetic.
  const std::set<std::string> harmless{"peft_type",
                                       "peft_version",
                                       "task_type",
                                       "base_model_name_or_path",
                                       "revision",
                                       "r",
                                       "lora_alpha",
                                       "lora_dropout",
                                       "target_modules",
                                       "exclude_modules",
                                       "modules_to_save",
                                       "fan_in_fan_out",
                                       "bias",
                                       "inference_mode",
                                       "init_lora_weights",
                                       "auto_mapping",
                                       "layers_to_transform",
                                       "layers_pattern",
                                       "megatron_core",
                                       "qalora_group_size"};
  for (const auto& option : json.items()) {
    if (!harmless.contains(option.key()) && !option.value().empty() && option.value() != false)
      refuse(option.key());
  }
  if (!json["r"].is_number_unsigned() || json["r"] == 0 || json["r"] > INT32_MAX)
    reject("{}: r must be the adapter's rank, a whole number from 1, not {}", path, shown("r"));
  if (!json["lora_alpha"].is_number() || json["lora_alpha"] <= 0)
    reject("{}: lora_alpha must be a number above 0, not {}", path, shown("lora_alpha"));
  AdapterConfig config{{json["r"], json["lora_alpha"]}, json["fan_in_fan_out"] == true};
  if (json["base_model_name_or_path"].is_string()) config.base = json["base_model_name_or_path"];
  if (json["revision"].is_string()) config.base += "@" + json["revision"].get<std::string>();
  return config;
}

Tensor with_adapter(const Tensor& weight, const Tensor& down, const Tensor& up, double scale,
                    bool inputs_first) {
  return deferred(DType::f32, weight.shape(), [=] {
    const host_math::DefaultModes modes;
    const Tensor a = host_floats(down), b = host_floats(up);
    Tensor merged = host_copy(host_floats(weight));
    add_low_rank(merged, inputs_first ? host_transposed(a) : b, inputs_first ? host_transposed(b) : a,
                 static_cast<float>(scale));
    return merged;
  });
}

void merge_adapter(const std::string& folder, Tensors& weights) {
  const AdapterConfig config = read_adapter_config(folder);
  const std::string path = folder + "/" + kAdapterName;
  const Tensors adapter = open_safetensors(path);
  for (const auto& [key, tensor] : adapter) {
    const std::size_t start = key.starts_with(kAdapterPrefix) ? std::string_view(kAdapterPrefix).size() : 0;
    const std::size_t end = key.rfind(".lora_");
    if (end == std::string::npos || end < start) {
      weights[key.substr(start)] = tensor;
      continue;
    }
    const std::string layer = key.substr(0, end);
    const auto down = adapter.find(layer + ".lora_A.weight"), up = adapter.find(layer + ".lora_B.weight");
    const auto base = weights.find(layer.substr(start) + ".weight");
    const Shape shape = base != weights.end() ? base->second.shape() : Shape();
    const int in = config.inputs_first ? 0 : 1;
    if (down == adapter.end() || up == adapter.end() || (key != down->first && key != up->first) ||
        shape.size() != 2 || down->second.shape() != Shape{config.lora.rank, shape[in]} ||
        up->second.shape() != Shape{shape[1 - in], config.lora.rank}) {
      reject(
          "{}: {} is no half of an adapter of rank {} for a linear layer of the base; name its own base with "
          "`weights`",
          path, quote(key), config.lora.rank);
    }
    if (key == down->first)
      base->second =
          with_adapter(base->second, down->second, up->second, config.lora.scale(), config.inputs_first);
  }
}

}  // namespace lockstep::detail
