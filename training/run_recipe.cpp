#include "training/run_recipe.h"

#include <algorithm>
#include <set>

#include "runtime/core/fail.h"
#include "runtime/core/text.h"

namespace lockstep::detail {
namespace {

template <class R, class Visit>
void for_each_option(R& r, const Visit& visit) {
  visit("model", r.model);
  visit("weights", r.weights);
  visit("data", r.data);
  visit("eval_data", r.eval_data);
  visit("batch_size", r.batch_size);
  visit("micro_batch", r.micro_batch);
  visit("steps", r.steps);
  visit("epochs", r.epochs);
  visit("optimizer", r.optimizer);
  visit("lr", r.lr);
  visit("momentum", r.momentum);
  visit("beta1", r.beta1);
  visit("beta2", r.beta2);
  visit("eps", r.eps);
  visit("weight_decay", r.weight_decay);
  visit("schedule", r.schedule);
  visit("warmup_steps", r.warmup_steps);
  visit("clip", r.clip);
  visit("dropout", r.dropout);
  visit("task", r.task);
  visit("precision", r.precision);
  visit("on_nan", r.on_nan);
  visit("seed", r.seed);
  visit("shuffle", r.shuffle);
  visit("tokenizer", r.tokenizer);
  visit("text_column", r.text_column);
  visit("label_column", r.label_column);
  visit("encoding", r.encoding);
  visit("seq_len", r.seq_len);
  visit("eval_split", r.eval_split);
  visit("image_size", r.image_size);
  visit("augment", r.augment);
  visit("skip_bad_images", r.skip_bad_images);
  visit("freeze", r.freeze);
  visit("eval_every", r.eval_every);
  visit("keep_best", r.keep_best);
  visit("best_metric", r.best_metric);
  visit("patience", r.patience);
  visit("take_over", r.take_over);
  visit("start_epoch", r.start_epoch);
  visit("decay_vectors", r.decay_vectors);
  visit("classes", r.classes);
  visit("ignore_columns", r.ignore_columns);
  visit("ignore_label", r.ignore_label);
  visit("weights_key", r.weights_key);
  visit("lora_rank", r.lora_rank);
  visit("lora_alpha", r.lora_alpha);
  visit("lora_dropout", r.lora_dropout);
  visit("lora_targets", r.lora_targets);
}

constexpr const char* kAllLinear = "all-linear";  // as PEFT says it

// Each in its enum's order.
const std::vector<std::string_view> kSchedules = {"constant", "linear", "cosine"},
                                    kPrecisions = {"fp32", "tf32", "bf16", "fp16", "portable"},
                                    kTasks = {"classify", "causal-lm", "masked-lm"};

template <class Enum>
Enum choice_of(const std::vector<std::string_view>& names, const std::string& name) {
  return static_cast<Enum>(std::find(names.begin(), names.end(), name) - names.begin());
}

void require_one_of(const char* option, const std::optional<std::string>& value,
                    const std::vector<std::string_view>& choices) {
  if (value && std::find(choices.begin(), choices.end(), *value) == choices.end()) {
    reject("`{}` {} is not available; choose from: {}", option, quote(*value), join(choices));
  }
}

void require_at_least(const char* option, const std::optional<std::int64_t>& value, std::int64_t least) {
  if (value && *value < least) reject("`{}` must be at least {}, not {}", option, least, *value);
}

}  // namespace

Facts facts_of(const RunRecipe& recipe) {
  Facts facts;
  for_each_option(recipe, [&](const char* name, const auto& option) {
    if (option) facts[name] = *option;
  });
  return facts;
}

void fill_from(RunRecipe& recipe, const Facts& facts) {
  for_each_option(recipe, [&]<class T>(const char* name, std::optional<T>& option) {
    const auto found = facts.find(name);
    if (option || found == facts.end()) return;
    if (const auto* value = std::get_if<T>(&found->second)) option = *value;
    if constexpr (std::is_same_v<T, double>) {
      if (const auto* whole = std::get_if<std::int64_t>(&found->second)) option = static_cast<double>(*whole);
    }
    if (!option)
      reject("the stored recipe's {} is {}, which is of the wrong type; restore recipe.json", name,
             quote(to_string(found->second)));
  });
}

void check_choices(const RunRecipe& recipe) {
  require_one_of("optimizer", recipe.optimizer, {"adamw", "sgd"});
  require_one_of("schedule", recipe.schedule, kSchedules);
  require_one_of("task", recipe.task, kTasks);
  std::vector<std::string_view> precisions{"auto"};
  precisions.insert(precisions.end(), kPrecisions.begin(), kPrecisions.end());
  require_one_of("precision", recipe.precision, precisions);
  require_one_of("best_metric", recipe.best_metric, {"loss", "accuracy", "f1"});
  require_one_of("on_nan", recipe.on_nan, {"stop", "skip"});
  require_at_least("batch_size", recipe.batch_size, 1);
  require_at_least("micro_batch", recipe.micro_batch, 1);
  require_at_least("steps", recipe.steps, 1);
  require_at_least("warmup_steps", recipe.warmup_steps, 0);
  require_at_least("seed", recipe.seed, 0);
  require_at_least("seq_len", recipe.seq_len, 2);
  require_at_least("image_size", recipe.image_size, 1);
  require_at_least("eval_every", recipe.eval_every, 0);
  require_at_least("patience", recipe.patience, 0);
  require_at_least("start_epoch", recipe.start_epoch, 0);
  require_at_least("lora_rank", recipe.lora_rank, 1);
  if (!recipe.lora_rank && (recipe.lora_alpha || recipe.lora_dropout || recipe.lora_targets))
    reject("`lora_alpha`, `lora_dropout` and `lora_targets` need `lora_rank`, such as 16");
  if (recipe.lora_alpha && !(*recipe.lora_alpha > 0))
    reject("`lora_alpha` must be above 0, not {}", *recipe.lora_alpha);
  if (recipe.lora_rank && recipe.take_over == true)
    reject("`take_over` continues an optimizer that has no state for LoRA's adapters; leave it out");
  if (recipe.take_over == true && !recipe.weights)
    reject("`take_over` needs `weights`, the PyTorch checkpoint to continue");
  if (recipe.classes) {
    const std::vector<std::string> names = split(*recipe.classes, ',');
    if (const std::set distinct(names.begin(), names.end());
        distinct.size() < std::max<std::size_t>(names.size(), 2) || distinct.contains(""))
      reject("`classes` needs two names or more, all different, with commas between them, not {}",
             quote(*recipe.classes));
  }
  if (recipe.eval_split && !(*recipe.eval_split > 0 && *recipe.eval_split < 1))
    reject("`eval_split` is the fraction to hold out, above 0 and below 1, not {}", *recipe.eval_split);
  if (recipe.best_metric && recipe.keep_best != true)
    reject("`best_metric` belongs to `keep_best` and `patience`; add one");
  if (recipe.eval_split && recipe.eval_data)
    reject("`eval_split` and `eval_data` both name the data to evaluate; give one");
  if (recipe.steps && recipe.epochs)
    reject("`steps` {} and `epochs` {} both set the run's length; give one", *recipe.steps, *recipe.epochs);
  if (recipe.epochs && !(*recipe.epochs > 0 && *recipe.epochs <= 1e9))
    reject("`epochs` must be above 0 and at most 1e9, not {}", *recipe.epochs);
  if (recipe.dropout && !(*recipe.dropout >= 0 && *recipe.dropout < 1))
    reject("`dropout` must be at least 0 and below 1, not {}", *recipe.dropout);
  const bool is_sgd = recipe.optimizer == "sgd";
  if (!is_sgd && recipe.momentum)
    reject("`momentum` belongs to `optimizer` sgd; AdamW takes `beta1` and `beta2`");
  if (is_sgd && (recipe.beta1 || recipe.beta2 || recipe.eps))
    reject("`beta1` and `beta2` and `eps` belong to `optimizer` adamw; SGD takes `momentum`");
}

void fill_defaults(RunRecipe& recipe, Facts of_model) {
  const auto usual_micro_batch = std::get<std::int64_t>(of_model.extract("micro_batch").mapped());
  const auto least_micro_batch =
      std::get<std::int64_t>(of_model.emplace("least_micro_batch", std::int64_t{1}).first->second);
  if (recipe.steps) of_model.erase("epochs");
  if (recipe.lora_rank) {
    of_model["lr"] = 2e-4;
    of_model.insert({{"lora_alpha", 2 * static_cast<double>(*recipe.lora_rank)},
                     {"lora_dropout", 0.0},
                     {"lora_targets", kAllLinear}});
  }
  if (recipe.optimizer == "sgd") {
    for (const char* name : {"lr", "beta2", "weight_decay"}) of_model.erase(name);
    of_model.insert({{"lr", 0.1}, {"momentum", Sgd().momentum}, {"weight_decay", Sgd().weight_decay}});
  } else {
    const AdamW adam;
    of_model.insert({{"beta1", adam.beta1},
                     {"beta2", adam.beta2},
                     {"eps", adam.eps},
                     {"weight_decay", adam.weight_decay}});
  }
  of_model.insert({{"model", "mlp"},
                   {"optimizer", "adamw"},
                   {"schedule", "cosine"},
                   {"clip", 0.0},
                   {"precision", "fp32"},
                   {"on_nan", "stop"},
                   {"seed", 0},
                   {"shuffle", true}});
  fill_from(recipe, of_model);
  // A small batch still gets four micro-batches, so that it can be spread.
  const std::int64_t least = std::min(least_micro_batch, *recipe.batch_size);
  fill_from(recipe, {{"micro_batch", std::clamp(*recipe.batch_size / 4, least, usual_micro_batch)}});
}

Objective objective_named(const std::string& task) { return choice_of<Objective>(kTasks, task); }

std::string name_of(Objective objective) { return std::string(kTasks[static_cast<int>(objective)]); }

Recipe engine_recipe(const RunRecipe& r) {
  Recipe recipe{
      .seed = static_cast<std::uint64_t>(*r.seed),
      .micro_batch = *r.micro_batch,
      .optimizer = r.optimizer == "sgd"
                       ? Optimizer(Sgd{*r.lr, *r.momentum, *r.weight_decay})
                       : Optimizer(AdamW{*r.lr, *r.beta1, *r.beta2, *r.eps, *r.weight_decay}),
      .schedule = {choice_of<Schedule::Kind>(kSchedules, *r.schedule), r.warmup_steps.value_or(0),
                   r.steps.value_or(1)},
      .clip = *r.clip,
      .on_non_finite = r.on_nan == "skip" ? OnNonFinite::skip : OnNonFinite::stop,
      .precision = r.precision == "auto" ? Precision::fp32 : choice_of<Precision>(kPrecisions, *r.precision),
      .freeze = r.freeze ? split(*r.freeze, ',') : std::vector<std::string>()};
  if (r.decay_vectors == true) recipe.groups.push_back({.pattern = "*", .weight_decay = r.weight_decay});
  if (r.lora_rank) recipe.lora = {*r.lora_rank, *r.lora_alpha, *r.lora_dropout};
  if (r.lora_rank && r.lora_targets != kAllLinear) recipe.lora.targets = split(*r.lora_targets, ',');
  return recipe;
}

void require_data(const RunRecipe& recipe) {
  if (!recipe.data) reject("`model` {} needs `data`: a file, a folder, or synthetic", *recipe.model);
}

}  // namespace lockstep::detail
