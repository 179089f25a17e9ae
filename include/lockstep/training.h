#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/data_parallel.h"
#include "lockstep/error.h"

// Whole runs of the built-in models, as `launch` does them. docs/command-line.md explains each option.
namespace lockstep {

/// What is left unset comes from the run that is being resumed, or else from the model's defaults.
struct RunRecipe {
  std::optional<std::string> model{}, weights{}, data{}, eval_data{};
  std::optional<std::int64_t> batch_size{}, micro_batch{}, steps{};
  std::optional<double> epochs{};
  std::optional<std::string> optimizer{};
  std::optional<double> lr{}, momentum{}, beta1{}, beta2{}, eps{}, weight_decay{};
  std::optional<std::string> schedule{};
  std::optional<std::int64_t> warmup_steps{};
  std::optional<double> clip{}, dropout{};
  std::optional<std::string> task{}, precision{}, on_nan{};
  std::optional<std::int64_t> seed{};
  std::optional<bool> shuffle{};
  std::optional<std::string> tokenizer{}, text_column{}, label_column{}, encoding{};
  std::optional<std::int64_t> seq_len{};
  std::optional<double> eval_split{};
  std::optional<std::int64_t> image_size{};
  std::optional<bool> augment{}, skip_bad_images{};
  std::optional<std::string> freeze{};  ///< `Recipe::freeze`, with commas between the patterns.
  // These change no weight, so a resume may change them.
  std::optional<std::int64_t> eval_every{};
  std::optional<bool> keep_best{};
  std::optional<std::string> best_metric{};
  // These continue a PyTorch run, and are part of the recipe.
  std::optional<bool> take_over{};  ///< The optimizer and the epoch of the checkpoint that `weights` names.
  std::optional<std::int64_t> start_epoch{};  ///< The epochs that count as finished.
  std::optional<bool> decay_vectors{};        ///< Whether biases and norms decay too.
  // These settle what a file leaves open. The first two are lists, with commas between the names.
  std::optional<std::string> classes{}, ignore_columns{}, ignore_label{}, weights_key{};
  /// Ends the run after this many evaluations without a new best. It implies `keep_best`, and 0 is off.
  std::optional<std::int64_t> patience{};
  // `Recipe::lora`. The rank turns it on, and the targets have commas between them.
  std::optional<std::int64_t> lora_rank{};
  std::optional<double> lora_alpha{}, lora_dropout{};
  std::optional<std::string> lora_targets{};
};

/// Like cards with bf16, which this machine need not have.
struct PlannedCards {
  int count = 1;
  std::size_t memory = 0;  ///< Of each, in bytes.
};

/// Where a run happens.
struct Hardware {
  std::string devices = "auto";  ///< As `connect` takes it.
  GroupOptions group{};
  Placement placement{};
  std::string output_device = "host";  ///< Or a device, by its number or name, unless `placement` names one.
  /// For decoded images. Unset, it is an eighth of the free memory, and at most 2 GiB.
  std::optional<std::size_t> cache_bytes{};
  std::optional<PlannedCards> planned_cards{};  ///< For `plan_training`, in place of `devices`.
};

struct TrainProgress {
  const StepResult& step;
  std::int64_t total_steps, steps_per_epoch, samples;
};

struct TrainOptions {
  RunRecipe recipe{};
  Hardware hardware{};
  std::string out{};  ///< The run's folder. Empty is runs/<model>-<time>.
  bool resume = false;
  std::optional<std::int64_t> stop_after{};
  std::int64_t save_every = 0;  ///< In steps. 0 leaves it to the clock.
  double save_every_seconds = 300;
  int keep = 2;
  std::function<void(const TrainProgress&)> on_step{};
  std::string trace{};  ///< A file for `DataParallel::finish_trace`, of the first 100 steps of this call.
  std::function<bool()>
      should_stop{};  ///< Asked between steps. True, in any process, saves a checkpoint and returns.
  /// The steps between calls of `DataParallel::cross_check`, which also comes before any weights are written.
  /// 0 turns it off, and unset is rare enough to cost under 1%.
  std::optional<std::int64_t> check_every{};

  // For a program that runs `train` in a child process, and starts another after a `RunFailure`.
  int max_restarts = 3;
  std::string restart{};  ///< `RunFailure::restart` of the process before.
  /// Has the parent take the lock on this file with flock, and keep it. False if another process has it.
  std::function<bool(const std::string& path)> take_lock{};
};

/// How `train` reports a DeviceError.
class RunFailure : public DeviceError {
 public:
  using DeviceError::DeviceError;

