#include "launch/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <map>
#include <stdexcept>

namespace launch {
namespace {

using lockstep::RunRecipe;
using Text = const std::string&;

/// The number at the start of `text`, and what follows it.
std::pair<double, std::string> leading_number(Text text, const char* expected) {
  double value = 0;
  const char* const begin = text.data() + (text.starts_with('+') ? 1 : 0);
  const auto [end, error] = std::from_chars(begin, text.data() + text.size(), value);
  if (error != std::errc() || !std::isfinite(value)) throw std::invalid_argument(expected);
  return {value, std::string(end, text.data() + text.size())};
}

double number(Text text, const char* expected = "a number") {
  const auto [value, rest] = leading_number(text, expected);
  if (!rest.empty()) throw std::invalid_argument(expected);
  return value;
}

/// Also 10_000 and 1e4.
std::int64_t whole(std::string text) {
  std::erase(text, '_');
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size()) return value;
  const double real = number(text, "a whole number");
  if (real != std::floor(real) || std::fabs(real) > 0x1p53)
    throw std::invalid_argument("a whole number below 2^63");
  return static_cast<std::int64_t>(real);
}

int small(Text text, int least = 1) {
  const std::int64_t value = whole(text);
  if (value < least || value > 1'000'000)
    throw std::invalid_argument("a whole number from " + std::to_string(least) + " to 1000000");
  return static_cast<int>(value);
}

std::string lower(std::string text) {
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

std::size_t bytes(Text text) {
  constexpr const char* kExpected = "a size such as 65536, 25MiB or 2GB";
  auto [value, unit] = leading_number(text, kExpected);
  std::erase(unit, ' ');
  const std::map<std::string, double> units{
      {"", 1},       {"b", 1},        {"k", 0x1p10},   {"kib", 0x1p10}, {"kb", 1e3},
      {"m", 0x1p20}, {"mib", 0x1p20}, {"mb", 1e6},     {"g", 0x1p30},   {"gib", 0x1p30},
      {"gb", 1e9},   {"t", 0x1p40},   {"tib", 0x1p40}, {"tb", 1e12}};
  const auto found = units.find(lower(unit));
  if (found == units.end() || value * found->second < 1 || value * found->second > 0x1p60)
    throw std::invalid_argument(kExpected);
  return static_cast<std::size_t>(value * found->second);
}

lockstep::Shares shares(Text text) {
  if (lower(text) == "auto") return {};
  if (lower(text) == "even") return lockstep::Shares::even();
  std::vector<double> ratios;
  for (const std::string& part : split_list(text))
    ratios.push_back(number(part, "auto, even, or one number a device such as 2,1,1"));
  return lockstep::Shares::fixed(ratios);
}

void set_cards(Arguments& a, Text text) {
  const std::size_t times = lower(text).find('x');
  const bool has_count = times != std::string::npos;
  const std::size_t memory = bytes(has_count ? text.substr(times + 1) : text);
  if (memory < std::size_t{1} << 30) throw std::invalid_argument("a count and a size such as 4x24GiB");
  a.run.hardware.planned_cards = {has_count ? small(text.substr(0, times)) : 1, memory};
}

void set_betas(Arguments& a, Text text) {
  constexpr const char* kExpected = "two numbers such as 0.9,0.999";
  const auto parts = split_list(text);
  if (parts.size() != 2) throw std::invalid_argument(kExpected);
  a.run.recipe.beta1 = number(parts[0], kExpected);
  a.run.recipe.beta2 = number(parts[1], kExpected);
}

std::string path(Text text) {
  if (text.empty()) throw std::invalid_argument("a name");
  return text;
}

std::string model_of_transformers(Text text) {
  const bool is_preset = text == "gpt2" || text == "gpt2-medium" || text == "gpt2-large" || text == "gpt2-xl";
  return !is_preset ? path(text) : std::filesystem::is_directory(text) ? "./" + text : text + "@main";
}

void set_scheduler_type(Arguments& a, Text text) {
  a.run.recipe.schedule = lower(text) == "constant_with_warmup" ? "constant" : lower(text);
  if (lower(text) == "constant") a.run.recipe.warmup_steps = 0;
}

template <class T, class Parse>
auto recipe(std::optional<T> RunRecipe::*option, Parse parse) {
  return [=](Arguments& a, Text text) { a.run.recipe.*option = parse(text); };
}

auto recipe(std::optional<double> RunRecipe::*option) {
  return recipe(option, [](Text text) { return number(text); });
}

constexpr const char* kOnDevices = "train eval predict generate verify plan doctor bench bench-allreduce";
constexpr const char* kWithModel = "train eval predict verify plan bench";
constexpr const char* kRunningModel = "train eval predict generate verify plan bench";
constexpr const char* kWithData = "train eval predict verify plan bench check-data";
constexpr const char* kWithText = "train eval predict generate verify plan bench check-data";
constexpr const char* kTraining = "train verify plan bench";

FlagGroup placement_flags() {
  return {"Placement (never changes a bit)",
          {
              {"--gpus", "LIST", "GPUs to use: 0,1,2 or 0-3, all, UUID prefixes. A list, never a count",
               kOnDevices, [](Arguments& a, Text v) { a.run.hardware.devices = "cuda:" + v; }},
              {"--cpus", "N", "N CPU devices. With neither flag: the idle GPUs, or else the CPUs", kOnDevices,
               [](Arguments& a, Text v) { a.run.hardware.devices = "cpu:" + std::to_string(small(v)); }},
              {"--cards", "NxSIZE", "Plan for cards that this machine need not have, such as 4x24GiB", "plan",
               set_cards},
              {"--replicas-per-gpu", "N", "Rehearse N devices on each card", kOnDevices,
               [](Arguments& a, Text v) { a.run.hardware.group.replicas_per_gpu = small(v); }},
              {"--shares", "SHARES", "auto (default), even, or one number a device such as 2,1,1", kWithModel,
               [](Arguments& a, Text v) { a.run.hardware.placement.shares = shares(v); }},
              {"--allow-mixed-devices", "", "Accept unlike cards; the placement then does affect the bits",
               kOnDevices, [](Arguments& a, Text) { a.run.hardware.group.allow_mixed_devices = true; }},
              {"--output-device", "D", "Where predict gathers: host (default) or one of the devices",
               "predict eval", [](Arguments& a, Text v) { a.run.hardware.output_device = lower(v); }},
              {"--memory-limit", "SIZE", "The most that a device may hold, such as 2GiB", kRunningModel,
               [](Arguments& a, Text v) { a.run.hardware.placement.memory_limit = bytes(v); }},
              {"--bucket-size", "SIZE", "The unit of exchange (25MiB)", kTraining,
               [](Arguments& a, Text v) { a.run.hardware.placement.bucket_bytes = bytes(v); }},
              {"--workers,--dataloader-num-workers", "N",
               "Threads that read ahead. Default: the CPUs that the devices leave free", kWithModel,
               [](Arguments& a, Text v) { a.run.hardware.placement.workers = small(v, 0); }},
              {"--cache", "SIZE", "Host memory for decoded images; 0 is off (at most 2GiB)", kTraining,
               [](Arguments& a, Text v) { a.run.hardware.cache_bytes = v == "0" ? 0 : bytes(v); }},
              {"--timeout", "SECONDS", "The deadline of any wait, and so of one step (600)", kOnDevices,
               [](Arguments& a, Text v) { a.run.hardware.group.timeout_seconds = number(v); }},
          }};
}

FlagGroup recipe_flags() {
  return {
      "Recipe (the other defaults follow the model: see docs/models.md)",
      {
          {"--model", "NAME",
           "mlp (default), cnn, resnet18/34/50, gpt-mini, llama-mini, gpt2[-medium|-large|-xl], bert-base, "
           "bert-large; a config.json or its folder; or a hub name",
           kWithText, recipe(&RunRecipe::model, path)},
          {"--model-name-or-path", "NAME", "As --model, but gpt2 and its larger sizes are the hub's",
           kWithText, recipe(&RunRecipe::model, model_of_transformers)},
          {"--weights", "FILE", "Initial weights: safetensors, or a PyTorch .pth, .pt or .bin", kRunningModel,
           recipe(&RunRecipe::weights, path)},
          {"--weights-key", "KEY", "Which of the file's models to take, such as state_dict_ema",
           kRunningModel, recipe(&RunRecipe::weights_key, path)},
          {"--take-over", "",
           "Also take the optimizer and the epoch from the PyTorch checkpoint in --weights",
           "train verify plan", [](Arguments& a, Text) { a.run.recipe.take_over = true; }},
          {"--start-epoch", "N", "Count N epochs as finished, in the schedule and the data's order",
           "train verify plan", recipe(&RunRecipe::start_epoch, whole)},
          {"--task", "TASK", "classify, causal-lm or masked-lm. Default: from the model and the data",
           kWithData, recipe(&RunRecipe::task, lower)},
          {"--batch-size", "N", "Samples a step, over all devices", kWithModel,
           recipe(&RunRecipe::batch_size, whole)},
          {"--micro-batch", "N", "Samples that a device computes at once", kWithModel,
           recipe(&RunRecipe::micro_batch, whole)},
          {"--steps,--max-steps", "N", "The run's length in steps", kTraining,
           recipe(&RunRecipe::steps, whole)},
          {"--epochs,--num-train-epochs", "X", "The run's length in epochs", kTraining,
           recipe(&RunRecipe::epochs)},
          {"--optimizer", "NAME", "adamw (default) or sgd", kTraining, recipe(&RunRecipe::optimizer, lower)},
          {"--lr,--learning-rate", "X", "The peak learning rate", kTraining, recipe(&RunRecipe::lr)},
          {"--momentum", "X", "For sgd (0)", kTraining, recipe(&RunRecipe::momentum)},
          {"--betas", "X,Y", "For adamw, such as 0.9,0.999", kTraining, set_betas},
          {"--eps,--adam-epsilon", "X", "For adamw (1e-8)", kTraining, recipe(&RunRecipe::eps)},
          {"--weight-decay", "X", "On tensors of two or more dimensions", kTraining,
           recipe(&RunRecipe::weight_decay)},
          {"--decay-vectors", "", "Decay biases and norms too", kTraining,
           [](Arguments& a, Text) { a.run.recipe.decay_vectors = true; }},
          {"--schedule", "NAME", "constant, linear or cosine", kTraining,
           recipe(&RunRecipe::schedule, lower)},
          {"--warmup-steps", "N", "Steps over which the rate rises from 0", kTraining,
           recipe(&RunRecipe::warmup_steps, whole)},
          {"--lr-scheduler-type", "NAME",
           "As --schedule, but constant never warms up, and constant_with_warmup does", kTraining,
           set_scheduler_type},
          {"--clip,--max-grad-norm", "X", "The largest gradient norm; 0 is off", kTraining,
           recipe(&RunRecipe::clip)},
          {"--precision", "NAME", "auto, portable, fp32, tf32, bf16 or fp16 (auto to train, else fp32)",
           kRunningModel, recipe(&RunRecipe::precision, lower)},
          {"--seed", "N", "For the weights, the data's order and split, dropout and sampling (0)",
           kRunningModel, recipe(&RunRecipe::seed, whole)},
          {"--no-shuffle", "", "Take the samples in the file's order", kWithModel,
           [](Arguments& a, Text) { a.run.recipe.shuffle = false; }},
          {"--dropout", "P", "Overrides the model's rates", kTraining, recipe(&RunRecipe::dropout)},
          {"--freeze", "PATTERNS", "Tensors to leave alone, such as 'conv1,bn1,layer1' or '*,!fc'", kTraining,
           recipe(&RunRecipe::freeze, path)},
          {"--on-nan", "RULE", "At NaN or infinity: stop (default) or skip the step", kTraining,
           recipe(&RunRecipe::on_nan, lower)},
      }};
}

FlagGroup lora_flags() {
  return {
      "LoRA (part of the recipe)",
      {
          {"--lora-rank,--lora-r", "N", "Freeze the model, and train adapters of this rank", kTraining,
           recipe(&RunRecipe::lora_rank, whole)},
          {"--lora-alpha", "X", "The adapters count X / rank times (twice the rank)", kTraining,
           recipe(&RunRecipe::lora_alpha)},
          {"--lora-dropout", "P", "Of the adapters' inputs (0)", kTraining, recipe(&RunRecipe::lora_dropout)},
          {"--lora-targets,--lora-target-modules", "NAMES",
           "The layers to adapt, such as q_proj,v_proj (all-linear)", kTraining,
           recipe(&RunRecipe::lora_targets, path)},
      }};
}

FlagGroup data_flags() {
  return {
      "Data",
      {
          {"--data,--train-file", "PATH",
           "Images, text, a table, arrays, token shards, a folder, fashion-mnist or synthetic", kWithData,
           recipe(&RunRecipe::data, path)},
          {"--tokenizer,--tokenizer-name", "NAME", "A folder, a hub name or bytes. Default: the model's",
           kWithText, recipe(&RunRecipe::tokenizer, path)},
          {"--seq-len,--max-seq-length,--block-size", "N",
           "The most tokens of a sample. Default: the model's limit, or 1024 for Llama and Qwen", kWithText,
           recipe(&RunRecipe::seq_len, whole)},
          {"--text-column", "NAME",
           "By name or number; two with a comma between are a pair, or a prompt and its completion",
           kWithData, recipe(&RunRecipe::text_column, path)},
          {"--label-column", "NAME", "By name or number", kWithData, recipe(&RunRecipe::label_column, path)},
          {"--ignore-columns", "NAMES", "Columns or arrays to leave out, with commas between", kWithData,
           recipe(&RunRecipe::ignore_columns, path)},
          {"--classes", "NAMES", "The classes in their order, with commas between", kWithData,
           recipe(&RunRecipe::classes, path)},
          {"--ignore-label", "LABEL", "The label of rows that have none, such as -", kWithData,
           recipe(&RunRecipe::ignore_label, path)},
          {"--encoding", "NAME", "Of text that is not UTF-8 and has no byte order mark, such as GB18030",
           kWithData, recipe(&RunRecipe::encoding, path)},
          {"--image-size", "N", "The side that image files are resized and cropped to", kWithData,
           recipe(&RunRecipe::image_size, whole)},
          {"--augment", "", "Crop and flip training images at random", kTraining,
           [](Arguments& a, Text) { a.run.recipe.augment = true; }},
          {"--skip-bad-images", "", "Give an image that cannot be decoded no weight, and count it", kWithData,
           [](Arguments& a, Text) { a.run.recipe.skip_bad_images = true; }},
      }};
}

FlagGroup evaluation_flags() {
  return {"Choosing a model",
          {
              {"--eval-data,--validation-file", "PATH", "Default: the test part of --data, if it has one",
               kWithModel, recipe(&RunRecipe::eval_data, path)},
              {"--eval-split", "X", "Hold out this fraction of --data instead, chosen by --seed", kWithModel,
               recipe(&RunRecipe::eval_split)},
              {"--eval-every,--eval-steps", "N", "Evaluate every N steps, and not only at the end", kTraining,
               recipe(&RunRecipe::eval_every, whole)},
              {"--keep-best", "", "Keep the best evaluation's weights in the run's folder best", kTraining,
               [](Arguments& a, Text) { a.run.recipe.keep_best = true; }},
              {"--best-metric", "NAME", "What makes it the best: loss (default), accuracy or f1", kTraining,
               recipe(&RunRecipe::best_metric, lower)},
              {"--patience,--early-stopping-patience", "N",
               "End after N evaluations without a new best; implies --keep-best", kTraining,
               recipe(&RunRecipe::patience, whole)},
          }};
}

FlagGroup generate_flags() {
  return {"Generating",
          {
              {"--prompt", "TEXT", "The text to continue", "generate",
               [](Arguments& a, Text v) { a.generate.prompt = v; }},
              {"--max-new-tokens", "N", "The most tokens to add (100)", "generate",
               [](Arguments& a, Text v) { a.generate.max_new_tokens = whole(v); }},
              {"--temperature", "X", "0 takes the likeliest token (0.8)", "generate",
               [](Arguments& a, Text v) { a.generate.temperature = number(v); }},
              {"--top-k", "N", "Sample among the N likeliest; 0 is all (50)", "generate",
               [](Arguments& a, Text v) { a.generate.top_k = whole(v); }},
              {"--top-p", "X", "And among the fewest of those that have this share of the probability (1)",
               "generate", [](Arguments& a, Text v) { a.generate.top_p = number(v); }},
          }};
}

FlagGroup run_flags() {
  return {
      "The run's folder, and faults",
      {
          {"--out,--output-dir", "FOLDER", "Default runs/<model>-<time>", "train",
           [](Arguments& a, Text v) { a.run.out = path(v); }},
          {"--resume", "", "Continue --out from its newest intact checkpoint, with its own recipe", "train",
           [](Arguments& a, Text) { a.run.resume = true; }},
          {"--stop-after", "N", "Stop at step N with a checkpoint, leaving the schedule as it is", "train",
           [](Arguments& a, Text v) { a.run.stop_after = whole(v); }},
          {"--save-every,--save-steps", "N", "Save every N steps, not every five minutes", "train",
           [](Arguments& a, Text v) { a.run.save_every = whole(v); }},
          {"--keep,--save-total-limit", "N", "The newest checkpoints that stay (2)", "train",
           [](Arguments& a, Text v) { a.run.keep = small(v); }},
          {"--max-restarts", "N", "How often to go on after a card or an exchange fails (3)", "train",
           [](Arguments& a, Text v) { a.run.max_restarts = small(v, 0); }},
          {"--check-every", "N", "Compare the devices' arithmetic every N steps and before saves; 0 is never",
           "train", [](Arguments& a, Text v) { a.run.check_every = whole(v); }},
      }};
}

void set_scaling(Arguments& a, Text text) {
  const std::string kind = lower(text);
  if (kind != "strong" && kind != "weak" && kind != "both")
    throw std::invalid_argument("strong, weak or both");
  a.scaling.strong = kind != "weak";
  a.scaling.weak = kind != "strong";
}

FlagGroup bench_flags() {
  return {
      "Measuring",
      {
          {"--scaling", "KIND", "strong (default): one batch on more devices; weak: a batch each; or both",
           "bench", set_scaling},
          {"--plot", "FILE.svg", "Draw the speed-up and the split of the time", "bench",
           [](Arguments& a, Text v) { a.scaling.plot = path(v); }},
          {"--trace", "FILE", "Write a trace that ui.perfetto.dev opens", "train bench",
           [](Arguments& a, Text v) { a.run.trace = path(v); }},
          {"--csv", "", "Print the rows as CSV", "bench bench-allreduce",
           [](Arguments& a, Text) { a.csv = true; }},
          {"--minbytes,-b", "SIZE", "The first size to sum (4K)", "bench-allreduce",
           [](Arguments& a, Text v) { a.all_reduce.least_bytes = bytes(v); }},
          {"--maxbytes,-e", "SIZE", "The last size to sum (64M)", "bench-allreduce",
           [](Arguments& a, Text v) { a.all_reduce.most_bytes = bytes(v); }},
          {"--stepfactor,-f", "X", "From one size to the next (4)", "bench-allreduce",
           [](Arguments& a, Text v) { a.all_reduce.factor = number(v); }},
          {"--iters,-n", "N", "Timed sums of each size (20)", "bench-allreduce",
           [](Arguments& a, Text v) { a.all_reduce.iterations = small(v); }},
          {"--warmup-iters,-w", "N", "Untimed steps (2) or sums (5) before those", "bench bench-allreduce",
           [](Arguments& a, Text v) { a.scaling.warmup_steps = a.all_reduce.warmup_iterations = whole(v); }},
      }};
}

void set_log_level(Arguments& a, Text text) {
  a.log_level = lower(text) == "warn" ? "warning" : lower(text);
  if (a.log_level != "debug" && a.log_level != "info" && a.log_level != "warning" && a.log_level != "error") {
    throw std::invalid_argument("debug, info, warning or error");
  }
}

void set_interval(Arguments& a, Text text) {
  a.interval = number(text);
  if (a.interval < 0.05 || a.interval > 86400) throw std::invalid_argument("from 0.05 to 86400 seconds");
}

FlagGroup output_flags() {
  return {"Output",
          {
              {"--json", "", "Print the result as one JSON document", "",
               [](Arguments& a, Text) { a.json = true; }},
              {"--log-level", "LEVEL", "debug, info (default), warning or error", "", set_log_level},
              {"--output", "FILE", "Where predict writes: .csv, .jsonl, .json or .safetensors", "predict",
               [](Arguments& a, Text v) { a.output = path(v); }},
              {"--watch", "", "Show the devices again and again, until interrupted", "devices",
               [](Arguments& a, Text) { a.watch = true; }},
              {"--interval", "SECONDS", "Between the views of --watch (1)", "devices", set_interval},
              {"--show", "N", "Have check-data print the first N samples", "check-data",
               [](Arguments& a, Text v) { a.show = whole(v); }},
          }};
}

}  // namespace

std::vector<FlagGroup> flag_groups() {
  return {placement_flags(), recipe_flags(),   lora_flags(),  data_flags(),  evaluation_flags(),
          run_flags(),       generate_flags(), bench_flags(), output_flags()};
}

std::vector<std::string> split_list(const std::string& text) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == ',') {
      parts.emplace_back();
    } else if (c != ' ') {
      parts.back() += c;
    }
  }
  return parts;
}

}  // namespace launch
