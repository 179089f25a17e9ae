#include "training/run_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <ctime>
#include <filesystem>
#include <thread>
#include <utility>

#include "engine/checkpoint_folder.h"
#include "formats/weights/adapter.h"
#include "lockstep/weights.h"
#include "runtime/core/clock.h"
#include "runtime/core/fail.h"
#include "runtime/core/json.h"
#include "runtime/core/log.h"
#include "runtime/core/text.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFinalPrefix = "final-";
constexpr const char* kAdapterFolder = "adapter";
constexpr const char* kTokenizerNames[] = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
                                           "generation_config.json"};

/// Makes runs/<model>-<time>. Runs that start in the same second each get their own.
std::string create_default_folder(std::string model) {
  while (model.ends_with('/')) model.pop_back();
  const std::time_t seconds = std::time(nullptr);
  std::tm local{};
  char stamp[32];
  std::strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime_r(&seconds, &local));
  const std::string base = fmt::format("runs/{}-{}", model.substr(model.rfind('/') + 1, 100), +stamp);
  create_folder("runs");
  std::string path = base;
  for (int copy = 2; ::mkdir(path.c_str(), 0777) != 0 && errno == EEXIST; ++copy)
    path = fmt::format("{}-{}", base, copy);
  return path;
}

std::vector<std::string> names_in_folder(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

bool is_numbered(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) && parse_count(std::string(name.substr(prefix.size())));
}

[[noreturn]] void refuse_folder(const std::string& folder, const std::vector<std::string>& names) {
  reject(
      "{} holds {}, which this run would replace or take for its own; name another `out`. To go on from a "
      "model there, pass its folder as `model`",
      folder, join(names, ", ", 4));
}

/// The shortest text that reads back as the same double. JSON has no NaN.
std::string number(double value) { return std::isfinite(value) ? fmt::format("{}", value) : "null"; }

}  // namespace

void read_metrics(const std::string& path, const std::function<bool(const Facts&, std::uint64_t)>& visit,
                  std::uint64_t offset) {
  if (!path_exists(path)) return;
  const File file(path, File::Mode::read);
  constexpr std::uint64_t kChunk = 1 << 16;
  std::string chunk, line;
  for (const std::uint64_t size = file.size(); offset < size;) {
    chunk.resize(std::min(kChunk, size - offset));
    file.read(offset, chunk.data(), chunk.size());
    for (const char c : chunk) {
      ++offset;
      line += c;
      if (c != '\n') continue;
      Facts facts;
      try {
        facts = facts_from_json(parse_json_object(std::exchange(line, {}), path));
      } catch (const InputError&) {
        continue;
      }
      if (std::holds_alternative<std::int64_t>(facts["step"]) && !visit(facts, offset)) return;
    }
  }
}

std::map<std::int64_t, Facts> read_logged_steps(const std::string& folder) {
  std::map<std::int64_t, Facts> steps;
  read_metrics(folder + "/" + kMetricsName, [&](const Facts& line, std::uint64_t) {
    if (!line.contains("learning_rate")) return true;
    Facts& step = steps[std::get<std::int64_t>(line.at("step"))];
    for (const char* name : {"loss", "grad_norm", "learning_rate"}) {
      if (line.contains(name)) step[name] = line.at(name);
    }
    return true;
  });
  return steps;
}

Facts as_logged(const StepResult& step) {
  return facts_from_json(
      Json::parse(fmt::format(R"({{"loss": {}, "grad_norm": {}, "learning_rate": {}}})", number(step.loss),
                              number(step.grad_norm), number(step.learning_rate))));
}

std::set<std::int64_t> read_evaluated_steps(const std::string& folder, std::int64_t last) {
  std::set<std::int64_t> steps;
  read_metrics(folder + "/" + kMetricsName, [&](const Facts& line, std::uint64_t) {
    const std::int64_t step = std::get<std::int64_t>(line.at("step"));
    if (step <= last && line.contains("eval_loss")) steps.insert(step);
    return step <= last;
  });
  return steps;
}

RunFolder::RunFolder(std::string path, bool resume, std::function<bool(const std::string&)> take_lock)
    : path_(std::move(path)), take_lock_(std::move(take_lock)) {
  if (path_.empty()) return;
  if (path_exists(path_) && !is_folder(path_)) reject("`out` {} is a file; name a folder", path_);
  if (path_exists(file(kManifestName)))
    reject("{} is a checkpoint; `out` names the run's folder, which holds it", path_);
  refuse_others_files();
  if (!holds_run()) return;
  lock();
  if (!resume) reject("{} already holds a run; pass `resume` to continue it, or name another `out`", path_);
}

