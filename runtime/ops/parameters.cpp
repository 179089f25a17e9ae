#include "runtime/ops/parameters.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "runtime/core/fail.h"
#include "runtime/core/hash.h"
#include "runtime/core/host_math.h"
#include "runtime/core/philox.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"
#include "runtime/device/device.h"
#include "runtime/ops/tape.h"

namespace lockstep {

Scope Scope::operator/(std::string_view name) const {
  Scope inner = *this;
  inner.path_ += (path_.empty() ? "" : ".") + std::string(name);
  return inner;
}

Tensor Scope::parameter(std::string_view name, Shape shape, Init init) const {
  return parameters_->declare((*this / name).path(), std::move(shape), init);
}

Tensor Scope::constant(const Tensor& values) const { return parameters_->declare_constant(values); }

Tensor Scope::buffer(Shape shape) const { return parameters_->declare_buffer(std::move(shape)); }

Tensor Scope::statistic(std::string_view name, Shape shape, double initial, double momentum,
                        bool of_squares) const {
  if (!(momentum >= 0 && momentum <= 1))
    detail::reject("{}: the momentum {} is not from 0 to 1", path_, momentum);
  return parameters_->declare((*this / name).path(), std::move(shape), Init::constant(initial), momentum,
                              of_squares);
}

const Tensor& Batch::operator[](const std::string& name) const {
  if (const auto found = fields_.find(name); found != fields_.end()) return found->second;
  std::vector<std::string> names;
  for (const auto& field : fields_) names.push_back(field.first);
  detail::reject("the model reads the field '{}', but the data has only: {}", name, detail::join(names));
}

namespace detail {

namespace {

bool covers(const std::string& pattern, const std::string& name) {
  std::string glob = pattern.substr(pattern.starts_with('!') ? 1 : 0);
  if (glob.ends_with('.')) glob.pop_back();
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0 || fnmatch((glob + ".*").c_str(), name.c_str(), 0) == 0;
}

bool names_layer(const std::string& target, const std::string& layer) {
  return fnmatch(target.c_str(), layer.c_str(), 0) == 0 ||
         fnmatch(("*." + target).c_str(), layer.c_str(), 0) == 0;
}

}  // namespace

const ParameterInfo& parameter_at(const Layout& layout, std::int64_t offset) {
  return *std::find_if(layout.rbegin(), layout.rend() - 1,
                       [&](const ParameterInfo& p) { return !p.is_frozen() && p.elements.begin <= offset; });
}

Tensor Parameters::declare(std::string name, Shape shape, Init init, std::optional<double> momentum,
                           bool of_squares) {
  if (!names_.insert(name).second) {
    reject(
        "the parameter '{}' is declared twice; give each layer its own scope, or reuse the tensor to tie it",
        name);
  }
  if (std::any_of(shape.begin(), shape.end(), [](std::int64_t size) { return size < 1; })) {
    reject("the parameter '{}' has the shape {}; every size must be positive", name, to_string(shape));
  }
  Tensor tensor = TensorAccess::make({}, type_, shape);
  bool frozen = !freeze_.empty() && freeze_[0].starts_with('!');
  for (const std::string& pattern : freeze_)
    frozen = covers(pattern, name) ? !pattern.starts_with('!') : frozen;
  if (lora_.rank > 0) frozen = !is_in_adapter_ && !is_trained_whole(name);
  if (!frozen)
    TensorAccess::set_variable(
        tensor, std::make_shared<Variable>(Variable{shape, DType::f32, static_cast<int>(layout_.size())}));
  const std::int64_t offset = padded_elements(layout_), frozen_offset = padded_frozen_elements(layout_);
  layout_.push_back({std::move(name),
                     std::move(shape),
                     init,
                     {offset, offset + (frozen ? 0 : tensor.numel())},
                     {frozen_offset, frozen_offset + (frozen ? tensor.numel() : 0)},
                     momentum,
                     {},
                     of_squares && type_ == DType::f16,
                     std::nullopt,
                     is_in_adapter_});
  for (const ParameterGroup& group : groups_) {
    if (covers(group.pattern, layout_.back().name)) layout_.back().group = group;
  }
  return tensors_.emplace_back(std::move(tensor));
}

bool Parameters::is_trained_whole(const std::string& name) const {
  return std::ranges::any_of(lora_.trained_whole,
                             [&](const std::string& pattern) { return covers(pattern, name); });
}

std::pair<Tensor, Tensor> Parameters::declare_adapter(const std::string& layer, const Tensor& weight,
                                                      bool inputs_first) {
  if (lora_.rank == 0 || is_trained_whole(layer)) return {};
  const auto found =
      std::ranges::find(tensors_, TensorAccess::shared_storage(weight), TensorAccess::shared_storage);
  if (found == tensors_.end() || weight.shape().size() != 2)
    reject("{}: an adapter needs a parameter of two dimensions, not {}", layer, to_string(weight.shape()));
  adaptable_.push_back(layer);
  const auto names_it = [&](const std::string& target) { return names_layer(target, layer); };
  if (!lora_.targets.empty() && std::ranges::none_of(lora_.targets, names_it)) return {};

  ParameterInfo& base = layout_[found - tensors_.begin()];
  if (base.adapter)
    reject("{}: '{}' has an adapter already; share the layer, not its weight", layer, base.name);
  base.adapter = {layout_.size(), layout_.size() + 1, inputs_first};
  const std::int64_t in = weight.shape()[inputs_first ? 0 : 1], out = weight.numel() / in;
  const std::string prefix = layer.empty() ? "" : layer + ".";
  is_in_adapter_ = true;
  Tensor down = declare(prefix + "lora_A.weight", {lora_.rank, in},
                        Init::uniform(1 / std::sqrt(static_cast<double>(in))));
  Tensor up = declare(prefix + "lora_B.weight", {out, lora_.rank}, {});
  is_in_adapter_ = false;
  return {down, up};
}

void Parameters::check_patterns() const {
  const auto require_match = [&](const char* what, const std::string& pattern) {
    if (std::any_of(names_.begin(), names_.end(),
                    [&](const std::string& name) { return covers(pattern, name); }))
      return;
    reject("{} {} matches no tensor; they are named from {} to {}, and * is a wildcard", what, quote(pattern),
           layout_.front().name, layout_.back().name);
  };
  for (const std::string& pattern : freeze_) require_match("`freeze`", pattern);
  for (const ParameterGroup& group : groups_) require_match("the parameter group", group.pattern);
  for (const std::string& pattern : lora_.trained_whole) require_match("LoRA's `trained_whole`", pattern);
  if (lora_.rank > 0 && adaptable_.empty())
    reject("`lora_rank` needs a model with linear layers; use `freeze`");
  for (const std::string& target : lora_.targets) {
    if (std::ranges::any_of(adaptable_, [&](const std::string& layer) { return names_layer(target, layer); }))
      continue;
    std::set<std::string> endings;
    for (const std::string& layer : adaptable_) endings.insert(layer.substr(layer.rfind('.') + 1));
    reject("`lora_targets` {} names no linear layer; choose among {}", quote(target),
           join(endings, ", ", 16));
  }
  if (std::all_of(layout_.begin(), layout_.end(),
                  [](const ParameterInfo& p) { return p.is_frozen() || p.momentum; }))
    reject("`freeze` {} leaves nothing to train; take tensors out again with a pattern that starts with !",
           quote(join(freeze_, ",")));
}

Tensor Parameters::declare_constant(const Tensor& values) {
  if (!values.defined() || TensorAccess::storage(values).device != nullptr || data<void>(values) == nullptr ||
      values.numel() == 0 || (values.dtype() != DType::f32 && values.dtype() != DType::i64))
    reject("constant: give a host tensor of fp32 or int64 that is not empty");
  return constants_.emplace_back(host_copy(values), TensorAccess::make({}, values.dtype(), values.shape()))
      .second;
}

Tensor Parameters::declare_buffer(Shape shape) {
  if (count_elements(shape) == 0)
    reject("a cache has the shape {}; every size must be positive", to_string(shape));
  return buffers_.emplace_back(TensorAccess::make({}, type_, std::move(shape)));
}

void Parameters::bind(Device& device, std::byte* weights, const std::function<void(std::int64_t)>& await) {
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    const ParameterInfo& p = layout_[i];
    const std::int64_t offset =
        p.is_frozen() ? p.frozen_elements.begin : padded_frozen_elements(layout_) + p.elements.begin;
    Storage& storage = TensorAccess::storage(tensors_[i]) = {
        .data = weights + offset * size_of(type_), .device = &device, .parameter_name = &p.name};
    if (await && !p.is_frozen()) storage.await = [await, end = p.elements.end] { await(end); };
  }
}

void Parameters::upload_constants(Device& device, std::byte* memory) {
  for (const auto& [values, seen] : constants_) {
    device.copy(Copy::to_device, memory, data<void>(values), byte_size(values), Queue::compute);
    TensorAccess::storage(seen) = {.data = memory, .device = &device, .mirror = data<std::byte>(values)};
    memory += aligned(byte_size(values));
  }
  for (const Tensor& buffer : buffers_) {
    TensorAccess::storage(buffer) = {.data = memory, .device = &device};
    const std::size_t bytes = aligned(byte_size(buffer));
    device.run(Fill{data(buffer), static_cast<std::int64_t>(bytes / sizeof(float))});
    memory += bytes;
  }
}

std::size_t Parameters::constant_bytes() const {
  std::size_t bytes = 0;
  for (const auto& constant : constants_) bytes += aligned(byte_size(constant.first));
  for (const Tensor& buffer : buffers_) bytes += aligned(byte_size(buffer));
  return bytes;
}

std::string Parameters::constants_digest() const {
  Hasher hasher;
  for (const auto& [values, seen] : constants_)
    hasher.add(std::string_view(data<char>(values), byte_size(values)));
  return hasher.hex();
}

void initial_values(const ParameterInfo& parameter, std::uint64_t seed, Range part, float* out) {
  const auto [kind, scale] = parameter.init;
  if (kind == Init::Kind::constant) {
    std::fill_n(out, part.size(), static_cast<float>(scale));
    return;
  }
  const std::uint64_t key = philox::derive(seed, hash("init/" + parameter.name));
  constexpr int kCounters = 64;  // a fixed length, for the compiler to vectorise
  const bool is_normal = kind == Init::Kind::normal;
  for (std::int64_t first = part.begin; first < part.end; first += std::int64_t{4} * kCounters) {
    std::uint32_t words[4][kCounters];
    for (int c = 0; c < kCounters; ++c) {
      const philox::Words drawn =
          philox::generate(key, {philox::low(first / 4) + c, philox::high(first / 4), 0, 0});
      words[0][c] = drawn.x;
      words[1][c] = drawn.y;
      words[2][c] = drawn.z;
      words[3][c] = drawn.w;
    }
    float normals[4][kCounters];
    for (int pair = 0; is_normal && pair < 4; pair += 2)
      host_math::normal_pairs(words[pair], words[pair + 1], kCounters, normals[pair], normals[pair + 1]);
    const auto count = static_cast<unsigned>(std::min(std::int64_t{4} * kCounters, part.end - first));
    for (unsigned i = 0; i < count; ++i) {
      const unsigned word = i % 4;
      const unsigned counter = i / 4;
      const double value =
          is_normal ? normals[word][counter] : 2 * ((words[word][counter] + 0.5) * 0x1p-32) - 1;
      out[first - part.begin + i] = static_cast<float>(value * scale);
    }
  }
}

Tensor initial_tensor(const ParameterInfo& parameter, std::uint64_t seed) {
  return deferred(DType::f32, parameter.shape, [=] {
    const host_math::DefaultModes modes;
    Tensor values = uninitialized_host_tensor(DType::f32, parameter.shape);
    initial_values(parameter, seed, {0, values.numel()}, data(values));
    return values;
  });
}

}  // namespace detail
}  // namespace lockstep
