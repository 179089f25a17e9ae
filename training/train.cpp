#include <utility>

#include "collectives/group/device_group.h"
#include "collectives/group/process_group.h"
#include "engine/cross_check.h"
#include "formats/images/decode.h"
#include "formats/weights/adapter.h"
#include "lockstep/error.h"
#include "runtime/core/clock.h"
#include "runtime/core/fail.h"
#include "runtime/core/log.h"
#include "runtime/core/output_file.h"
#include "runtime/core/text.h"
#include "training/monitor.h"
#include "training/planned_cards.h"
#include "training/restart.h"
#include "training/run_gpus.h"
#include "training/run_recipe.h"
#include "training/run_record.h"
#include "training/validation.h"

namespace lockstep {

using namespace detail;

namespace {

const TrainOptions& checked(const TrainOptions& options) {
  if (options.resume && options.out.empty())
    reject("`resume` needs `out`, the folder of the run to continue");
  if (options.stop_after && *options.stop_after < 0) reject("`stop_after` cannot be {}", *options.stop_after);
  if (options.save_every < 0) reject("`save_every` cannot be {}", options.save_every);
  if (options.check_every && *options.check_every < 0)
    reject("`check_every` cannot be {}", *options.check_every);
  if (this_process().index == 0) trace_file(options.trace).check();
  if (options.keep < 1) reject("`keep` must be at least 1, not {}", options.keep);
  return options;
}

/// A resume that finds no run may start one, as a requeued job needs, but not from a mistyped name.
const StoredRun* run_to_continue(const RunRecord& record, const TrainOptions& options) {
  Facts given = facts_of(options.recipe);
  for (const char* length : {"steps", "epochs"}) given.erase(length);
  if (options.resume && record.stored() == nullptr && given.empty())
    reject("{} holds no run to resume; check the name, or give `model` and `data` to start one there",
           options.out);
  return record.stored();
}

std::string describe_shares(const Shares& shares) {
  return shares.automatic()        ? "auto"
         : shares.ratios().empty() ? "even"
                                   : join(shares.ratios(), ",", SIZE_MAX);
}

/// One start of a run: from its beginning or a checkpoint, to its end or a stop.
class Trainer {
 public:
  Trainer(ProcessGroup& processes, const Attempt& attempt, Position& position)
      : processes_(processes),
        position_(position),
        attempt_(attempt),
        options_(checked(attempt.options())),
        record_(processes, options_),
        folder_(record_.files()),
        setup_(options_.recipe, run_to_continue(record_, options_), options_.hardware),
        group_(connect_once_agreed()),
        engine_(setup_.make_engine(group_, options_.hardware.placement)) {}

  RunSummary run() {
    try {
      return start_and_finish();
    } catch (const DeviceError& error) {
      if (error.cause != DeviceError::Cause::unclear && processes_.count() == 1 && record_.claimed())
        record_.write([&] { forget_gpus(record_.path(), error.suspects); });
      throw;
    }
  }

 private:
  RunSummary start_and_finish() {
    start();
    try {
      loop();
    } catch (const NonFiniteError&) {
      save();  // whose check may show that a faulty card is the cause
      throw;
    } catch (const InputError&) {  // a sample that cannot be read leaves the engine at the step before
      save_if_possible();
      throw;
    }
    return finish();
  }

  Group connect_once_agreed() {
    if (record_.claimed()) position_.folder = record_.path();
    processes_.require_same_on_all("the recipe or the data", [&] {
      Facts facts = deciding(setup_.facts());
      facts.merge(decoders_in(setup_.data().facts()));
      facts.insert({{"eval_every", setup_.eval_every()},
                    {"eval_data_digest", setup_.evaluator() ? setup_.evaluator()->digest() : "none"},
                    {"traces", !options_.trace.empty()},
                    {"check_every", options_.check_every.value_or(-1)},
                    {"patience", setup_.recipe().patience.value_or(0)},
                    {"stop_after", options_.stop_after.value_or(-1)}});
      return facts;
    });
    return setup_.connect(
        record_.claimed() ? within_own_gpus(options_.hardware, record_.path()) : options_.hardware,
        setup_.micro_batches());
  }

