#include "lockstep/data_parallel.h"

#include <algorithm>
#include <cmath>

#include "engine/batch_runner.h"
#include "engine/checkpointer.h"
#include "engine/cross_check.h"
#include "engine/named_state.h"
#include "engine/replica_check.h"
#include "lockstep/weights.h"
#include "runtime/core/clock.h"
#include "runtime/core/fail.h"
#include "runtime/core/hash.h"
#include "runtime/core/log.h"
#include "runtime/core/text.h"

namespace lockstep {

using namespace detail;

struct DataParallel::Impl {
  Group group;
  Recipe recipe;
  Replicas replicas;
  StateTransfer state{replicas};
  MemoryManager memory;
  BatchRunner batches{replicas, memory};
  Checkpointer checkpointer;
  std::int64_t steps = 0;
  std::int64_t steps_without_targets = 0;
  std::weak_ptr<const Dataset> digested;
  std::string digest;

  Impl(const Group& on, const ModelFactory& model, const Recipe& with, const Placement& placement)
      : group(on),
        recipe(with),
        replicas(*on.ranks(), model, with, placement),
        memory(replicas, state, model),
        checkpointer(replicas, state, memory, class_of(on, with.precision, placement)) {}

  /// Between unlike devices, the shares decide bits too.
  static Facts class_of(const Group& on, Precision precision, const Placement& placement) {
    Facts facts = on.arithmetic_class(precision);
    if (on.ranks()->mixed(precision))
      facts["shares"] =
          placement.shares.ratios().empty() ? "even" : join(placement.shares.ratios(), ",", SIZE_MAX);
    return facts;
  }

  const std::string& digest_of(const std::shared_ptr<const Dataset>& data) {
    if (data && digested.lock() != data) {
      digest = data->digest();
      digested = data;
    }
    return digest;
  }

  /// So that a process which makes another call than the rest is named, before any of them moves bytes.
  Impl& all_at(std::string_view call) {
    replicas.processes().run_on_all(call, [] {});
    return *this;
  }

  /// What `check` throws in any process, all throw.
  void require_same_batch(const char* call, const Samples& batch, const std::function<void()>& check) {
    if (replicas.processes().count() == 1) check();
    replicas.processes().require_same_on_all("their batches", [&] {
      check();
      Facts facts = batch.order ? *batch.order : Facts{{"digest", digest_of(batch.dataset)}};
      facts["call"] = call;
      facts["indices"] = to_hex(hash(to_bytes<std::int64_t>(batch.indices)));
      if (batch.variation) facts["variation"] = to_hex(*batch.variation);
      return facts;
    });
  }

  BatchJob job_for(Task task, const Samples& batch) {
    constexpr const char* kCalls[] = {"step", "evaluate", "predict"};
    require_same_batch(kCalls[static_cast<int>(task)], batch, [&] {
      if (task == Task::train) checkpointer.before_step(batch);
    });
    return batches.job_for(task, batch);
  }

