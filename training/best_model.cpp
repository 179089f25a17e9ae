#include "training/best_model.h"

#include <cmath>

#include "formats/weights/adapter.h"
#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/json.h"
#include "runtime/core/log.h"
#include "training/run_folder.h"

namespace lockstep::detail {
namespace {

constexpr const char* kRecordName = "/best.json";
constexpr std::uint64_t kMaxRecordBytes = 4096;

}  // namespace

// The record may be of a step past the checkpoint. The run repeats itself, so it still stands.
BestModelWriter::BestModelWriter(const std::string& run_folder, std::string metric, std::string data_digest,
                                 std::map<std::string, std::string> files)
    : folder_(run_folder + "/best"),
      metric_(std::move(metric)),
      data_digest_(std::move(data_digest)),
      files_(std::move(files)) {
  const std::string path = folder_ + kRecordName;
  if (!path_exists(path)) return;
  Json record = parse_json_object(read_file(path, kMaxRecordBytes), path);
  if (record["metric"] != metric_ || record["data_digest"] != data_digest_ ||
      !record["step"].is_number_integer() || !record["value"].is_number()) {
    reject(
        "{} was chosen by another metric or on other data; pass the `best_metric` and `eval_data` of before, "
        "or move it away",
        folder_);
  }
  best_ = {folder_, record["step"], metric_, record["value"]};
}

double BestModelWriter::value_of(const Evaluation& evaluation) const {
  return metric_ == "loss" ? evaluation.loss
                           : (metric_ == "f1" ? evaluation.macro_f1 : evaluation.accuracy).value_or(NAN);
}

bool BestModelWriter::is_beaten_by(const Evaluation& evaluation) const {
  const double value = value_of(evaluation);
  if (evaluation.targets == 0 || !std::isfinite(value)) return false;
  return !best_ || (metric_ == "loss" ? value < best_->value : value > best_->value);
}

void BestModelWriter::keep(const Tensors& model, const Tensors& adapter, std::int64_t step,
                           const Evaluation& evaluation) {
  const double value = value_of(evaluation);
  // The record comes last, and the checkpoint after that: a run that is killed in between does this again.
  create_folder(folder_);
  for (const auto& [name, contents] : files_) replace_file(folder_ + "/" + name, contents);
  save_safetensors(folder_ + "/" + (adapter.empty() ? kModelName : kAdapterName),
                   adapter.empty() ? model : adapter);
  replace_file(
      folder_ + kRecordName,
      dump({{"step", step}, {"metric", metric_}, {"value", value}, {"data_digest", data_digest_}}) + "\n");
  best_ = {folder_, step, metric_, value};
  log::info("step {} has the best {} so far; its weights are in {}", step, metric_, folder_);
}

}  // namespace lockstep::detail