  void start() {
    checkpoints_.keep = options_.keep;
    const bool is_new = !record_.claimed();
    if (is_lora()) setup_.load_initial_weights(engine_);  // its checkpoints leave them out
    if (is_new || !engine_.resume_if_present(record_.path(), checkpoints_)) {
      if (!is_new) record_.write([&] { folder_->require_no_results(); });
      if (!is_lora()) setup_.load_initial_weights(engine_);
    }
    setup_.forget_initial_weights();
    first_step_ = engine_.steps();
    plan_ = engine_.reserve(setup_.workload(engine_.steps()));
    if (is_new) {
      if (is_lora())
        processes_.run_on_all("checking the folder", [&] {
          if (folder_ != nullptr) folder_->require_no_adapter();
        });
      record_.claim(*setup_.recipe().model);
      engine_.resume_if_present(record_.path(), checkpoints_);  // for its lock and its check of the disk
    }
    validation_.emplace(setup_, group_, engine_, record_, files_beside_weights(), [this] {
      is_checked_ = false;  // the evaluation came after any check
      check_devices();
    });
    if (folder_ != nullptr) prepare_folder();
    position_ = {record_.path(), engine_.steps()};
  }

  bool is_finished() const {
    return validation_->is_out_of_patience() || engine_.steps() >= setup_.total_steps();
  }

  bool is_lora() const { return setup_.recipe().lora_rank.has_value(); }
  bool is_at_start() const { return engine_.steps() == setup_.start_step(); }

  void prepare_folder() {
    if (record_.stored() != nullptr) account_for_earlier_starts(*record_.stored());
    if (options_.resume && record_.stored() == nullptr)
      log::warn("{} holds no run to resume, so a new one starts, of {} on {}", folder_->path(),
                *setup_.recipe().model, *setup_.recipe().data);
    if (classes_.empty() || (!is_finished() && classes_.rbegin()->second != arithmetic_class()))
      classes_[engine_.steps() + 1] = arithmetic_class();
    write_files();
    remember_gpus(folder_->path(), group_, /*named=*/options_.hardware.devices != "auto");
    elapsed_ = folder_->rewind(is_at_start() ? 0 : engine_.steps(), is_finished());
    const RunRecipe& r = setup_.recipe();
    const bool is_toy =
        r.model == "mlp" || r.model == "cnn" || r.model == "gpt-mini" || r.model == "llama-mini";
    if (!setup_.facts().contains("weights_digest") && !is_toy && is_at_start())
      log::info(
          "the weights start at random; to fine-tune, give `model` a hub name or a folder with weights");
    if (r.take_over == true && is_at_start())
      log::info("taking over {} from {} after {} epochs, at a {} learning rate of {}", *r.optimizer,
                *r.weights, *r.start_epoch, r.schedule == "constant" ? "constant" : "peak", *r.lr);
    log::info("training {} in {}: {} steps in {}, batches of {} in micro-batches of {}, dealt {} to {}",
              setup_.model().architecture().describe(), folder_->path(), setup_.total_steps(), *r.precision,
              *r.batch_size, *r.micro_batch, join(plan_.micro_batches, ","), join(device_names()));
    for (const std::string& advice : setup_.advice()) log::info("{}", advice);
  }

  std::map<std::string, std::string> text_files() const {
    return setup_.model().text_files(setup_.recipe().seq_len.value_or(0));
  }

  /// What stands beside the weights in a model's folder.
  std::map<std::string, std::string> model_files() const {
    auto files = text_files();
    files[kConfigName] = setup_.model().architecture().config();
    return files;
  }

  /// The same in a checkpoint or the best model, which under LoRA hold the adapter alone.
  std::map<std::string, std::string> files_beside_weights() const {
    auto files = model_files();
    if (is_lora()) files[kAdapterConfigName] = setup_.adapter_config();
    return files;
  }

  // The tokenizer before the recipe, since a resume finds it by the recipe.
  void write_files() {
    auto files = files_beside_weights();
    const std::string config = files[kConfigName];
    folder_->write_text_files(text_files());
    files[kRecipeName] = format_stored_run({{}, setup_.facts(), classes_, config});
    replace_file(folder_->file(kRecipeName), files[kRecipeName]);
    checkpoints_.sync_first = {folder_->file(kMetricsName)};
    checkpoints_.files = std::move(files);
  }

  void account_for_earlier_starts(const StoredRun& stored) {
    if (is_at_start())
      log::warn("{} has no checkpoint past step {}, so the run starts from its first step", folder_->path(),
                engine_.steps());
    if (const auto changes =
            differences(decoders_in(stored.arithmetic_class()), decoders_in(setup_.data().facts()));
        !changes.empty())
      log::warn("the image decoders have changed ({}); later bits may differ from an unbroken run's",
                join(changes, "; "));
    classes_ = {stored.arithmetic_classes.begin(),
                stored.arithmetic_classes.upper_bound(is_at_start() ? 0 : engine_.steps())};
    // The model must neither be replaced, nor pass for the final one if the run stops early again.
    const std::int64_t planned = std::get<std::int64_t>(stored.recipe.at("steps"));
    if (!is_finished())
      folder_->set_model_aside(stored.recipe.contains("patience") ? engine_.steps() : planned, model_files(),
                               is_lora());
  }

