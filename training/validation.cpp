#include "training/validation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/core/log.h"

namespace lockstep::detail {

Validation::Validation(const Setup& setup, const Group& group, DataParallel& engine, RunRecord& record,
                       std::map<std::string, std::string> model_files, std::function<void()> before_keeping)
    : setup_(setup),
      group_(group),
      engine_(engine),
      record_(record),
      before_keeping_(std::move(before_keeping)) {
  if (record.files() != nullptr && setup.recipe().keep_best == true) {
    best_.emplace(record.path(), setup.recipe().best_metric.value_or("loss"), setup.evaluator()->digest(),
                  std::move(model_files));
    evaluated_steps_ = read_evaluated_steps(record.path(), engine.steps());
  }
  count_misses();
}

bool Validation::is_due(std::int64_t step) const {
  const std::int64_t every = setup_.eval_every();
  return every > 0 && step % every == 0 && step > setup_.start_step() && step < setup_.total_steps();
}

bool Validation::is_overdue() const {
  return !is_out_of_patience_ && is_due(engine_.steps()) &&
         group_.any(best_ && !evaluated_steps_.contains(engine_.steps()));
}

const Evaluation& Validation::evaluate() {
  const std::int64_t step = engine_.steps();
  if (std::exchange(last_step_, step) == step) return last_;
  last_ = setup_.evaluator()->run(engine_);
  record_.write([&] { record_.files()->log_evaluation(step, last_); });
  if (group_.any(best_ && best_->is_beaten_by(last_))) {
    before_keeping_();
    engine_.stream_weights([&](const Tensors& model, const Tensors& adapter) {
      record_.files()->require_own();
      best_->keep(model, adapter, step, last_);
    });
  }
  return last_;
}

void Validation::evaluate_in_mid_run() {
  const Evaluation& result = evaluate();
  std::string line = fmt::format("step {}: evaluation loss {:.4f}, accuracy {:.2f}%", engine_.steps(),
                                 result.loss, 100 * result.accuracy.value_or(NAN));
  if (setup_.recipe().best_metric == "f1") line += fmt::format(", f1 {:.4f}", result.macro_f1.value_or(NAN));
  if (const std::optional<BestModel> kept = best(); kept && kept->step < engine_.steps())
    line += fmt::format("; the best {} is {:.4f}, at step {}", kept->metric, kept->value, kept->step);
  log::info("{}", line);
  evaluated_steps_.insert(engine_.steps());
  count_misses();
}

void Validation::count_misses() {
  const std::int64_t patience = setup_.recipe().patience.value_or(0);
  if (patience == 0 || engine_.steps() >= setup_.total_steps()) return;
  const std::optional<BestModel> kept = best();
  const auto is_miss = [&](std::int64_t step) { return kept && step > kept->step && is_due(step); };
  is_out_of_patience_ = group_.any(std::ranges::count_if(evaluated_steps_, is_miss) >= patience);
  if (is_out_of_patience_ && kept)
    log::info("the {} has not improved since step {}, so `patience` {} ends the run at step {}", kept->metric,
              kept->step, patience, engine_.steps());
}

}  // namespace lockstep::detail
