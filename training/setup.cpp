#include "training/setup.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "engine/model_runner.h"
#include "engine/optimizer.h"
#include "engine/resume_rules.h"
#include "formats/weights/adapter.h"
#include "runtime/core/fail.h"
#include "runtime/core/log.h"
#include "runtime/core/numbers.h"
#include "runtime/core/text.h"
#include "training/auto_precision.h"
#include "training/run_recipe.h"
#include "training/take_over.h"

namespace lockstep::detail {
namespace {

/// So that a resume works from any directory.
void make_paths_absolute(RunRecipe& recipe) {
  const auto resolve = [](std::optional<std::string>& path, bool is_name) {
    if (path && !is_name && path_exists(*path)) path = std::filesystem::absolute(*path).lexically_normal();
  };
  resolve(recipe.model, find_preset(*recipe.model) != nullptr);
  resolve(recipe.weights, false);
  resolve(recipe.tokenizer, recipe.tokenizer == "bytes");
  for (auto* data : {&recipe.data, &recipe.eval_data})
    resolve(*data, *data == "fashion-mnist" || *data == "synthetic");
}

RunRecipe merged(RunRecipe recipe, const StoredRun* stored) {
  if (stored != nullptr) {
    Facts inherited = stored->recipe;
    if (recipe.precision == "auto") recipe.precision.reset();  // it was settled when the run began
    if (recipe.epochs) inherited.erase("steps");
    if (recipe.optimizer && Fact(*recipe.optimizer) != inherited["optimizer"]) {  // refused later, by name
      for (const char* name : {"momentum", "beta1", "beta2", "eps"}) inherited.erase(name);
    }
    fill_from(recipe, inherited);
  }
  if (recipe.patience > 0) recipe.keep_best = true;
  check_choices(recipe);
  return recipe;
}

}  // namespace

Setup::Setup(const RunRecipe& given, const StoredRun* stored, const Hardware& hardware,
             ModelSource::Weights weights)
    : recipe_(merged(given, stored)),
      same_model_(stored != nullptr && !given.model && !given.weights && !given.tokenizer),
      model_(same_model_ ? ModelSource(*stored) : ModelSource(recipe_, weights)) {
  Architecture& architecture = model_.architecture();
  const Facts defaults = architecture.defaults(model_.has_weights() || recipe_.lora_rank);
  if (recipe_.lora_rank && architecture.data_options().vocabulary == 0)
    reject("`lora_rank` is for the transformers; to train a part of {}, use `freeze`",
           architecture.describe());
  if (!model_.torch_settings().empty()) take_over_settings(recipe_, model_.torch_settings());
  if (stored != nullptr && !stored->recipe.contains("decay_vectors"))
    recipe_.decay_vectors = given.decay_vectors;
  fill_from(recipe_, {{"precision", "auto"}});
  fill_defaults(recipe_, defaults);
  validate(engine_recipe(recipe_));
  if (weights == ModelSource::Weights::named) fill_from(recipe_, {{"data", "synthetic"}});
  require_data(recipe_);
  if (recipe_.dropout) architecture.set_dropout(*recipe_.dropout);

  model_.set_cache(hardware.cache_bytes);
  data_ = model_.open_for_training(recipe_);
  recipe_.task = name_of(architecture.objective());
  if (const std::int64_t length = model_.data_options(recipe_).seq_len; length != 0) recipe_.seq_len = length;
  const auto seed = static_cast<std::uint64_t>(*recipe_.seed);
  const DataSplit split =
      recipe_.eval_split ? split_dataset(data_, *recipe_.eval_split, seed) : DataSplit{data_, nullptr};
  const std::shared_ptr<const Dataset> whole = std::exchange(data_, split.train);
  loader_.emplace(data_, LoaderOptions{*recipe_.batch_size, seed, *recipe_.shuffle});
  settle_length(defaults);
  if (stored == nullptr) settle_start();

  const RunRecipe as_typed = recipe_;
  make_paths_absolute(recipe_);
  facts_ = facts_of(recipe_);
  facts_.merge(architecture.facts());
  facts_["architecture"] = architecture.describe();
  facts_["data_digest"] = data_->digest();
  if (model_.has_weights()) facts_["weights_digest"] = model_.weights_digest();
  if (same_model_ && stored->recipe.contains("weights_digest"))
    facts_["weights_digest"] = stored->recipe.at("weights_digest");
  facts_["data_reading"] = describe_reading(*whole);
  if (stored != nullptr) hold_to(*stored);

  model_.check_fit(*whole, *as_typed.data, /*needs_labels=*/true);
  if (this_process().index == 0) log::info("{}: {}", *as_typed.data, to_string(facts_["data_reading"]));
  prepare_evaluation(split.held_out, as_typed);
}

void Setup::settle_length(const Facts& defaults) {
  if (recipe_.epochs) {
    // The allowance keeps 0.1 epochs of 30 batches at 3 steps.
    const double steps = *recipe_.epochs * static_cast<double>(loader_->batches_per_epoch());
    recipe_.steps = static_cast<std::int64_t>(std::ceil(steps * (1 - 1e-15)));
    recipe_.epochs.reset();
  }
  // A constant schedule is constant unless a warm-up is asked for.
  const bool warms_up = defaults.contains("warmup_fraction") && recipe_.schedule != "constant";
  const double fraction = warms_up ? std::get<double>(defaults.at("warmup_fraction")) : 0;
  fill_from(recipe_,
            {{"warmup_steps", static_cast<std::int64_t>(fraction * static_cast<double>(*recipe_.steps))}});
}

void Setup::settle_start() {
  const std::int64_t per_epoch = loader_->batches_per_epoch();
  if (!recipe_.start_epoch && recipe_.take_over == true)
    recipe_.start_epoch = finished_epochs(model_.torch_settings(), per_epoch, *recipe_.weights);
  if (recipe_.start_epoch >= ceil_div(total_steps(), per_epoch)) {
    reject(
        "the run would start after {} epochs of {} steps, but it has only {} steps; `epochs` and `steps` "
        "count "
        "those too, so raise them, or pass `start_epoch` 0",
        *recipe_.start_epoch, per_epoch, total_steps());
  }
}

void Setup::prepare_evaluation(std::shared_ptr<const Dataset> held_out, const RunRecipe& as_typed) {
  const Objective objective = model_.architecture().objective();
  const std::string source = as_typed.eval_data.value_or(*as_typed.data);
  DataOptions options = model_.data_options(recipe_);
  options.images.cache_bytes = 0;  // the budget is the training data's
  if (!held_out) held_out = open_held_out(source, options);
  if (!held_out && recipe_.eval_data) held_out = open_dataset(source, options);
  if (held_out && !recipe_.eval_data && objective == Objective::classify &&
      std::ranges::all_of(held_out->labels(), [](std::int64_t label) { return label == kIgnoredLabel; })) {
    log::warn("the test part of {} has no labels, so the run has no evaluation", source);
    held_out = nullptr;
  }
  if (!held_out && eval_every() > 0)
    reject(
        "`eval_every`, `keep_best` and `patience` need data to evaluate; add `eval_data`, or `eval_split` "
        "0.1");
  if (recipe_.best_metric == "f1" && objective != Objective::classify)
    reject("`best_metric` f1 is for classifiers; a language model has loss and accuracy");
  if (!held_out) return;
  model_.check_fit(*held_out, source + " (for evaluation)", /*needs_labels=*/true);
  if (!recipe_.eval_split && this_process().index == 0)
    log::info("to evaluate: {}", describe_reading(*held_out));
  evaluator_.emplace(held_out, model_.architecture(), *recipe_.batch_size);
}

std::int64_t Setup::eval_every() const {
  const std::int64_t asked = recipe_.eval_every.value_or(0);
  return asked == 0 && recipe_.keep_best == true ? loader_->batches_per_epoch() : asked;
}

void Setup::hold_to(const StoredRun& stored) const {
  Facts before = deciding(stored.recipe);
  if (auto changes = forbidden_changes(before, deciding(facts_)); !changes.empty()) {
    if (before["data_digest"] != facts_.at("data_digest")) {
      const auto earlier = stored.recipe.find("data_reading");
      changes.push_back("the data is now read as: " + to_string(facts_.at("data_reading")));
      changes.push_back(earlier != stored.recipe.end()
                            ? "it was read as: " + to_string(earlier->second)
                            : "it was read by Lockstep 0.1.0, whose other rules CHANGELOG.md lists. `model` "
                              "still takes the run's model or a checkpoint");
    }
    reject(
        "cannot resume: the recipe or the data differs from {}\n  {}\nLeave these options out to keep the "
        "run's values, or start "
        "anew with another `out`. Only `steps` and `epochs` may grow; to end early, pass `stop_after`",
        stored.path, join(changes, "\n  "));
  }
}

int Setup::micro_batches() const {
  const std::int64_t batch = std::min(*recipe_.batch_size, data_->size());
  return static_cast<int>(
      std::min<std::int64_t>(ceil_div(batch, std::min(*recipe_.micro_batch, batch)), INT32_MAX));
}

std::int64_t Setup::samples_in(std::int64_t steps) const {
  const std::int64_t per_epoch = loader_->batches_per_epoch();
  return steps / per_epoch * data_->size() + steps % per_epoch * *recipe_.batch_size;
}

Group Setup::connect(const Hardware& hardware, int micro_batches) {
  Group group = connect_for(hardware, micro_batches);
  settle_precision(group);
  return group;
}

void Setup::settle_precision(const Group& group) {
  if (recipe_.precision != "auto") return;
  AutoPrecision chosen = choose_precision(model_.architecture(), group);
  facts_["precision"] = *(recipe_.precision = chosen.name);
  if (!chosen.advice.empty()) advice_.push_back(std::move(chosen.advice));
}

Precision Setup::precision() const { return engine_recipe(recipe_).precision; }

Recipe Setup::recipe_for_engine() const {
  Recipe recipe = engine_recipe(recipe_);
  if (recipe_.lora_rank) recipe.lora.trained_whole = model_.architecture().trained_whole();
  return recipe;
}

DataParallel Setup::make_engine(const Group& group, const Placement& placement) const {
  return {group, model_.architecture().factory(), recipe_for_engine(), placement};
}

std::string Setup::adapter_config() const {
  const Recipe recipe = recipe_for_engine();
  constexpr const char* kTasks[] = {"SEQ_CLS", "CAUSAL_LM", ""};  // in Objective's order
  AdapterConfig config{.lora = recipe.lora,
                       .task = kTasks[static_cast<int>(model_.architecture().objective())]};
  if (facts_.contains("weights_digest")) config.base = recipe_.weights.value_or(*recipe_.model);
  // By their whole names, since PEFT's patterns are not ours.
  config.lora.targets.clear();
  for (const ModelRunner model(model_.architecture().factory(), recipe);
       const ParameterInfo& weight : model.layout()) {
    if (!weight.adapter) continue;
    config.lora.targets.push_back(weight.name.substr(0, weight.name.rfind('.')));
    config.inputs_first = weight.adapter->inputs_first;
  }
  return format_adapter_config(config);
}

ModelSource Setup::original_model() const {
  try {
    ModelSource original(recipe_);
    if (Fact(original.weights_digest()) != facts_.at("weights_digest"))
      reject("those in {} have changed", recipe_.weights.value_or(*recipe_.model));
    if (original.architecture().objective() != Objective::causal_lm)
      original.open_for_training(recipe_);  // for its head
    return original;
  } catch (const InputError& error) {
    reject(
        "cannot resume without the initial weights, since {}; restore them, or name their new place with "
        "`model` or `weights`: {}",
        recipe_.lora_rank ? "a LoRA checkpoint leaves them out" : "there is no checkpoint yet", error.what());
  }
}

void Setup::load_initial_weights(DataParallel& engine) const {
  engine.set_steps(start_step());
  if (!facts_.contains("weights_digest")) return;
  std::optional<std::uint64_t> seed = *recipe_.seed;
  if (recipe_.lora_rank && model_.architecture().trained_whole().empty())
    seed.reset();  // a new head would stay random
  same_model_ ? original_model().load_into(engine, seed) : model_.load_into(engine, seed);
}

Workload Setup::workload(std::int64_t step) const {
  Workload workload{.train = batch_shapes(*loader_, step)};
  if (evaluator_) evaluator_->add_to(workload);
  return workload;
}

Facts deciding(Facts facts) {
  for (const char* name : {"model", "weights", "tokenizer", "data", "text_column", "label_column", "encoding",
                           "classes", "ignore_columns", "ignore_label", "weights_key", "data_reading",
                           "eval_data", "eval_every", "keep_best", "best_metric", "patience"})
    facts.erase(name);
  return facts;
}

Group connect_for(const Hardware& hardware, int micro_batches) {
  GroupOptions options = hardware.group;
  const auto& ratios = hardware.placement.shares.ratios();
  if (options.max_default_cpus == 0)
    options.max_default_cpus = ratios.empty() ? micro_batches : static_cast<int>(ratios.size());
  return lockstep::connect(hardware.devices, options);
}

}  // namespace lockstep::detail
