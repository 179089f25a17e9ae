#include "training/model_source.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "engine/model_runner.h"
#include "formats/weights/adapter.h"
#include "lockstep/hub.h"
#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/hash.h"
#include "runtime/core/host.h"
#include "runtime/core/host_math.h"
#include "runtime/core/json.h"
#include "runtime/core/log.h"
#include "runtime/core/text.h"
#include "training/evaluator.h"
#include "training/model_location.h"
#include "training/run_recipe.h"
#include "training/wrapped_weights.h"

namespace lockstep::detail {
namespace {

constexpr std::uint64_t kMaxConfigBytes = std::uint64_t{16} << 20;

}  // namespace

Tokenizer find_tokenizer(const std::string& source) {
  if (source == "bytes") return Tokenizer::bytes();
  if (could_be_on_hub(source)) return Tokenizer::load(fetch_from_hub(source, HubFiles::tokenizer));
  if (!path_exists(source)) reject("`tokenizer` {} is not a folder, a hub name or 'bytes'", quote(source));
  return Tokenizer::load(is_folder(source) ? source
                                           : std::filesystem::absolute(source).parent_path().string());
}

DataOptions data_options_of(const RunRecipe& recipe, DataOptions options) {
  if (recipe.task) options.objective = objective_named(*recipe.task);
  options.seq_len = recipe.seq_len.value_or(options.seq_len);
  options.text_column = recipe.text_column.value_or("");
  options.label_column = recipe.label_column.value_or("");
  options.encoding = recipe.encoding.value_or("");
  options.ignore_columns = recipe.ignore_columns.value_or("");
  options.ignore_label = recipe.ignore_label.value_or("");
  if (recipe.classes) options.class_names = split(*recipe.classes, ',');
  options.images.size = recipe.image_size.value_or(options.images.size);
  options.images.augment = recipe.augment.value_or(false);
  options.images.skip_bad = recipe.skip_bad_images.value_or(false);
  return options;
}

ModelSource::ModelSource(const RunRecipe& recipe, Weights weights)
    : name_(recipe.model.value_or("mlp")), has_given_classes_(recipe.classes) {
  ModelLocation location;
  if (const Preset* preset = find_preset(name_)) {
    architecture_ = preset->make();
    if (preset->tokenizer != nullptr) tokenizer_source_ = preset->tokenizer;
  } else {
    location = locate_model(name_);
    folder_ = location.folder;
    architecture_ = parse_config(read_file(location.config, kMaxConfigBytes), location.config);
    if (Tokenizer::is_in(folder_)) tokenizer_source_ = folder_;
  }
  tokenizer_source_ = recipe.tokenizer.value_or(tokenizer_source_);
  if (recipe.tokenizer) tokenizer();  // so that it is checked, and saved with a run on token ids too
  if (weights == Weights::none) return;
  origin_ = recipe.weights.value_or(location.weights);
  if (!location.adapter.empty() && !has_weights())
    reject("{} is a LoRA adapter that names no base; give that as `weights`", name_);
  if (!has_weights() || (weights == Weights::named && !recipe.weights)) return;
  if (location.is_on_hub && !recipe.weights)
    origin_ = fetch_from_hub(origin_);  // only now that the config has proved usable
  read_origin(recipe.take_over == true, recipe.weights_key.value_or(""));
  if (!location.adapter.empty()) add_adapter(location.adapter);
}

void ModelSource::add_adapter(const std::string& folder) {
  for (const std::string& run : {folder, folder + "/.."}) {
    if (!path_exists(run + "/" + kRecipeName)) continue;
    if (read_stored_run(run).value().recipe["weights_digest"] == Fact(digest_)) break;
    reject("{} was trained on another base than {} now holds; name its own with `weights`", folder, origin_);
  }
  merge_adapter(folder, weights_);
  architecture_->take_sizes(weights_);
  digest_ = to_hex(hash(digest_ + fingerprint(open_weights(folder + "/" + kAdapterName))));
}

void ModelSource::read_origin(bool with_optimizer, const std::string& key) {
  TorchCheckpoint file = with_optimizer ? read_torch_checkpoint(origin_, key)
                                        : TorchCheckpoint{open_weights(origin_, key), {}, {}};
  const std::string prefix = wrapper_prefix(*architecture_, file.weights, origin_);
  const auto translate = [&](Tensors& tensors) {
    return architecture_->translate(take_prefixed(tensors, prefix), origin_);
  };
  weights_ = translate(file.weights);
  for (const auto& entry : file.weights) left_out_.push_back(entry.first);
  architecture_->take_sizes(weights_);
  digest_ = fingerprint(weights_);
  for (auto& [kind, tensors] : file.optimizer_state)
    digest_ = to_hex(hash(digest_ + fingerprint(optimizer_state_[kind] = translate(tensors))));
  torch_settings_ = std::move(file.settings);
}

ModelSource::ModelSource(const StoredRun& run)
    : architecture_(parse_config(run.config, run.path)), name_(run.path) {
  folder_ = std::filesystem::absolute(run.path).parent_path();
  if (Tokenizer::is_in(folder_)) tokenizer_source_ = folder_;
}

const Tokenizer& ModelSource::tokenizer() const {
  if (tokenizer_) return *tokenizer_;
  const std::int64_t vocabulary = architecture_->data_options().vocabulary;
  if (tokenizer_source_.empty() && vocabulary != 0 && vocabulary != Tokenizer::bytes().vocabulary_size()) {
    reject(
        "{} has no tokenizer; name one with `tokenizer`: a folder, a hub name such as openai-community/gpt2, "
        "or bytes",
        name_);
  }
  const Tokenizer found = find_tokenizer(tokenizer_source_.empty() ? "bytes" : tokenizer_source_);
  if (vocabulary != 0 && found.vocabulary_size() > vocabulary) {
    reject("the tokenizer {} has {} ids, but {} has only {}; use the model's own tokenizer",
           tokenizer_source_, found.vocabulary_size(), name_, vocabulary);
  }
  return tokenizer_.emplace(found);
}

std::optional<std::int64_t> ModelSource::saved_seq_len() const {
  const std::string path = tokenizer_source_ + "/tokenizer_config.json";
  if (architecture_->objective() != Objective::classify || !path_exists(path)) return std::nullopt;
  const Json length = parse_json_object(read_file(path, kMaxConfigBytes), path)["model_max_length"];
  const bool is_shorter =
      length.is_number_unsigned() && length > 1 && length < architecture_->data_options().seq_len;
  return is_shorter ? std::optional(length.get<std::int64_t>()) : std::nullopt;
}

const Tokenizer* ModelSource::tokenizer_at_hand() const {
  if (architecture_->data_options().vocabulary == 0) return nullptr;
  if (!tokenizer_ && tokenizer_source_ != "bytes" && !path_exists(tokenizer_source_)) return nullptr;
  try {
    return &tokenizer();
  } catch (const InputError& error) {  // the data is token ids, so the run can do without
    log::warn("going on without a tokenizer: {}", error.what());
    return nullptr;
  }
}

std::map<std::string, std::string> ModelSource::text_files(std::int64_t seq_len) const {
  const Tokenizer* const tokenizer = tokenizer_at_hand();
  std::map<std::string, std::string> files = tokenizer != nullptr ? tokenizer->files() : decltype(files)();
  const auto copy = [&](const std::string& folder, const char* name) {
    if (const std::string path = folder + "/" + name; !folder.empty() && path_exists(path))
      files[name] = read_file(path, kMaxConfigBytes);
  };
  copy(folder_, "generation_config.json");
  if (tokenizer == nullptr) return files;
  copy(tokenizer_source_, "chat_template.jinja");
  // So that transformers cuts texts as the run did, unless the model is made for longer texts than it trains
  // on.
  const bool has_usual_length = architecture_->defaults(/*pretrained=*/true).contains("seq_len");
  if (const auto config = files.find("tokenizer_config.json");
      config != files.end() && !has_usual_length && seq_len < architecture_->data_options().seq_len) {
    Json options = Json::parse(config->second);
    options["model_max_length"] = seq_len;
    config->second = dump(options) + "\n";
  }
  return files;
}

std::set<std::int32_t> ModelSource::end_tokens() const {
  std::set<std::int32_t> tokens;
  if (const auto own = tokenizer().special_tokens().end_of_text) tokens.insert(*own);
  const std::string path = folder_ + "/generation_config.json";
  if (folder_.empty() || !path_exists(path)) return tokens;
  const Json listed = parse_json_object(read_file(path, kMaxConfigBytes), path)["eos_token_id"];
  for (const Json& id : listed) {
    if (id.is_number_unsigned()) tokens.insert(id.get<std::int32_t>());
  }
  return tokens;
}

DataOptions ModelSource::data_options(const RunRecipe& recipe) const {
  const DataOptions own = architecture_->data_options();
  DataOptions options = data_options_of(recipe, own);
  const bool can_learn =
      own.objective ? options.objective == own.objective : options.objective != Objective::causal_lm;
  if (!can_learn) {
    reject(
        "`task` {} does not fit {}; GPT-2, Llama and Qwen have causal-lm, BERT has classify and masked-lm, "
        "and the others "
        "have classify",
        *recipe.task, architecture_->describe());
  }
  if (own.seq_len != 0 && options.seq_len > own.seq_len)
    reject("`seq_len` {} is more than the {} positions of {}; use at most that", options.seq_len, own.seq_len,
           name_);
  constexpr std::int64_t kImageNetSide = 224;
  if (options.images.wanted && options.images.size == 0 && recipe.data == "synthetic")
    options.images.size = kImageNetSide;
  options.images.cache_bytes =
      cache_bytes_ ? *cache_bytes_ : std::min(host::available_memory() / 8, std::uint64_t{2} << 30);
  options.tokenizer = [this] { return tokenizer(); };
  if (std::vector<std::string> names = architecture_->class_names(); !names.empty())
    options.class_names = std::move(names);
  return options;
}

std::shared_ptr<const Dataset> ModelSource::open_for_training(const RunRecipe& recipe) {
  DataOptions options = data_options(recipe);
  options.class_names = data_options_of(recipe).class_names;  // the data may bring other classes
  auto data = open_dataset(*recipe.data, options);
  architecture_->take_input_size(*data);
  architecture_->take_head(*data, weights_);
  const std::optional<Field> inputs = field_named(*data, "inputs");
  if (recipe.image_size &&
      (!inputs || inputs->shape.size() < 3 || inputs->shape.back() != *recipe.image_size))
    reject("`image_size` {} is for image files, and {} is used as it is; leave it out", *recipe.image_size,
           *recipe.data);
  if (inputs && (recipe.seq_len || recipe.tokenizer))
    reject("`seq_len` and `tokenizer` are for text, and {} holds none; leave them out", *recipe.data);
  if (recipe.augment == true && (!inputs || inputs->shape.size() < 3))
    reject("`augment` crops and flips images, and {} holds none; leave it out", *recipe.data);

  // Once more if the model has changed how it reads, so that a resume finds the same data.
  const DataOptions settled = data_options(recipe);
  const bool renumbers = !settled.class_names.empty() && settled.class_names != data->class_names();
  const bool redraws = recipe.data == "synthetic" && settled.images.size != options.images.size;
  const bool recrops = settled.images.crop_rounds_down != options.images.crop_rounds_down;
  const bool rescales = settled.images.mean != options.images.mean && traits_of(*data).normalizes_bytes;
  return renumbers || redraws || recrops || rescales ? open_dataset(*recipe.data, settled) : data;
}

void ModelSource::check_fit(const Dataset& data, const std::string& name, bool needs_labels) const {
  architecture_->check_inputs(data, name);
  if (!needs_labels) return;
  const std::vector<std::int64_t> known = data.labels();
  if (traits_of(data).targets == 0 || (!known.empty() && std::ranges::max(known) == kIgnoredLabel))
    reject(
        "every label of {} is ignored, so there is nothing to learn or to evaluate; give some that are not "
        "{}",
        name, kIgnoredLabel);
  if (architecture_->objective() != Objective::classify) return;
  if (!field_named(data, "labels")) {
    reject(
        "{} has no labels; add a column named label or an array named labels or y, name one with "
        "`label_column`, "
        "or put the IDX labels file beside the images file",
        name);
  }
  if (const auto names = data.class_names();
      !names.empty() && architecture_->class_names().empty() && !has_given_classes_) {
    // PyTorch's image models are trained on their class folders in sorted order, and keep no names.
    if (!traits_of(data).is_of_pictures() || data.classes() != architecture_->classes()) {
      reject(
          "{} has labels such as {}, but the model's {} classes have only numbers; number the labels as in "
          "its training data",
          name, quote(names[0]), architecture_->classes());
    }
    const auto is_misplaced = [&, place = std::int64_t{0}](const std::string& own) mutable {
      return parse_count(own) != place++;
    };
    if (std::ranges::all_of(names, [](auto& own) { return parse_count(own).has_value(); }) &&
        std::ranges::count(names, "0") > 0 && std::ranges::any_of(names, is_misplaced)) {
      reject(
          "the model's classes have no names, so those of {} could count by their numbers or, as in "
          "torchvision, in the order {}; "
          "give the order with `classes`",
          name, join(names, ",", 4));
    }
    log::info("the model's classes have no names, so those of {} count in the order {}", name,
              join(names, ",", 4));
  }
  const std::int64_t classes = architecture_->classes();
  if (data.classes() <= classes) return;
  const std::vector<std::int64_t> labels = labels_of(data);
  const auto stray =
      std::find_if(labels.begin(), labels.end(), [&](std::int64_t label) { return label >= classes; });
  if (stray == labels.end()) return;
  reject(
      "{} has the label {}, but the model's classes are 0 to {}; correct it, or train on data that has this "
      "class",
      data.locate(stray - labels.begin()), *stray, classes - 1);
}

void ModelSource::load_into(DataParallel& engine, std::optional<std::uint64_t> seed) const {
  const host_math::DefaultModes modes;
  Tensors weights;
  std::vector<std::string> created, unused, left_out = left_out_;
  const Layout layout = ModelRunner(architecture_->factory(), {}).layout();
  for (const auto& [name, tensor] : weights_) {
    const auto is_it = [&name = name](const ParameterInfo& parameter) { return parameter.name == name; };
    if (architecture_->is_head(name) && std::none_of(layout.begin(), layout.end(), is_it)) {
      unused.push_back(name);
    } else if (is_wrappers_own(name, layout) && weights_.contains(architecture_->first_tensor())) {
      left_out.push_back(name);
    } else {
      weights[name] = tensor;
    }
  }
  for (const ParameterInfo& parameter : layout) {
    if (!architecture_->is_head(parameter.name) || weights.contains(parameter.name)) continue;
    created.push_back(parameter.name);
    weights[parameter.name] = initial_tensor(parameter, seed.value_or(0));
  }
  if (!seed && !created.empty()) {
    reject("{} has no trained head for {}: it lacks {}; train it on this task first", origin_,
           name_of(architecture_->objective()), join(created));
  }
  engine.load_weights(weights, origin_);
  if (!optimizer_state_.empty()) {
    OptimizerState state = optimizer_state_;
    for (auto& part : state) {  // a head that is replaced or unused takes its state with it
      std::erase_if(part.second, [&](const auto& entry) {
        return !weights_.contains(entry.first) || !weights.contains(entry.first);
      });
    }
    engine.load_optimizer_state(state, origin_);
  }
  if (!left_out.empty())
    log::info("not used, since they are no part of the model: {}", quoted_list(left_out, 16));
  if (!unused.empty()) log::info("not used, since they belong to another head: {}", join(unused));
  if (!created.empty()) log::info("a new head is initialised from the seed: {}", join(created));
}

std::string describe_reading(const Dataset& data) {
  constexpr const char* kNames[] = {"part",          "text_column", "input_columns",    "label_column",
                                    "arrays",        "treatment",   "columns_left_out", "arrays_left_out",
                                    "files_left_out"};
  Facts facts = data.facts();
  std::string text = fmt::format("{} samples, task {}", data.size(),
                                 to_string(facts.emplace("task", "classify").first->second));
  if (data.classes() > 0) text += fmt::format(", {} classes", data.classes());
  if (!data.class_names().empty()) text += fmt::format(" ({})", quoted_list(data.class_names(), 4));
  for (std::string name : kNames) {
    const auto fact = facts.find(name);
    std::replace(name.begin(), name.end(), '_', ' ');
    if (fact != facts.end()) text += fmt::format("; {}: {}", name, to_string(fact->second));
  }
  return text;
}

}  // namespace lockstep::detail
