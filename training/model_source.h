#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "lockstep/training.h"
#include "models/architecture.h"
#include "training/run_folder.h"

namespace lockstep::detail {

/// What `--model`, `--weights` and `--tokenizer` come to.
class ModelSource {
 public:
  /// Which weights are read. With `named`, only the recipe's `weights` are, and the model's own are known to
  /// exist.
  enum class Weights : std::uint8_t { none, named, all };

  explicit ModelSource(const RunRecipe& recipe, Weights weights = Weights::all);
  /// The model of a run that is being resumed, which needs neither its first weights nor their folder.
  explicit ModelSource(const StoredRun& run);

  Architecture& architecture() const { return *architecture_; }
  bool has_weights() const { return !origin_.empty(); }
  const std::string& weights_digest() const { return digest_; }
  void set_cache(std::optional<std::size_t> bytes) { cache_bytes_ = bytes; }
  /// Those of `TorchCheckpoint`, if the recipe takes one over and the file has been read.
  const Facts& torch_settings() const { return torch_settings_; }
  void forget_weights() {
    weights_.clear();
    optimizer_state_.clear();
  }

  /// Loaded, and perhaps downloaded, at its first use.
  const Tokenizer& tokenizer() const;
  /// Those after which the model has no more to say.
  std::set<std::int32_t> end_tokens() const;
  /// How this model reads data under this recipe, as it stands. The options refer to this object.
  DataOptions data_options(const RunRecipe& recipe) const;
  /// Opens the data and fits the model to it: a preset's sizes, and in training its head.
  std::shared_ptr<const Dataset> open_for_training(const RunRecipe& recipe);

  /// Throws, naming the file and the row, unless the model can take these samples.
  void check_fit(const Dataset& data, const std::string& name, bool needs_labels) const;

  /// Loads the weights, and the optimizer's state if it is taken over. With `seed`, a head that they lack
  /// starts anew; without, that is an error.
  void load_into(DataParallel& engine, std::optional<std::uint64_t> seed) const;
  /// The shorter length at which a classifier's tokenizer cuts texts, as that of a run's model does.
  std::optional<std::int64_t> saved_seq_len() const;
  /// Null if it has not been needed and would have to be downloaded.
  const Tokenizer* tokenizer_at_hand() const;
  /// By name, what a text model's folder holds beside its config and its weights.
  std::map<std::string, std::string> text_files(std::int64_t seq_len) const;

 private:
  void read_origin(bool with_optimizer, const std::string& key);
  void add_adapter(const std::string& folder);

  std::unique_ptr<Architecture> architecture_;
  std::string name_, origin_;  // of the model, and of its weights
  std::string folder_;         // of its config
  bool has_given_classes_ = false;
  Tensors weights_;                    // deferred
  std::vector<std::string> left_out_;  // a wrapper's own tensors
  OptimizerState optimizer_state_;
  Facts torch_settings_;
  std::string digest_;
  std::optional<std::size_t> cache_bytes_ = 0;
  std::string tokenizer_source_;
  mutable std::optional<Tokenizer> tokenizer_;
};

/// The options that the recipe alone gives.
DataOptions data_options_of(const RunRecipe& recipe, DataOptions options = {});

/// One line: the task, and the parts and columns that were taken and left out.
std::string describe_reading(const Dataset& data);

/// "bytes", a folder or a hub name.
Tokenizer find_tokenizer(const std::string& source);

}  // namespace lockstep::detail
