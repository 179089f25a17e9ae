#include "engine/checkpointer.h"

#include <algorithm>

#include "engine/named_state.h"
#include "engine/replica_check.h"
#include "engine/resume_rules.h"
#include "runtime/core/fail.h"
#include "runtime/core/json.h"
#include "runtime/core/log.h"
#include "runtime/core/storage.h"
#include "runtime/core/text.h"

namespace lockstep::detail {

// Hosts that come back in another order, with no shared disk, must not silently start again.
void require_first_has_newest_checkpoint(ProcessGroup& processes, const std::string& folder) {
  if (processes.count() == 1) return;
  const auto newest = from_bytes<std::int64_t>(processes.all_gather_results("looking for checkpoints", [&] {
    std::vector<std::int64_t> steps =
        is_folder(folder) ? checkpoint_steps(folder) : std::vector<std::int64_t>();
    steps.resize(1, -1);
    return to_bytes<std::int64_t>(steps);
  }));
  const auto holder = static_cast<int>(std::max_element(newest.begin(), newest.end()) - newest.begin());
  if (holder == 0) return;
  reject(
      "{} has {}, which {} lacks, and only that one reads and writes the folder; list {} first among the "
      "hosts, or copy the folder",
      processes.name(holder), checkpoint_path(folder, newest[holder]), processes.name(0),
      processes.host(holder));
}

Checkpointer::~Checkpointer() {
  try {
    finish_save();
  } catch (const std::exception& error) {
    log::warn("the last checkpoint was not saved: {}", error.what());
  }
}

void Checkpointer::open(const std::string& folder, const CheckpointOptions& options) {
  if (options.keep < 1) reject("`keep` must be at least 1, not {}", options.keep);
  finish_save();
  if (!folder_ || !folder_->is_at(folder)) folder_ = std::make_unique<CheckpointFolder>(folder);
}

bool Checkpointer::takes_snapshot(const CheckpointOptions& options) const {
  return float_bytes(replicas_.size().elements * (1 + replicas_.size().moments)) <= options.snapshot_bytes;
}

// Touched now, so that no save meets a page fault, or a host that has no memory left.
void Checkpointer::reserve_snapshot() {
  snapshot_.moments.resize(replicas_.size().moments);
  make_room(replicas_.layout(), snapshot_.weights, /*zeroed=*/true);
  for (auto& moment : snapshot_.moments) make_room(replicas_.layout(), moment, /*zeroed=*/true);
}

void Checkpointer::compare_recipes(const Checkpoint& checkpoint) const {
  if (const auto changes = forbidden_changes(checkpoint.recipe, facts_of(recipe_)); !changes.empty()) {
    reject("cannot resume {}: the recipe has changed\n  {}\nRestore these values, or start in another folder",
           checkpoint.path, join(changes, "\n  "));
  }
  const auto saved_steps = checkpoint.recipe.find("steps");
  if (saved_steps != checkpoint.recipe.end() && saved_steps->second != Fact(recipe_.schedule.total_steps)) {
    log::warn(
        "the schedule is stretched from {} to {} steps: it goes on at a learning rate of {:.3g}, and will "
        "not end in the "
        "weights of a run that had {} steps from its start",
        to_string(saved_steps->second), recipe_.schedule.total_steps, learning_rate(recipe_, checkpoint.step),
        recipe_.schedule.total_steps);
  }
  if (const auto changes = differences(checkpoint.arithmetic_class, class_); !changes.empty()) {
    log::warn(
        "{} comes from another arithmetic class ({}); it loads exactly, but later bits may differ from an "
        "unbroken run's",
        checkpoint.path, join(changes, "; "));
  }
}

HostState Checkpointer::state_of(const Checkpoint& checkpoint) {
  const Layout& layout = replicas_.layout();
  compare_recipes(checkpoint);
  if (checkpoint.arithmetic_class == class_)
    memory_.planner().algorithms().resume(checkpoint.algorithms, checkpoint.path);
  HostState state;
  if (checkpoint.base != state_.base()) {
    reject(
        "cannot resume {}: it adapts a base with the fingerprint {}, but the model's is {}; load that base "
        "first",
        checkpoint.path, checkpoint.base, state_.base());
  }
  state.weights =
      (checkpoint.base.empty() ? match_weights : match_adapter)(layout, checkpoint.weights, checkpoint.path);
  match_optimizer_state(layout, recipe_.optimizer, checkpoint.optimizer, checkpoint.path, state);
  return state;
}

// Each tensor is sent when it is read, which all processes do together.
void Checkpointer::broadcast_state(HostState& state) const {
  const Layout& layout = replicas_.layout();
  ProcessGroup& processes = replicas_.processes();
  state.moments.resize(moment_names(recipe_.optimizer).size());
  state.updates.resize(layout.size());
  const auto broadcast = [&processes](void* bytes, std::size_t count) {
    processes.collective_send(std::vector<HostMessage>{{0, bytes, count}}, Recipients::all);
  };
  broadcast(state.updates.data(), layout.size() * sizeof state.updates[0]);
  const auto share = [&](std::vector<Tensor>& tensors, bool with_frozen) {
    tensors.resize(layout.size());
    for (std::size_t i = 0; i < layout.size(); ++i) {
      if (layout[i].is_frozen() && !with_frozen) continue;
      tensors[i] =
          deferred(DType::f32, layout[i].shape, [broadcast, own = tensors[i], shape = layout[i].shape] {
            Tensor tensor = own.defined() ? host_floats(own) : uninitialized_host_tensor(DType::f32, shape);
            broadcast(data(tensor), byte_size(tensor));
            return tensor;
          });
    }
  };
  share(state.weights, /*with_frozen=*/recipe_.lora.rank == 0);
  for (std::vector<Tensor>& moment : state.moments) share(moment, /*with_frozen=*/false);
}

std::optional<std::int64_t> Checkpointer::resume(const std::string& folder,
                                                 const CheckpointOptions& options) {
  require_first_has_newest_checkpoint(replicas_.processes(), folder);
  return restore([&] {
    open(folder, options);
    const ModelSize& size = replicas_.size();
    const std::int64_t frozen = recipe_.lora.rank > 0 ? 0 : size.frozen_elements;
    folder_->require_room(float_bytes(frozen + size.elements * (1 + size.moments)), options.keep);
    if (takes_snapshot(options)) reserve_snapshot();
    return folder_->load_newest();
  });
}

std::optional<std::int64_t> Checkpointer::restore(const std::function<std::optional<Checkpoint>()>& read) {
  HostState state;
  const Json found = Json::parse(replicas_.processes().broadcast_result("resume_if_present", [&] {
    const std::optional<Checkpoint> checkpoint = read();
    if (!checkpoint) return dump(Json());
    state = state_of(*checkpoint);
    return dump({{"step", checkpoint->step},
                 {"path", checkpoint->path},
                 {"data", facts_to_json(checkpoint->data)},
                 {"loss_scale", facts_to_json(checkpoint->loss_scale)}},
                -1);
  }));
  if (found.is_null()) return std::nullopt;
  const std::string path = found["path"];
  if (auto& scale = replicas_.loss_scale) scale = LossScale(facts_from_json(found["loss_scale"]), path);
  broadcast_state(state);
  state_.set(state);
  order_ = std::make_shared<const Facts>(facts_from_json(found["data"]));
  resumed_from_ = path;
  log::info("resuming from {}", resumed_from_);
  return found["step"].get<std::int64_t>();
}

void Checkpointer::before_step(const Samples& batch) {
  if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    finish_save();
  if (!resumed_from_.empty() && batch.order && !order_->empty()) {
    if (const auto changes = differences(*order_, *batch.order); !changes.empty()) {
      reject("cannot resume {}: the data has changed\n  {}\nRestore it, or start in another folder",
             resumed_from_, join(changes, "\n  "));
    }
  }
  resumed_from_.clear();
  order_ = batch.order;
}

std::function<void()> Checkpointer::writer_of(std::int64_t step, const HostState& state,
                                              const CheckpointOptions& options) {
  const Layout& layout = replicas_.layout();
  const std::optional<LossScale>& scale = replicas_.loss_scale;
  Checkpoint checkpoint{
      .step = step,
      .recipe = facts_of(recipe_),
      .data = order_ ? *order_ : Facts(),
      .arithmetic_class = class_,
      .algorithms = memory_.planner().algorithms().facts(),
      .loss_scale = scale ? scale->facts() : Facts(),
      .base = state_.base(),
      .weights = (recipe_.lora.rank > 0 ? name_adapter : name_weights)(layout, state.weights),
      .optimizer = name_optimizer_state(layout, recipe_.optimizer, state),
      .files = options.files};
  return [folder = folder_.get(), checkpoint = std::move(checkpoint), options] {
    for (const std::string& path : options.sync_first) File(path, File::Mode::append).sync();
    folder->save(checkpoint, options.keep);
  };
}

void Checkpointer::start_save(std::int64_t step, const std::string& folder,
                              const CheckpointOptions& options) {
  ProcessGroup& processes = replicas_.processes();
  processes.run_on_all("save", [&] {
    if (processes.is_first()) open(folder, options);
  });
  require_alike_replicas(replicas_);
  memory_.ensure_reserved();
  if (!takes_snapshot(options))
    return state_.stream([&](const HostState& state) { writer_of(step, state, options)(); });
  state_.get(snapshot_, /*with_optimizer=*/true, Recipients::first);
  if (!processes.is_first()) return;
  const std::function<void()> write = writer_of(step, snapshot_, options);
  try {
    writing_ = std::async(std::launch::async, write);
  } catch (const std::system_error&) {  // without a thread of its own, the save holds up the next step
    (writing_ = std::async(std::launch::deferred, write)).wait();
  }
}

void Checkpointer::finish_save() {
  if (writing_.valid()) writing_.get();
}

}  // namespace lockstep::detail