  void loop() {
    const std::int64_t end = std::min(setup_.total_steps(), options_.stop_after.value_or(INT64_MAX));
    const std::int64_t per_epoch = setup_.loader().batches_per_epoch();
    constexpr std::int64_t kTracedSteps = 100;
    if (validation_->is_overdue()) validation_->evaluate_in_mid_run();
    if (tracing_) engine_.start_trace();
    double origin = now() - elapsed_, last_save = now();
    const auto is_asked_to_stop = [&] { return options_.should_stop && options_.should_stop(); };
    for (bool stops = is_finished() || engine_.steps() >= end || group_.any(is_asked_to_stop()); !stops;) {
      const Samples batch = setup_.loader().batch(engine_.steps());
      is_checked_ = false;
      const StepResult step = engine_.step(batch);
      position_.step = step.step;
      const auto samples = static_cast<std::int64_t>(batch.indices.size());
      elapsed_ = now() - origin;
      // One gather carries a failure to log and both decisions.
      const std::string votes = join(
          processes_.all_gather_results(
              "the end of a step",
              [&] {
                if (folder_ != nullptr)
                  folder_->log_step(step, static_cast<double>(step.step) / static_cast<double>(per_epoch),
                                    samples, elapsed_);
                if (options_.on_step) options_.on_step({step, setup_.total_steps(), per_epoch, samples});
                const bool is_due = options_.save_every > 0
                                        ? step.step % options_.save_every == 0
                                        : now() - last_save >= options_.save_every_seconds;
                return std::string(is_due && processes_.is_first() ? "save " : "") +
                       (step.step >= end || is_asked_to_stop() ? "stop" : "");
              }),
          "", SIZE_MAX);
      stops = votes.find("stop") != std::string::npos;
      monitor_.observe(step);
      has_learnt_ = has_learnt_ || step.outcome == StepResult::Outcome::updated;
      if (step.step == first_step_ + kTracedSteps) write_trace();
      if (validation_->is_due(step.step)) {
        validation_->evaluate_in_mid_run();
        origin = now() - elapsed_;  // it is not training time
        stops = stops || is_finished() || group_.any(is_asked_to_stop());
      }

      const bool saves = votes.starts_with("save") && !stops;
      if (saves || (check_every_ > 0 && step.step % check_every_ == 0)) check_devices();
      if (saves) {
        engine_.save_in_background(record_.path(), checkpoints_);
        last_save = now();
      }
    }
  }

  void write_trace() {
    if (!std::exchange(tracing_, false)) return;
    const std::string trace = engine_.finish_trace();
    record_.write([&] { trace_file(options_.trace).write(trace); });
  }

  // It comes before any weights are written, so nothing that a faulty card computed has to be taken back.
  void check_devices() {
    if (check_every_ == 0 || is_checked_) return;
    try {
      engine_.cross_check(setup_.loader().batch(std::max<std::int64_t>(engine_.steps() - 1, 0)));
    } catch (const InputError& error) {  // data that has just gone must not cost the checkpoint
      log::warn("the devices could not be checked after step {}: {}", engine_.steps(), error.what());
    }
    is_checked_ = true;
  }

  void save() {
    record_.write([] {});  // only in our own folder
    check_devices();
    if (is_at_start() || engine_.steps() > first_step_) engine_.save(record_.path(), checkpoints_);
  }

  void save_if_possible() {
    try {
      save();
      log::info("the run is saved at step {}; continue it with `resume`", engine_.steps());
    } catch (const DeviceError&) {
      throw;
    } catch (const Error& error) {
      log::debug("no checkpoint could be made: {}", error.what());
    }
  }

