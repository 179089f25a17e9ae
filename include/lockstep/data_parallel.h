#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "lockstep/data.h"
#include "lockstep/group.h"
#include "lockstep/model.h"
#include "lockstep/placement.h"
#include "lockstep/recipe.h"
#include "lockstep/weights.h"

namespace lockstep {

struct StepResult {
  /// `skipped_overflow` is routine under fp16: the batch is consumed, and the loss scale is halved.
  enum class Outcome : std::uint8_t { updated, no_targets, skipped_non_finite, skipped_overflow, cancelled };

  std::int64_t step = 0;  ///< Counted from 1.
  Outcome outcome = Outcome::updated;
  float loss = 0;       ///< The mean over the batch's targets.
  float grad_norm = 0;  ///< Before clipping.
  double learning_rate = 0;
  std::optional<double> loss_scale{};  ///< Under fp16: this step's factor on the summed loss.
  std::int64_t targets = 0;
  double seconds = 0;
  /// The parts of `seconds`, as the slowest device saw them. The last is the exchange that backward did not
  /// hide.
  double data_wait_seconds = 0, compute_seconds = 0, exchange_seconds = 0;
  std::vector<int> micro_batches;    ///< How many each device took.
  std::vector<double> busy_seconds;  ///< How long each device computed.
  /// Of the matrix products, convolutions and attention of forward and backward, on all devices.
  double product_flops = 0;
};

/// How a classifier did on one class.
struct ClassScore {
  std::string name{};
  std::int64_t labelled = 0, predicted = 0, correct = 0;  ///< Samples.

  /// Empty if the class was never predicted.
  std::optional<double> precision() const { return share_of(predicted); }
  /// Empty if no sample has the class.
  std::optional<double> recall() const { return share_of(labelled); }

 private:
  std::optional<double> share_of(std::int64_t samples) const {
    if (samples == 0) return std::nullopt;
    return static_cast<double>(correct) / static_cast<double>(samples);
  }
};

struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;  ///< Set when the model's loss counts right predictions.
  std::int64_t samples = 0;
  std::int64_t targets = 0;
  /// A run's evaluation adds these: the first for a language model, the others for a classifier.
  std::optional<double> perplexity{}, macro_f1{};
  std::vector<ClassScore> classes{};
};

/// Examples of the batches to come, such as an epoch's first and its short last one.
struct Workload {
  std::vector<Samples> train{}, evaluate{}, predict{};
};

struct CheckpointOptions {
  int keep = 2;                                ///< The newest checkpoints that stay.
  std::map<std::string, std::string> files{};  ///< Names and contents to store in each checkpoint.
  std::vector<std::string> sync_first{};       ///< Files, such as logs, to get to disk before it counts.
  /// Weights and optimizer state up to this size are copied to the host, and written in the background.
  /// Larger ones are written a tensor at a time, while training waits.
  std::size_t snapshot_bytes = std::size_t{1} << 30;
};

/// Trains one model on a group of devices. Use it from one thread at a time. Among several processes, all
/// make the same calls and get the same results, and the first one reads and writes the checkpoints.
class DataParallel {
 public:
  DataParallel(const Group& group, const ModelFactory& model, const Recipe& recipe = {},
               const Placement& placement = {});
  DataParallel(DataParallel&&) noexcept;
  DataParallel& operator=(DataParallel&&) noexcept;
  ~DataParallel();

  /// Works out the memory that `workload` needs, without taking it.
  Plan plan(const Workload& workload);

  /// Takes that memory now, or throws the plan's refusal. Without this, it is taken as new shapes arrive.
  Plan reserve(const Workload& workload);

  /// Forward, backward, exchange and update for one global batch. Once `cancel` is set, from any thread of
  /// any process, no device starts another micro-batch. After that outcome, as after a data set's InputError,
  /// nothing has changed.
  StepResult step(const Samples& batch, const std::stop_token& cancel = {});

  /// Has every device compute the gradient of one micro-batch of `batch`, and throws a DeviceError that names
  /// those whose bits differ from the others'. It changes no weight, and does nothing on one device.
  void cross_check(const Samples& batch);

  /// The batches consumed so far, which is the number of the next batch to ask a loader for.
  std::int64_t steps() const;

  /// The loss over one epoch of `loader`, each sample counted once.
  Evaluation evaluate(const Loader& loader);

  /// `forward` for each sample, in order, as an fp32 host tensor.
  Tensor predict(const Samples& batch);

  /// A host copy of the weights.
  Tensors weights();

  /// The same without the copy: calls `use` in the first process, where `save_safetensors` can then take the
  /// tensors from the devices one at a time. They are valid until it returns. Under LoRA, `model` has the
  /// adapters merged in, and `adapter` has what was trained, under PEFT's names.
  void stream_weights(const std::function<void(const Tensors& model, const Tensors& adapter)>& use);

  /// The `fingerprint` of that model, or under LoRA of that adapter.
  std::string fingerprint();

  /// A host copy of the optimizer's state, named as in a checkpoint.
  Tensors optimizer_tensors();

  /// A host copy of the last step's gradients: the mean over its targets, before clipping. Parameters that it
  /// did not use are left out. Ask before `evaluate`, `predict` or `cross_check`, which may need their
  /// memory.
  Tensors gradients();
  /// Replaces the weights. Names and shapes must all match, but for the prefixes "module." and "_orig_mod.".
  /// Weights with none of LoRA's adapters are its base, and the adapters start anew.
  void load_weights(const Tensors& weights, const std::string& origin = "the weights");
  /// Replaces the optimizer's state, under the same rule for names. A parameter that has none starts afresh.
  void load_optimizer_state(const OptimizerState& state, const std::string& origin = "the optimizer's state");
  /// Sets `steps()`, and with it the place in the schedule and the random draws, to continue training that
  /// began elsewhere.
  void set_steps(std::int64_t steps);

  /// Locks `folder`, checks that it has room, and continues from its newest intact checkpoint if it has one.
  /// Under LoRA a checkpoint leaves the base out, so load that first.
  bool resume_if_present(const std::string& folder, const CheckpointOptions& options = {});

  /// Continues from this one checkpoint, such as "run/checkpoint-500". It locks and writes nothing.
  void load_checkpoint(const std::string& path);

  /// Writes `folder`/checkpoint-<steps>, and returns when it is on disk.
  void save(const std::string& folder, const CheckpointOptions& options = {});

  /// Returns once the state has been copied. A failure is thrown by a later `step`, save or `wait_for_save`.
  void save_in_background(const std::string& folder, const CheckpointOptions& options = {});
  void wait_for_save();

  /// The most memory that each device has held, in bytes, as its allocator measured it.
  std::vector<std::size_t> peak_memory() const;

  /// Records when each device computes and exchanges, up to 100,000 spans a device.
  void start_trace();
  /// What was recorded, as JSON that ui.perfetto.dev opens.
  std::string finish_trace();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