bool RunFolder::holds_run() const {
  const std::vector<std::int64_t> steps = checkpoint_steps(path_);
  return path_exists(file(kRecipeName)) || std::any_of(steps.begin(), steps.end(), [&](std::int64_t step) {
           return path_exists(checkpoint_path(path_, step) + "/" + kManifestName);
         });
}

void RunFolder::refuse_others_files() const {
  // A run that has been here has checked. Checkpoints alone may have been copied anywhere.
  if (path_exists(file(kMetricsName)) && holds_run()) return;
  if (path_exists(file(kRecipeName)) && read_stored_run(path_)) return;
  std::error_code ignored;
  // With the tokenizer's files that a run does not write, since they would be read as part of its model.
  constexpr std::string_view kNames[] = {kConfigName,
                                         kModelName,
                                         kSummaryName,
                                         "best",
                                         "vocab.txt",
                                         "vocab.json",
                                         "special_tokens_map.json",
                                         "added_tokens.json"};
  std::vector<std::string> names = names_in_folder(path_);
  std::erase_if(names, [&](const std::string& name) {
    if (name == kMetricsName) return fs::file_size(file(kMetricsName), ignored) == 0;
    if (is_numbered(name, "checkpoint-")) return holds_run();
    return !is_numbered(name, kFinalPrefix) &&
           std::find(std::begin(kNames), std::end(kNames), name) == std::end(kNames);
  });
  if (!names.empty()) refuse_folder(path_, names);
}