  // A finished run gets a checkpoint too, so that it can be extended.
  RunSummary finish() {
    monitor_.report();
    save();
    if (!has_learnt_ && first_step_ == setup_.start_step() && is_finished())
      fail(
          "none of the {} steps updated the weights, so no model is saved; the log above says why each was "
          "skipped",
          engine_.steps());
    write_trace();
    RunSummary summary;
    summary.folder = record_.path();
    summary.steps = engine_.steps();
    summary.total_steps = setup_.total_steps();
    summary.finished = is_finished();
    summary.recipe = setup_.facts();
    summary.arithmetic_classes = classes_;
    summary.arithmetic_class = classes_.empty() ? arithmetic_class() : classes_.rbegin()->second;
    summary.placement = placement();
    summary.restarts = attempt_.restarts();
    summary.resume_on = attempt_.devices();
    summary.fingerprint = engine_.fingerprint();
    summary.train_runtime = elapsed_;
    const std::int64_t samples = setup_.samples_in(summary.steps) - setup_.samples_in(setup_.start_step());
    summary.train_samples_per_second = elapsed_ > 0 ? static_cast<double>(samples) / elapsed_ : 0;
    if (summary.finished) {
      engine_.stream_weights([&](const Tensors& model, const Tensors& adapter) {
        folder_->write_model(model, adapter, checkpoints_.files);
      });
    }
    if (summary.finished && setup_.evaluator()) summary.evaluation = validation_->evaluate();
    summary.best = validation_->best();
    summary.skipped_images = std::ssize(skipped_samples(setup_.data(), {0, setup_.data().size()}));
    const std::vector<std::size_t> peaks = engine_.peak_memory();
    for (int rank = 0; rank < group_.size(); ++rank)
      summary.devices.push_back({group_.device_name(rank), peaks[rank], plan_.devices[rank].total()});
    record_.write([&] { replace_file(folder_->file(kSummaryName), to_json(summary) + "\n"); });
    return summary;
  }

  /// The image decoders' versions, if the data needs any.
  static Facts decoders_in(Facts facts) {
    std::erase_if(facts, [](const auto& fact) { return !image_decoder_facts().contains(fact.first); });
    return facts;
  }

  Facts arithmetic_class() const {
    Facts facts = group_.arithmetic_class(setup_.precision());
    facts.merge(decoders_in(setup_.data().facts()));
    return facts;
  }

  std::vector<std::string> device_names() const {
    std::vector<std::string> names(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) names[rank] = group_.device_name(rank);
    return names;
  }

  Facts placement() const {
    const Placement& asked = options_.hardware.placement;
    const bool mixed = group_.ranks()->mixed(setup_.precision());
    return {{"devices", join(device_names(), ",", SIZE_MAX)},
            {"processes", processes_.count()},
            {"mixed_devices", mixed},
            {"shares", mixed ? join(plan_.micro_batches, ",", SIZE_MAX) : describe_shares(asked.shares)},
            {"bucket_size", static_cast<std::int64_t>(asked.bucket_bytes)},
            {"memory_limit", static_cast<std::int64_t>(asked.memory_limit)},
            {"workers", asked.workers < 0 ? Fact("auto") : Fact(std::int64_t{asked.workers})},
            {"recompute", plan_.recomputes},
            {"parked_sums", plan_.parked_sums}};
  }

  ProcessGroup& processes_;
  Position& position_;
  const Attempt& attempt_;
  const TrainOptions& options_;
  RunRecord record_;
  RunFolder* folder_;  // null in all processes but the first
  Setup setup_;
  Group group_;
  DataParallel engine_;
  Monitor monitor_{group_};
  std::int64_t check_every_ =
      options_.check_every.value_or(default_check_interval(setup_.micro_batches(), group_.size()));
  CheckpointOptions checkpoints_;
  std::optional<Validation> validation_;   // once the run has its folder
  std::map<std::int64_t, Facts> classes_;  // by their first steps; empty in all processes but the first
  Plan plan_;
  std::int64_t first_step_ = 0;
  double elapsed_ = 0;
  bool has_learnt_ = false, is_checked_ = true;
  bool tracing_ = !options_.trace.empty();
};

}  // namespace

RunSummary train(const TrainOptions& options) {
  ProcessGroup& processes = join_process_group(options.hardware.group.timeout_seconds);
  return processes.or_leave([&] {
    const Attempt attempt(options);
    Position position;
    try {
      return Trainer(processes, attempt, position).run();
    } catch (const DeviceError& error) {
      throw attempt.failure(error, position);
    }
  });
}

Plan plan_training(const RunRecipe& recipe, const Hardware& hardware) {
  return join_process_group(hardware.group.timeout_seconds).or_leave([&] {
    Setup setup(recipe, nullptr, hardware, ModelSource::Weights::named);
    const std::optional<PlannedCards>& cards = hardware.planned_cards;
    const Group group =
        cards ? connect_planned_cards(*cards, hardware.group) : connect_for(hardware, setup.micro_batches());
    setup.settle_precision(group);
    Plan plan = setup.make_engine(group, hardware.placement).plan(setup.workload(0));
    plan.advice.insert(plan.advice.end(), setup.advice().begin(), setup.advice().end());
    if (cards) plan.advice.push_back(describe_assumptions());
    return plan;
  });
}

}  // namespace lockstep