  std::string folder;   ///< Empty if the run failed before it had one.
  std::string devices;  ///< Those that are left, as `connect` takes them. Empty if there are none.
  /// For `TrainOptions::restart`, with the other options as they were. Empty if the run cannot go on. It is
  /// one line of text.
  std::string restart;
};

/// A failure that the run has outlived.
struct Restart {
  std::string cause;
  std::vector<GpuId> lost;
  std::int64_t step = 0, resumed_from = 0;  ///< The steps between them were repeated.
};

struct DeviceUse {
  std::string device;
  std::size_t peak_bytes = 0, planned_bytes = 0;
};

struct BestModel {
  std::string folder;
  std::int64_t step = 0;
  std::string metric;
  double value = 0;
};

struct RunSummary {
  std::string folder;
  bool finished = false;  ///< It has reached its last step, or `patience` has ended it before.
  std::int64_t steps = 0, total_steps = 0;
  Facts recipe, arithmetic_class, placement;
  std::string fingerprint;
  double train_runtime = 0;  ///< Seconds, over all resumes.
  double train_samples_per_second = 0;
  std::optional<Evaluation> evaluation;
  std::optional<BestModel> best;    ///< In the first process.
  std::int64_t skipped_images = 0;  ///< Of the training data, since the last resume.
  std::vector<DeviceUse> devices;
  /// Each class that trained, by its first step; `arithmetic_class` is the last. In the first process.
  std::map<std::int64_t, Facts> arithmetic_classes;
  std::vector<Restart> restarts;  ///< Those of `TrainOptions::restart`.
  std::string resume_on;          ///< `Hardware::devices`, without the cards that were lost.
};

RunSummary train(const TrainOptions& options);

/// The memory and the split that `train` would use. It needs only the model's config, and without data it
/// takes samples of the full length.
Plan plan_training(const RunRecipe& recipe, const Hardware& hardware = {});

struct Predictions {
  /// `[samples, classes]`, or a language model's `[samples, length, vocabulary]`, with zeros after a short
  /// sample.
  Tensor logits;
  std::vector<std::string> class_names{};
  std::vector<std::string> files{};               ///< For samples that are files of their own.
  std::vector<std::string> columns{};             ///< For samples that are rows of a table: its header,
  std::vector<std::vector<std::string>> cells{};  ///< and each row.
};

// These run the recipe's model and weights on its data, in input order: on the test part, if it has one.
Evaluation evaluate(const RunRecipe& recipe, const Hardware& hardware = {});
/// With `output`, the first process also does `write_predictions`, having checked before the work that it
/// may.
Predictions predict(const RunRecipe& recipe, const Hardware& hardware = {}, const std::string& output = {});

struct GenerateOptions {
  std::string prompt{};
  std::int64_t max_new_tokens = 100;
  double temperature = 0.8;                         ///< 0 takes the likeliest token.
  std::int64_t top_k = 50;                          ///< 0 is no limit.
  std::function<void(std::string_view)> on_text{};  ///< Gets the new text as it comes.
  /// Of the `top_k`, it keeps the fewest likeliest tokens that have this share of their probability.
  double top_p = 1;
};

/// What follows the prompt.
struct Generation {
  std::string text;
  std::vector<std::int32_t> ids;
};

/// Samples from the recipe's language model with the recipe's seed, up to its end-of-text token.
Generation generate(const RunRecipe& recipe, const GenerateOptions& options, const Hardware& hardware = {});

enum class PredictionFormat : std::uint8_t { csv, json_lines, json, safetensors };

/// By the extension. Throws if there is no such format, if the file's folder is missing, if it holds
/// anything but predictions, or if it is the recipe's data.
PredictionFormat prediction_format(const std::string& path, const RunRecipe& recipe = {});
std::string format_predictions(const Predictions& predictions, PredictionFormat format);
void write_predictions(const Predictions& predictions, const std::string& path);

/// The recipe's training data, read as its model would read it. Without a model, text is raw bytes.
std::shared_ptr<const Dataset> open_training_data(const RunRecipe& recipe);

struct DataReport {
  Facts facts;  ///< `samples`, `classes`, the `digest` of the decoded samples, and the data set's own facts.
  std::string json;  ///< The same, with `class_names`, `class_counts`, `fields`, and the first `show` samples
                     ///< as `rows`.
};

/// Reads every sample. With `tokenizer`, it shows token ids as text too.
DataReport describe_data(const Dataset& dataset, std::int64_t show, const Tokenizer* tokenizer = nullptr);
/// The same for the recipe's training data, with its model's tokenizer.
DataReport check_data(const RunRecipe& recipe, std::int64_t show);

std::string to_json(const RunSummary& summary);
std::string to_json(const Plan& plan);
std::string to_json(const Evaluation& evaluation);
std::string to_json(const Generation& generation, const std::string& prompt);

}  // namespace lockstep