// A file of its own: the engine takes the checkpoints' lock, and SMB lets nobody read a locked file.
void RunFolder::lock() {
  File& own = lock_.emplace(fs::absolute(file(".run.lock")), File::Mode::append);
  // The child of a supervisor that was just killed has the engine's lock until the kernel has freed its
  // memory.
  const auto engine_lets_go = [&] {
    constexpr double kPatienceSeconds = 20;
    const std::string path = file(kCheckpointLockName);
    for (const double start = now(); path_exists(path) && !File(path, File::Mode::append).try_lock();) {
      if (now() - start > kPatienceSeconds) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return true;
  };
  if (!(take_lock_ ? take_lock_(own.path()) : own.try_lock()) || !engine_lets_go())
    reject("{} is in use by another run; wait for it to end, or name another `out`", path_);
}

void RunFolder::claim(const std::string& model) {
  if (path_.empty()) path_ = create_default_folder(model);
  create_folder(path_);
  lock();
  refuse_others_files();
  if (holds_run()) reject("another run has taken {} meanwhile; name another `out`", path_);
}

void RunFolder::require_own() const { require_own_folder(*lock_); }

void RunFolder::require_no_results() const {
  std::vector<std::string> names = names_in_folder(path_);
  std::erase_if(names, [](const std::string& name) {
    return name != kModelName && name != kSummaryName && !is_numbered(name, kFinalPrefix) &&
           !is_numbered(name, "checkpoint-");
  });
  if (names.empty()) return;
  reject(
      "cannot resume {}: it has no intact checkpoint, and starting again would replace its results ({}). "
      "Restore a checkpoint, or name another `out`; `model` takes a finished run's weights",
      path_, join(names, ", ", 4));
}

void RunFolder::write_text_files(const std::map<std::string, std::string>& files) {
  for (const char* name : kTokenizerNames) {
    if (holds_run() || !path_exists(file(name))) continue;
    const auto own = files.find(name);
    if (own == files.end() || first_bytes_of(file(name), own->second.size() + 1) != own->second)
      refuse_folder(path_, {name});
  }
  for (const auto& [name, contents] : files) {
    if (!path_exists(file(name.c_str()))) replace_file(file(name.c_str()), contents);
  }
}

void RunFolder::require_no_adapter() const {
  if (!path_.empty() && path_exists(file(kAdapterFolder))) refuse_folder(path_, {kAdapterFolder});
}

// The model comes last, since it marks the run as finished.
void RunFolder::write_model(const Tensors& model, const Tensors& adapter,
                            const std::map<std::string, std::string>& files) {
  require_own();
  if (path_exists(file(kModelName))) return;
  if (const std::string folder = file(kAdapterFolder); !adapter.empty()) {
    create_folder(folder);
    replace_file(folder + "/" + kAdapterConfigName, files.at(kAdapterConfigName));
    save_safetensors(folder + "/" + kAdapterName, adapter);
  }
  replace_file(file(kConfigName), files.at(kConfigName));
  save_safetensors(file(kModelName), model);
}

void RunFolder::set_model_aside(std::int64_t steps, const std::map<std::string, std::string>& files,
                                bool with_adapter) {
  const bool has_model = path_exists(file(kModelName)),
             has_adapter = with_adapter && path_exists(file(kAdapterFolder));
  if (!has_model && !has_adapter) return;  // a user may have deleted the merged model, which is large
  std::string kept = fmt::format("{}/{}{}", path_, kFinalPrefix, steps);
  while (path_exists(kept + "/" + kModelName) || (has_adapter && path_exists(kept + "/" + kAdapterFolder)))
    kept += "_";
  create_folder(kept);
  for (const auto& [name, contents] : files) {
    const std::string own = file(name.c_str());  // which its user may have edited
    replace_file(fmt::format("{}/{}", kept, name), path_exists(own) ? read_file(own, UINT32_MAX) : contents);
  }
  if (has_adapter) rename_durably(file(kAdapterFolder), kept + "/" + kAdapterFolder);
  if (has_model) rename_durably(file(kModelName), kept + "/" + kModelName);
  log::info("the run goes on; its earlier final model is now in {}", kept);
}

double RunFolder::rewind(std::int64_t step, bool will_evaluate_here) {
  std::uint64_t kept = 0;
  std::int64_t last_step = 0;
  double elapsed = 0;
  metrics_.emplace(file(kMetricsName), File::Mode::append);
  for (const char* model : {"model.safetensors", "best/model.safetensors",
                            "adapter/adapter_model.safetensors", "best/adapter_model.safetensors"})
    remove_partial_copies(file(model));
  read_metrics(metrics_->path(), [&](const Facts& line, std::uint64_t end) {
    const std::int64_t at = std::get<std::int64_t>(line.at("step"));
    if (at > step || (at == step && will_evaluate_here && line.contains("eval_loss"))) return false;
    if (const auto found = line.find("elapsed");
        found != line.end() && std::holds_alternative<double>(found->second)) {
      elapsed = std::get<double>(found->second);
    }
    last_step = at;
    kept = end;
    return true;
  });
  if (last_step < step)
    log::warn("{} has no intact lines for steps {} to {}; the weights are not affected", metrics_->path(),
              last_step + 1, step);
  metrics_->truncate(kept);
  events_.emplace(path_, metrics_->path());
  return elapsed;
}

// One write a line, so that a kill loses nothing that a checkpoint counts on.
void RunFolder::log_line(const std::string& line) {
  require_own();
  metrics_->write(line);
  events_->write(facts_from_json(Json::parse(line)));
}

void RunFolder::log_step(const StepResult& result, double epoch, std::int64_t samples, double elapsed) {
  constexpr const char* kSkipped[] = {"", R"(, "skipped": "no_targets")", R"(, "skipped": "non_finite")",
                                      R"(, "skipped": "overflow")"};
  std::string more = kSkipped[static_cast<int>(result.outcome)];
  if (result.loss_scale) more += R"(, "loss_scale": )" + number(*result.loss_scale);
  log_line(fmt::format(
      R"({{"step": {}, "epoch": {:.4f}, "loss": {}, "grad_norm": {}, "learning_rate": {}, "samples": {}, "targets": {}{}, )"
      R"("micro_batches": [{}], "seconds": {:.6f}, "data_wait_seconds": {:.6f}, )"
      R"("compute_seconds": {:.6f}, "exchange_seconds": {:.6f}, "elapsed": {:.6f}}})"
      "\n",
      result.step, epoch, number(result.loss), number(result.grad_norm), number(result.learning_rate),
      samples, result.targets, more, join(result.micro_batches, ", ", SIZE_MAX), result.seconds,
      result.data_wait_seconds, result.compute_seconds, result.exchange_seconds, elapsed));
}

void RunFolder::log_evaluation(std::int64_t step, const Evaluation& evaluation) {
  std::string more;
  if (evaluation.perplexity) more = R"(, "eval_perplexity": )" + number(*evaluation.perplexity);
  if (evaluation.macro_f1) more = R"(, "eval_macro_f1": )" + number(*evaluation.macro_f1);
  log_line(fmt::format(R"({{"step": {}, "eval_loss": {}, "eval_accuracy": {}{}, "eval_samples": {}}})"
                       "\n",
                       step, number(evaluation.loss), number(evaluation.accuracy.value_or(NAN)), more,
                       evaluation.samples));
}

}  // namespace lockstep::detail
