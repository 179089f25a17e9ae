#pragma once

#include <future>

#include "engine/checkpoint_folder.h"
#include "engine/memory_manager.h"

namespace lockstep::detail {

/// Throws if another process sees a later checkpoint in `folder` than the first one does.
void require_first_has_newest_checkpoint(ProcessGroup& processes, const std::string& folder);

/// An engine's checkpoints: writes a snapshot in the background, or a large state at once, and holds a resume
/// to the recipe and the data that the checkpoint was made with. Only the first process touches the files.
class Checkpointer {
 public:
  Checkpointer(Replicas& replicas, StateTransfer& state, MemoryManager& memory, Facts arithmetic_class)
      : replicas_(replicas), state_(state), memory_(memory), class_(std::move(arithmetic_class)) {}
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  ~Checkpointer();

  /// Returns the checkpoint's step.
  std::optional<std::int64_t> resume(const std::string& folder, const CheckpointOptions& options);
  /// The same from the checkpoint that `read` gives in the first process, if it gives one.
  std::optional<std::int64_t> restore(const std::function<std::optional<Checkpoint>()>& read);

  void start_save(std::int64_t step, const std::string& folder, const CheckpointOptions& options);
  void finish_save();

  /// Throws if a save has failed, or if this is the first batch after a resume and it is of other data.
  void before_step(const Samples& batch);

 private:
  void open(const std::string& folder, const CheckpointOptions& options);
  bool takes_snapshot(const CheckpointOptions& options) const;
  void reserve_snapshot();
  std::function<void()> writer_of(std::int64_t step, const HostState& state,
                                  const CheckpointOptions& options);
  HostState state_of(const Checkpoint& checkpoint);
  void broadcast_state(HostState& state) const;
  void compare_recipes(const Checkpoint& checkpoint) const;

  Replicas& replicas_;
  StateTransfer& state_;
  MemoryManager& memory_;
  const Recipe& recipe_ = replicas_.recipe();
  Facts class_;
  std::shared_ptr<const Facts> order_;
  std::string resumed_from_;  // until the data has been compared
  std::unique_ptr<CheckpointFolder> folder_;
  HostState snapshot_;
  std::future<void> writing_;
};

}  // namespace lockstep::detail
