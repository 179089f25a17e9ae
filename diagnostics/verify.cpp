#include <algorithm>

#include "collectives/group/device_group.h"
#include "lockstep/diagnostics.h"
#include "runtime/core/fail.h"
#include "runtime/core/scratch_folder.h"
#include "runtime/core/text.h"
#include "training/setup.h"

namespace lockstep {

using namespace detail;

namespace {

struct Trace {
  std::vector<std::pair<float, float>> steps;  // loss and gradient norm
  std::string fingerprint;
};

/// Trains on to step `end`. With a folder, it resumes from there and saves there.
void train_to(std::int64_t end, const Setup& setup, const Group& group, const Placement& placement,
              Trace& trace, const std::string& folder = {}) {
  DataParallel engine = setup.make_engine(group, placement);
  setup.load_initial_weights(engine);
  if (!folder.empty()) engine.resume_if_present(folder);
  while (engine.steps() < end) {
    const StepResult step = engine.step(setup.loader().batch(engine.steps()));
    trace.steps.emplace_back(step.loss, step.grad_norm);
  }
  if (!folder.empty()) engine.save(folder);
  trace.fingerprint = engine.fingerprint();
}

Check compare(const std::string& name, const Trace& expected, const Trace& actual) {
  // As text, so that a skipped step's NaN equals itself.
  const auto show = [](const auto& step) {
    return fmt::format("loss {} and gradient norm {}", step.first, step.second);
  };
  for (std::size_t i = 0; i < expected.steps.size(); ++i) {
    if (show(actual.steps[i]) == show(expected.steps[i])) continue;
    return {name, Check::Status::failed,
            fmt::format("step {} has {}, not {}", i + 1, show(actual.steps[i]), show(expected.steps[i]))};
  }
  return {name, actual.fingerprint == expected.fingerprint ? Check::Status::passed : Check::Status::failed,
          "fingerprint " + actual.fingerprint};
}

std::size_t least_memory(const Setup& setup, const Group& group) {
  std::size_t bytes = 0;
  for (const DeviceMemory& memory :
       setup.make_engine(group, {.memory_limit = 1}).plan(setup.workload(0)).devices)
    bytes = std::max(bytes, memory.total());
  return bytes;
}

}  // namespace

std::vector<Check> verify(const RunRecipe& recipe, const Hardware& hardware) {
  if (this_process().count > 1)
    reject(
        "verify chooses its own placements, so run it without mpirun or srun; to check several processes, "
        "train with and without them and run `launch verify RUN_A RUN_B`");
  // Unless told otherwise, everything that could depend on the placement is switched on.
  RunRecipe hard = recipe;
  hard.data = recipe.data.value_or("synthetic");
  hard.dropout = recipe.dropout.value_or(0.1);
  hard.clip = recipe.clip.value_or(0.1);
  if (!recipe.steps && !recipe.epochs) hard.steps = 6;
  Setup setup(hard, nullptr, hardware);
  const std::int64_t steps = setup.total_steps();

  Group many = setup.connect(hardware, setup.micro_batches());
  const bool on_cpus = many.ranks()->gpus().empty();
  const std::string first = on_cpus ? "cpu:1" : fmt::format("cuda:{}", many.ranks()->gpus()[0]);
  GroupOptions options = hardware.group;
  options.replicas_per_gpu = 1;
  const Group one = connect(first, options);
  const bool as_asked = many.size() > 1;
  if (!as_asked) {  // one device can still stand in for three
    options.replicas_per_gpu = on_cpus ? 1 : 3;
    many = connect(on_cpus ? "cpu:3" : first, options);
  }

  Trace expected;
  train_to(steps, setup, one, {}, expected);
  std::vector<Check> checks{compare("1 device", expected, expected)};
  const auto attempt = [&](const std::string& how, const Placement& placement) {
    Trace trace;
    train_to(steps, setup, many, placement, trace);
    checks.push_back(compare(fmt::format("{} devices{}", many.size(), how), expected, trace));
  };
  attempt("", as_asked ? hardware.placement : Placement());
  std::vector<double> lopsided(many.size(), 1);
  lopsided.back() = 2.5;
  attempt(", uneven shares", {.shares = Shares::fixed(lopsided)});
  attempt(", small buckets", {.bucket_bytes = std::size_t{64} << 10});
  attempt(", least memory", {.memory_limit = least_memory(setup, many)});

  const ScratchFolder folder;
  Trace resumed;
  train_to(steps / 2, setup, many, {}, resumed, folder.path());
  train_to(steps, setup, one, {}, resumed, folder.path());
  checks.push_back(compare(fmt::format("{} devices, resumed on 1", many.size()), expected, resumed));
  return checks;
}

}  // namespace lockstep
