#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/facts.h"
#include "lockstep/tensor.h"
#include "lockstep/tokenizer.h"

namespace lockstep {

/// One array of a micro-batch.
struct Field {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;  ///< With the samples along dim 0.

  bool operator==(const Field&) const = default;
};

/// Samples by index. Every method may be called from several threads at once, and between steps too, for as
/// long as an engine lives. So the samples must never change.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::int64_t size() const = 0;

  /// The arrays that these samples make as one micro-batch. Each distinct answer is planned once.
  virtual std::vector<Field> fields(std::span<const std::int64_t> samples) const = 0;

  /// Fills host tensors that are laid out as `fields(samples)` says.
  virtual void read(std::span<const std::int64_t> samples, std::span<const Tensor> into) const = 0;

  /// `read` for a training step, which may vary the samples at random: masked tokens, say. The result follows
  /// from `variation` and each sample's index alone. A loader gives a new variation each epoch.
  virtual void read_varied(std::span<const std::int64_t> samples, std::span<const Tensor> into,
                           std::uint64_t /*variation*/) const {
    read(samples, into);
  }
  /// Text that changes whenever the samples do. A resume on other data is refused by it. Very large
  /// token shards are only sampled for it.
  virtual std::string digest() const = 0;

  /// One more than the largest label, or 0 if that is not known or there are no labels.
  virtual std::int64_t classes() const { return 0; }

  /// The classes' names by label, or empty if they have only numbers.
  virtual std::vector<std::string> class_names() const { return {}; }
  /// Every sample's class, without decoding anything. Empty if that is not known.
  virtual std::vector<std::int64_t> labels() const { return {}; }
  /// If samples differ in their fields' shapes: the first sample of each shape, so that memory can be
  /// planned for all.
  virtual std::vector<std::int64_t> shape_examples() const { return {}; }
  /// A table's columns of inputs, in the order of a sample's values. Empty for other data, and without a
  /// header.
  virtual std::vector<std::string> column_names() const { return {}; }
  /// Whether a read has found the sample damaged, and given zeros with an ignored label for it.
  virtual bool was_skipped(std::int64_t /*sample*/) const { return false; }
  /// What else a user would want to know of it, such as `tokens`, and the columns and files that were taken.
  virtual Facts facts() const { return {}; }
  /// Where a sample came from, for messages.
  virtual std::string locate(std::int64_t sample) const { return "sample " + std::to_string(sample); }
};

/// What a model learns from its samples.
enum class Objective : std::uint8_t { classify, causal_lm, masked_lm };

/// How pictures become samples. docs/images.md has the formats. Arrays follow only `wanted` and `augment`,
/// and if they are bytes, `mean` and `deviation`.
struct ImageOptions {
  /// The model takes images: arrays of them are made NCHW, and "synthetic" has `size` and `channels` if
  /// `size` is set.
  bool wanted = false;
  std::int64_t size = 0;  ///< The side of the square crop. 0 is 32 for CIFAR, and else 224.
  /// The shorter side is first resized to floor(size / crop_fraction). CIFAR at its own size is not resized.
  double crop_fraction = 0.875;
  bool crop_rounds_down =
      false;             ///< An odd margin is halved as `transformers` does it, and not as torchvision does.
  bool bicubic = false;  ///< Or bilinear.
  std::int64_t channels = 3;                                ///< 3 for RGB, 1 for gray.
  std::array<double, 3> mean{0, 0, 0}, deviation{1, 1, 1};  ///< Of values from 0 to 1.
  bool augment = false;                                     ///< `read_varied` crops and flips at random.
  bool skip_bad = false;        ///< An image that cannot be decoded is zeros with the label -100.
  std::size_t cache_bytes = 0;  ///< For decoded, resized images. It changes no sample.
};

