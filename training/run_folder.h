#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "lockstep/training.h"
#include "runtime/core/file.h"
#include "training/event_log.h"
#include "training/stored_run.h"

namespace lockstep::detail {

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kMetricsName = "metrics.jsonl";
inline constexpr const char* kSummaryName = "summary.json";
inline constexpr const char* kModelName = "model.safetensors";

/// Calls `visit` with each whole line's scalars and the offset of its end, until it returns false. Damaged
/// lines are passed over, as the last one is after a kill. A missing file has none.
void read_metrics(const std::string& path, const std::function<bool(const Facts&, std::uint64_t)>& visit,
                  std::uint64_t offset = 0);

/// By step, the numbers in a run's metrics that no placement changes.
std::map<std::int64_t, Facts> read_logged_steps(const std::string& folder);
/// The same for a step that has just been taken.
Facts as_logged(const StepResult& step);

/// The steps up to `last` that have an evaluation in a run's metrics.
std::set<std::int64_t> read_evaluated_steps(const std::string& folder, std::int64_t last);

/// The files of a run, locked against other runs. It replaces nothing that a run did not write.
class RunFolder {
 public:
  /// A folder that holds a run is claimed at once. Any other is only checked, and not touched before `claim`,
  /// so bad input leaves nothing.
  RunFolder(std::string path, bool resume, std::function<bool(const std::string&)> take_lock = {});

  bool claimed() const { return lock_.has_value(); }
  /// For a new run. An empty path gets its name now, after the model's.
  void claim(const std::string& model);

  /// Throws if a run that begins at its first step would replace what an earlier start achieved.
  void require_no_results() const;

  /// Writes those that are missing. A new run may find only these very files, as a kill leaves them.
  void write_text_files(const std::map<std::string, std::string>& files);

  /// Throws if a new run's adapter would replace another.
  void require_no_adapter() const;

  /// Writes the final model and any adapter, unless it is there. `files` holds their configs.
  void write_model(const Tensors& model, const Tensors& adapter,
                   const std::map<std::string, std::string>& files);

  /// Moves a final model into final-<steps>. Of the `files` beside it, the folder's own versions go with it.
  void set_model_aside(std::int64_t steps, const std::map<std::string, std::string>& files,
                       bool with_adapter);

  /// Throws if the folder has been deleted or moved.
  void require_own() const;

  const std::string& path() const { return path_; }
  std::string file(const char* name) const { return path_ + "/" + name; }

  /// Drops the metrics of the steps after `step`, which will be run again. Returns the training time up to
  /// it.
  double rewind(std::int64_t step, bool will_evaluate_here);

  void log_step(const StepResult& result, double epoch, std::int64_t samples, double elapsed);
  void log_evaluation(std::int64_t step, const Evaluation& evaluation);

 private:
  bool holds_run() const;
  void refuse_others_files() const;
  void lock();
  void log_line(const std::string& line);

  std::string path_;
  std::function<bool(const std::string&)> take_lock_;
  std::optional<File> lock_, metrics_;
  std::optional<EventLog> events_;
};

}  // namespace lockstep::detail
