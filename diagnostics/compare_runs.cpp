#include "engine/checkpoint_folder.h"
#include "formats/weights/adapter.h"
#include "formats/weights/safetensors.h"
#include "lockstep/diagnostics.h"
#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/text.h"
#include "training/setup.h"

namespace lockstep {

using namespace detail;

namespace {

struct RunRecord {
  StoredRun stored;
  std::map<std::int64_t, Facts> steps;
  std::string weights_path;  // of its last step, or empty
};

RunRecord read_run(const std::string& folder) {
  const auto stored = read_stored_run(folder);
  if (!stored) reject("{} is not a run's folder: it has no {}", folder, kRecipeName);
  RunRecord run{*stored, read_logged_steps(folder), {}};
  if (run.steps.empty()) reject("{}/{} has no step to compare", folder, kMetricsName);
  const std::int64_t last = run.steps.rbegin()->first;
  const bool finished = Fact(last) == stored->recipe.at("steps") && path_exists(folder + "/" + kModelName);
  const bool is_lora = stored->recipe.contains("lora_rank");
  const std::string weights =
      finished && !is_lora ? folder + "/" + kModelName
                           : checkpoint_path(folder, last) + "/" + (is_lora ? kAdapterName : kModelName);
  if (path_exists(weights)) run.weights_path = weights;
  return run;
}

}  // namespace

RunComparison compare_runs(const std::string& first, const std::string& second) {
  const RunRecord a = read_run(first), b = read_run(second);
  RunComparison comparison;
  comparison.recipe_differences = differences(deciding(a.stored.recipe), deciding(b.stored.recipe));
  comparison.class_differences = differences(a.stored.arithmetic_class(), b.stored.arithmetic_class());
  for (const auto& [step, numbers] : a.steps) {
    if (!b.steps.contains(step)) continue;
    ++comparison.steps_compared;
    if (comparison.first_different_step) continue;
    comparison.step_differences = differences(numbers, b.steps.at(step));
    if (!comparison.step_differences.empty()) comparison.first_different_step = step;
  }
  if (a.steps.rbegin()->first == b.steps.rbegin()->first && !a.weights_path.empty() &&
      !b.weights_path.empty()) {
    comparison.same_weights =
        fingerprint(open_safetensors(a.weights_path)) == fingerprint(open_safetensors(b.weights_path));
  }
  return comparison;
}

}  // namespace lockstep
