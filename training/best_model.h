#pragma once

#include <map>
#include <optional>
#include <string>

#include "lockstep/training.h"

namespace lockstep::detail {

/// The folder `best` of a run: the weights of its best evaluation so far, with all that loading them needs.
class BestModelWriter {
 public:
  /// Takes over what an earlier start kept. `files` go beside the weights.
  BestModelWriter(const std::string& run_folder, std::string metric, std::string data_digest,
                  std::map<std::string, std::string> files);

  /// Of equals, the earliest stays.
  bool is_beaten_by(const Evaluation& evaluation) const;
  /// Under LoRA, it keeps only the adapter.
  void keep(const Tensors& model, const Tensors& adapter, std::int64_t step, const Evaluation& evaluation);
  const std::optional<BestModel>& best() const { return best_; }

 private:
  double value_of(const Evaluation& evaluation) const;

  std::string folder_, metric_, data_digest_;
  std::map<std::string, std::string> files_;
  std::optional<BestModel> best_;
};

}  // namespace lockstep::detail
