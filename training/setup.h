#pragma once

#include <optional>

#include "lockstep/training.h"
#include "training/evaluator.h"
#include "training/model_source.h"
#include "training/run_folder.h"

namespace lockstep::detail {

/// A training recipe with its data read, its model found and every option set. Only an automatic precision
/// waits for `connect`.
class Setup {
 public:
  /// With `stored`, the run is being resumed: what `given` leaves unset comes from there, and what it sets
  /// must agree with it, except that the run may grow longer.
  Setup(const RunRecipe& given, const StoredRun* stored, const Hardware& hardware,
        ModelSource::Weights weights = ModelSource::Weights::all);

  const RunRecipe& recipe() const { return recipe_; }
  const ModelSource& model() const { return model_; }
  const Dataset& data() const { return *data_; }
  const Loader& loader() const { return *loader_; }
  const std::optional<Evaluator>& evaluator() const { return evaluator_; }
  /// The steps between evaluations, or 0 for one at the end alone.
  std::int64_t eval_every() const;
  std::int64_t total_steps() const { return *recipe_.steps; }
  /// The steps that count as done before the run's first.
  std::int64_t start_step() const { return recipe_.start_epoch.value_or(0) * loader_->batches_per_epoch(); }

  /// The options, with the digests of what the paths named.
  const Facts& facts() const { return facts_; }

  int micro_batches() const;
  std::int64_t samples_in(std::int64_t steps) const;

  /// As `connect_for`, and settles the precision for these devices.
  Group connect(const Hardware& hardware, int micro_batches);
  /// The same for devices that are there already.
  void settle_precision(const Group& group);
  Precision precision() const;
  /// On the recipe, for those devices.
  const std::vector<std::string>& advice() const { return advice_; }

  DataParallel make_engine(const Group& group, const Placement& placement) const;
  /// Under LoRA, the text of adapter_config.json.
  std::string adapter_config() const;
  /// With them, the optimizer's state that is taken over, and `start_step`.
  void load_initial_weights(DataParallel& engine) const;
  void forget_initial_weights() { model_.forget_weights(); }

  /// Every shape of batch that is still to come at `step`.
  Workload workload(std::int64_t step) const;

 private:
  Recipe recipe_for_engine() const;
  ModelSource original_model() const;
  void settle_length(const Facts& defaults);
  void settle_start();
  void prepare_evaluation(std::shared_ptr<const Dataset> held_out, const RunRecipe& as_typed);
  void hold_to(const StoredRun& stored) const;

  RunRecipe recipe_;
  bool same_model_;  // as the stored run's, whose config stands in for it
  ModelSource model_;
  std::shared_ptr<const Dataset> data_;
  std::optional<Loader> loader_;
  std::optional<Evaluator> evaluator_;
  Facts facts_;
  std::vector<std::string> advice_;
};

/// The facts that decide the bits: paths may move as long as their digests stay, and evaluation is free.
Facts deciding(Facts facts);

/// "auto" takes no more CPUs than there are micro-batches.
Group connect_for(const Hardware& hardware, int micro_batches);

}  // namespace lockstep::detail
