#include "engine/checkpoint_folder.h"
#include "formats/weights/safetensors.h"
#include "lockstep/diagnostics.h"
#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/log.h"
#include "runtime/core/text.h"
#include "training/setup.h"

namespace lockstep {

using namespace detail;

namespace {

Check compare_tensors(const std::string& name, const Tensors& replayed, const Tensors& stored) {
  for (const auto& [key, tensor] : replayed) {
    if (!stored.contains(key) || fingerprint({{key, tensor}}) != fingerprint({{key, stored.at(key)}}))
      return {name, Check::Status::failed, "the first tensor that differs is " + quote(key)};
  }
  return {name, Check::Status::passed, "fingerprint " + fingerprint(replayed)};
}

/// Trains on to step `end`, or to the first step that differs from its line in the run's metrics.
Check compare_steps(DataParallel& engine, const Loader& loader, std::int64_t end, const std::string& folder) {
  const std::map<std::int64_t, Facts> logged = read_logged_steps(folder);
  const std::string name = fmt::format("steps {} to {}", engine.steps() + 1, end);
  std::int64_t compared = 0;
  while (engine.steps() < end) {
    const StepResult step = engine.step(loader.batch(engine.steps()));
    if (!logged.contains(step.step)) continue;
    ++compared;
    const Facts now = as_logged(step), &then = logged.at(step.step);
    if (then.at("learning_rate") != now.at("learning_rate")) {
      reject(
          "{} cannot be replayed: step {} had another learning rate than its recipe gives. The run was "
          "extended "
          "since, and the checkpoint of that moment is gone; a `keep` of 2 or more avoids that",
          folder, step.step);
    }
    if (const auto changes = differences(then, now); !changes.empty())
      return {name, Check::Status::failed,
              fmt::format("step {} differs: {}", step.step, join(changes, "; "))};
  }
  if (compared == 0) return {name, Check::Status::skipped, fmt::format("{} has none of them", kMetricsName)};
  return {name, Check::Status::passed,
          fmt::format("the loss and the gradient norm are the same in {} of them", compared)};
}

Check compare_final_model(const std::string& folder, std::int64_t step, const Tensors& weights) {
  const std::string name = "the final model", path = folder + "/" + kModelName;
  if (!path_exists(path)) return {name, Check::Status::skipped, "the run has none"};
  if (const auto logged = read_logged_steps(folder); !logged.empty() && logged.rbegin()->first > step)
    return {name, Check::Status::skipped, "it is later than the newest checkpoint"};
  try {
    return compare_tensors(name, weights, open_safetensors(path));
  } catch (const InputError& error) {
    return {name, Check::Status::failed, fmt::format("it is damaged: {}", error.what())};
  }
}

}  // namespace

std::vector<Check> replay(const std::string& folder, const RunRecipe& paths, const Hardware& hardware) {
  if (this_process().count > 1) reject("a run is replayed by one process, so leave mpirun or srun out");
  if (!is_folder(folder)) reject("there is no folder {}; name a run's folder", folder);
  if (paths.steps || paths.epochs)
    reject("a replay has the run's own length; leave `steps` and `epochs` out");
  const std::vector<std::int64_t> steps = checkpoint_steps(folder);
  if (steps.empty() || steps[0] == 0)
    reject("{} holds no checkpoint to compare with; name a run's folder", folder);
  const std::string newer = checkpoint_path(folder, steps[0]);
  const Checkpoint target = read_checkpoint(newer);
  // The checkpoint's copy of the recipe, since the run may have been extended after it.
  const std::optional<StoredRun> stored = read_stored_run(newer);
  if (!stored) reject("{} has no {}; only a run of `launch train` can be replayed", newer, kRecipeName);

  Setup setup(paths, &*stored, hardware);
  const Group group = setup.connect(hardware, setup.micro_batches());
  DataParallel engine = setup.make_engine(group, hardware.placement);
  if (steps.size() == 1 || setup.recipe().lora_rank) setup.load_initial_weights(engine);
  if (steps.size() > 1) engine.load_checkpoint(checkpoint_path(folder, steps[1]));
  setup.forget_initial_weights();
  engine.reserve({.train = setup.workload(engine.steps()).train});
  log::info("replaying {} steps, up to {}", target.step - engine.steps(), newer);

  std::vector<Check> checks{compare_steps(engine, setup.loader(), target.step, folder)};
  if (all_passed(checks)) {
    engine.stream_weights([&](const Tensors& model, const Tensors& adapter) {
      checks.push_back(
          compare_tensors("the weights of " + newer, adapter.empty() ? model : adapter, target.weights));
      checks.push_back(compare_final_model(folder, target.step, model));
    });
    checks.insert(checks.end() - 1,
                  compare_tensors("its optimizer's state", engine.optimizer_tensors(), target.optimizer));
  }
  if (const auto changes = differences(target.arithmetic_class, group.arithmetic_class(setup.precision()));
      !all_passed(checks) && !changes.empty()) {
    checks.push_back({"the arithmetic class", Check::Status::failed,
                      fmt::format("these devices are not like the run's ({}), so the replay proves nothing",
                                  join(changes, "; "))});
  }
  return checks;
}

}  // namespace lockstep