  std::string describe_non_finite(const BatchJob& job, const StepRecord& record) const {
    const auto samples_of = [&](Range leaves) {
      std::vector<std::int64_t> indices;
      for (std::int64_t leaf = leaves.begin; leaf < leaves.end; ++leaf) {
        for (const std::int64_t index : job.batch->indices(leaf)) indices.push_back(index);
      }
      return join(indices);
    };
    for (int leaf = 0; leaf < job.batch->leaves(); ++leaf) {
      if (std::isfinite(record.losses[leaf])) continue;
      return fmt::format("step {}: the loss is {} on {}, in the micro-batch of samples {}", job.step + 1,
                         std::isnan(record.losses[leaf]) ? "NaN" : "infinite",
                         group.device_name(job.split->owner_of(leaf)), samples_of({leaf, leaf + 1}));
    }
    const std::string culprit =
        record.non_finite_at >= 0
            ? "the gradient of '" + parameter_at(replicas.layout(), record.non_finite_at).name + "'"
            : "the summed loss";
    return fmt::format("step {}: {} is NaN or overflows, in the batch of samples {}", job.step + 1, culprit,
                       samples_of({0, job.batch->leaves()}));
  }
};

DataParallel::DataParallel(const Group& group, const ModelFactory& model, const Recipe& recipe,
                           const Placement& placement) {
  validate(recipe);
  impl_ = std::make_unique<Impl>(group, model, recipe, placement);
}

DataParallel::DataParallel(DataParallel&&) noexcept = default;
DataParallel& DataParallel::operator=(DataParallel&&) noexcept = default;
DataParallel::~DataParallel() = default;

Plan DataParallel::plan(const Workload& workload) {
  return impl_->all_at("plan").memory.plan(workload, /*take_it=*/false);
}
Plan DataParallel::reserve(const Workload& workload) {
  return impl_->all_at("reserve").memory.plan(workload, /*take_it=*/true);
}
std::int64_t DataParallel::steps() const { return impl_->steps; }

StepResult DataParallel::step(const Samples& batch, const std::stop_token& cancel) {
  const double start = now();
  Replicas& replicas = impl_->replicas;
  BatchJob job = impl_->job_for(Task::train, batch);
  job.step = impl_->steps;
  job.cancel = cancel;
  impl_->batches.run(Task::train, job, [job](Replica& replica) { replica.train(job); });

  StepResult result = replicas.report().result;
  const bool speaks = replicas.processes().is_first();
  if (result.outcome == StepResult::Outcome::skipped_overflow && speaks) {
    const double scale = result.loss_scale.value_or(1) / 2;
    if (scale >= 1) {
      log::info("step {}: a gradient overflowed fp16, so the step is skipped and the loss scale falls to {}",
                job.step + 1, scale);
    } else {
      log::warn(
          "{}; the step is skipped, and the loss scale falls to {}. Below 1, small gradients are lost, so if "
          "this "
          "recurs, look for the cause in fp32",
          impl_->describe_non_finite(job, replicas.report().record), scale);
    }
  }
  if (result.outcome == StepResult::Outcome::skipped_non_finite) {
    const std::string what = impl_->describe_non_finite(job, replicas.report().record);
    if (impl_->recipe.on_non_finite == OnNonFinite::stop) {
      const bool is_fp16 = impl_->recipe.precision == Precision::fp16;
      throw NonFiniteError(fmt::format(
          "{}. The weights are still those of step {}; resume with `on_nan` skip, or start anew "
          "with these samples corrected or a lower learning rate{}",
          what, job.step, is_fp16 ? ", or in a precision other than fp16, which ends at 65504" : ""));
    }
    if (speaks) log::warn("{}; the step is skipped", what);
  }
  if (result.outcome == StepResult::Outcome::no_targets && speaks) {
    log::warn("step {}: every label is ignored, so nothing was updated ({} such steps so far)", job.step + 1,
              ++impl_->steps_without_targets);
  }
  result.step = job.step + 1;
  if (result.outcome != StepResult::Outcome::cancelled) ++impl_->steps;
  result.product_flops = job.product_flops;
  result.micro_batches = job.split->counts();
  for (const BatchTimes& times : impl_->batches.times())
    result.busy_seconds.push_back(times.timing.computing);
  result.seconds = now() - start;
  const auto& busy = result.busy_seconds;
  const BatchTimes& slowest =
      impl_->batches.times()[std::max_element(busy.begin(), busy.end()) - busy.begin()];
  const double working = std::min(slowest.timing.computing + slowest.updating, result.seconds);
  result.data_wait_seconds = std::min(slowest.data_wait, working);
  result.compute_seconds = working - result.data_wait_seconds;
  result.exchange_seconds = result.seconds - working;
  return result;
}

void DataParallel::cross_check(const Samples& batch) {
  impl_->require_same_batch("cross_check", batch, [] {});
  detail::cross_check(impl_->replicas, impl_->memory, batch, impl_->steps);
}

Evaluation DataParallel::evaluate(const Loader& loader) {
  Replicas& replicas = impl_->replicas;
  Evaluation evaluation;
  std::optional<std::int64_t> correct = 0;
  for (std::int64_t index = 0; index < loader.batches_per_epoch(); ++index) {
    const BatchJob job = impl_->job_for(Task::evaluate, loader.batch(index));
    impl_->batches.run(Task::evaluate, job, [job](Replica& replica) { replica.evaluate(job); });
    const StepRecord& record = replicas.report().record;
    for (const float loss : record.losses) evaluation.loss += loss;
    evaluation.samples += job.batch->size();
    evaluation.targets += record.targets;
    correct = correct && record.correct ? std::optional(*correct + *record.correct) : std::nullopt;
  }
  if (evaluation.targets == 0) return evaluation;
  evaluation.loss /= static_cast<double>(evaluation.targets);
  if (correct) evaluation.accuracy = static_cast<double>(*correct) / static_cast<double>(evaluation.targets);
  return evaluation;
}

Tensor DataParallel::predict(const Samples& batch) {
  return impl_->batches.predict(impl_->job_for(Task::predict, batch));
}

Tensors DataParallel::weights() {
  HostState state;
  require_alike_replicas(impl_->all_at("weights").replicas);
  impl_->memory.ensure_reserved();
  impl_->state.get(state, /*with_optimizer=*/false);
  const Layout& layout = impl_->replicas.layout();
  for (std::size_t i = 0; i < layout.size(); ++i) {
    if (layout[i].is_frozen())
      state.weights[i] = host_copy(state.weights[i].to_host());  // the caller may write to it
  }
  return name_weights(layout, state.weights);
}

void DataParallel::stream_weights(const std::function<void(const Tensors&, const Tensors&)>& use) {
  require_alike_replicas(impl_->all_at("stream_weights").replicas);
  impl_->memory.ensure_reserved();
  impl_->state.stream([&](const HostState& state) {
    const Layout& layout = impl_->replicas.layout();
    const Lora& lora = impl_->recipe.lora;
    use(name_merged_weights(layout, state.weights, lora),
        lora.rank > 0 ? name_adapter(layout, state.weights) : Tensors());
  });
}

std::string DataParallel::fingerprint() {
  std::string found;
  stream_weights([&](const Tensors& model, const Tensors& adapter) {
    found = lockstep::fingerprint(adapter.empty() ? model : adapter);
  });
  return impl_->replicas.processes().broadcast_result("fingerprint", [&] { return found; });
}

Tensors DataParallel::optimizer_tensors() {
  HostState state;
  impl_->all_at("optimizer_tensors").memory.ensure_reserved();
  impl_->state.get(state, /*with_optimizer=*/true);
  return name_optimizer_state(impl_->replicas.layout(), impl_->recipe.optimizer, state);
}

Tensors DataParallel::gradients() { return impl_->all_at("gradients").state.mean_gradients(); }

void DataParallel::load_weights(const Tensors& weights, const std::string& origin) {
  HostState state;
  const Layout& layout = impl_->replicas.layout();
  ProcessGroup& processes = impl_->replicas.processes();
  Tensors all = weights;
  const auto is_adapter = [](const auto& entry) { return entry.first.ends_with("lora_A.weight"); };
  const bool is_base = std::ranges::none_of(weights, is_adapter);
  for (const ParameterInfo& parameter : layout) {
    if (is_base && parameter.is_in_adapter)
      all.emplace(parameter.name, initial_tensor(parameter, impl_->recipe.seed));
  }
  processes.run_on_all("load_weights", [&] { state.weights = match_weights(layout, all, origin); });
  processes.require_same_on_all("the weights to load", [&] {
    return Facts{{"fingerprint", lockstep::fingerprint(name_weights(layout, state.weights))}};
  });
  impl_->state.set(state);
}

void DataParallel::load_optimizer_state(const OptimizerState& state, const std::string& origin) {
  HostState adopted;
  const Layout& layout = impl_->replicas.layout();
  const Optimizer& optimizer = impl_->recipe.optimizer;
  ProcessGroup& processes = impl_->replicas.processes();
  processes.run_on_all("load_optimizer_state",
                       [&] { adopted = adopt_optimizer_state(layout, optimizer, state, origin); });
  processes.require_same_on_all("the optimizer's state to load", [&] {
    return Facts{{"fingerprint", lockstep::fingerprint(name_optimizer_state(layout, optimizer, adopted))}};
  });
  impl_->state.set(adopted);
}

void DataParallel::set_steps(std::int64_t steps) {
  impl_->replicas.processes().require_same_on_all("the step to go on from", [&] {
    return Facts{{"steps", steps}};
  });
  if (steps < 0) reject("set_steps: the number of steps cannot be {}", steps);
  impl_->steps = steps;
}

bool DataParallel::resume_if_present(const std::string& folder, const CheckpointOptions& options) {
  const std::optional<std::int64_t> step = impl_->checkpointer.resume(folder, options);
  if (step) impl_->steps = *step;
  return step.has_value();
}

void DataParallel::load_checkpoint(const std::string& path) {
  impl_->steps = impl_->checkpointer.restore([&] { return read_checkpoint(path); }).value();
}

void DataParallel::save(const std::string& folder, const CheckpointOptions& options) {
  save_in_background(folder, options);
  wait_for_save();
}

void DataParallel::save_in_background(const std::string& folder, const CheckpointOptions& options) {
  impl_->checkpointer.start_save(impl_->steps, folder, options);
}

void DataParallel::wait_for_save() {
  impl_->replicas.processes().run_on_all("wait_for_save", [&] { impl_->checkpointer.finish_save(); });
}

void DataParallel::start_trace() {
  impl_->all_at("start_trace").replicas.on_each([](Replica& replica) {
    replica.timeline().start_recording();
  });
}

std::string DataParallel::finish_trace() {
  Replicas& replicas = impl_->all_at("finish_trace").replicas;
  std::string own;
  for (const std::vector<Span>& spans :
       replicas.results_of([](Replica& replica) { return replica.timeline().finish_recording(); }))
    own += to_bytes<Span>(spans);
  return format_trace(from_bytes<Span>(replicas.processes().all_gather("finish_trace", std::move(own))),
                      replicas.ranks());
}

std::vector<std::size_t> DataParallel::peak_memory() const {
  const DeviceGroup& ranks = *impl_->group.ranks();
  return ranks.all_gather("peak_memory", [&](int rank) { return ranks.device(rank).peak_bytes(); });
}

}  // namespace lockstep