/// How files become samples. docs/data.md has the formats. Each kind of data ignores what is not for it.
struct DataOptions {
  /// Unset, it is `classify` for data with a class a sample, and `without_classes` for the rest.
  std::optional<Objective> objective{};
  Objective without_classes = Objective::causal_lm;
  /// Called only if the data needs a tokenizer. Without it, text is taken as raw bytes.
  std::function<Tokenizer()> tokenizer{};
  /// The most tokens of a sample. 0 is 256 for text, and as they come for arrays.
  std::int64_t seq_len = 0;
  /// The model's vocabulary size, which every id must be below. Above 0, "synthetic" is token ids.
  std::int64_t vocabulary = 0;
  /// A column's name, or its number from 1. Two text columns, with a comma between them, are a pair; to a
  /// causal model, a prompt and its completion.
  std::string text_column{}, label_column{};
  std::string encoding{};  ///< As iconv names it. Empty is UTF-8. A byte order mark overrules it.
  /// The numbering that named labels must follow: the training set's, or a trained model's. Empty is the
  /// data's own names, sorted.
  std::vector<std::string> class_names{};
  /// The columns that a table of numbers must have, and their order: the training table's, or a trained
  /// model's.
  std::vector<std::string> column_names{};
  bool labels = true;  ///< False ignores any labels, as prediction does.
  /// The labels of arrays of `inputs` are numbers to predict, not classes. They keep their shape, as fp32.
  bool regression = false;
  ImageOptions images{};
  std::string ignore_columns{};  ///< Columns or arrays to leave out, with commas between them.
  std::string ignore_label{};    ///< The label of rows that have none, such as "-". They get -100.
  /// For a causal model: each text starts with the tokenizer's first token, as Llama 3's does.
  bool marks_beginnings = false;
};

/// A data set of host arrays that share dim 0: `inputs` (or `pixel_values`, `x`) or `input_ids`, and
/// optionally `labels` (or `y`), `attention_mask` and `token_type_ids`. Any other is refused. uint8 inputs
/// are divided by 255. `origin` names it in messages.
std::shared_ptr<const Dataset> array_dataset(const Tensors& arrays, const std::string& origin = "the arrays",
                                             const DataOptions& options = {});

/// Opens a file, the training part of a folder, "fashion-mnist" or "synthetic".
std::shared_ptr<const Dataset> open_dataset(const std::string& source, const DataOptions& options = {});

/// The test or validation part of the same sources, or null if there is none.
std::shared_ptr<const Dataset> open_held_out(const std::string& source, const DataOptions& options = {});

struct DataSplit {
  std::shared_ptr<const Dataset> train, held_out;
};

/// Holds out `fraction` of the samples, chosen by `seed`. Both parts keep the order and the classes of the
/// whole.
DataSplit split_dataset(const std::shared_ptr<const Dataset>& whole, double fraction, std::uint64_t seed);

/// A global batch. Nothing is read until a device needs its micro-batch.
struct Samples {
  std::shared_ptr<const Dataset> dataset;
  std::vector<std::int64_t> indices;
  std::shared_ptr<const Facts> order{};      ///< How batches are drawn; checkpoints hold a resume to it.
  std::optional<std::uint64_t> variation{};  ///< For `Dataset::read_varied`, in a training step.
  std::function<Samples()>
      following{};  ///< The batch that is likely to come next, so that it can be read ahead.
};

struct LoaderOptions {
  std::int64_t batch_size = 384;  ///< Global: the samples of one step, over all devices.
  std::uint64_t seed = 0;
  bool shuffle = true;
};

/// Maps a step number to its batch. It has no position, so any step costs the same to reach.
class Loader {
 public:
  Loader(std::shared_ptr<const Dataset> dataset, LoaderOptions options);

  /// An epoch uses every sample once, so its last batch may be short.
  std::int64_t batches_per_epoch() const;

  /// The batch of step `step`, counted from 0 across epochs.
  Samples batch(std::int64_t step) const;

 private:
  std::shared_ptr<const Dataset> dataset_;
  LoaderOptions options_;
  std::shared_ptr<const Facts> order_;
};

}  // namespace lockstep
