#include "diagnostics/known_runs.h"

#include "lockstep/models.h"
#include "runtime/core/philox.h"
#include "runtime/core/storage.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kKnownSamples = 6, kKnownClasses = 3, kKnownVocabulary = 131;

/// From 0 to `end`, without it.
template <class T>
Tensor random_integers(Shape shape, std::int64_t end) {
  shape.insert(shape.begin(), kKnownSamples);
  std::vector<T> values(count_elements(shape));
  for (std::uint32_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<T>(philox::generate(end, {i, 0, 0, 0}).x % end);
  return {shape, values};
}

Tensors labelled(Tensors arrays) {
  arrays["labels"] = random_integers<std::int64_t>({}, kKnownClasses);
  return arrays;
}

Tensors pixels(const Shape& shape) {
  return labelled({{"inputs", random_integers<std::uint8_t>(shape, 256)}});
}

Tensors tokens(std::int64_t length) {
  return {{"input_ids", random_integers<std::int64_t>({length}, kKnownVocabulary)}};
}

Tensors padded_pairs(std::int64_t length) {
  std::vector<std::int64_t> mask(kKnownSamples * length);
  for (std::int64_t i = 0; i < std::ssize(mask); ++i)
    mask[i] = i % length < length - 3 * (i / length) ? 1 : 0;
  Tensors arrays = labelled(tokens(length));
  arrays["attention_mask"] = Tensor({kKnownSamples, length}, mask);
  arrays["token_type_ids"] = random_integers<std::int64_t>({length}, 2);
  return arrays;
}

KnownRun known_run(std::string name, std::string fingerprint, ModelFactory model, const Tensors& arrays,
                   const Optimizer& optimizer = AdamW{.lr = 0.01}) {
  return {std::move(name),
          std::move(fingerprint),
          std::move(model),
          {.seed = 1,
           .micro_batch = 2,
           .optimizer = optimizer,
           .schedule = {Schedule::Kind::cosine, 0, KnownRun::kSteps + 1},
           .clip = 0.25,
           .precision = Precision::portable},
          Loader(array_dataset(arrays), {.batch_size = kKnownSamples})};
}

}  // namespace

std::string KnownRun::finish(DataParallel& engine) const {
  while (engine.steps() < kSteps) engine.step(loader.batch(engine.steps()));
  return engine.fingerprint();
}

std::vector<KnownRun> known_runs() {
  const Sgd sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01};
  return {
      known_run("mlp", "2d8963f88084bad3", mlp({784, {40, 24}, kKnownClasses, 0.1}), pixels({784}), sgd),
      known_run("cnn", "48cdeb3ec36963d2", cnn({.height = 8, .width = 8, .classes = kKnownClasses}),
                pixels({1, 8, 8})),
      known_run(
          "resnet", "80235e7aaefe96e1",
          resnet({.stages = {{1, 8}, {1, 12}}, .stem_width = 8, .classes = kKnownClasses, .dropout = 0.1}),
          pixels({3, 20, 20}), sgd),
      known_run("gpt2", "e9bad84ac4b48b01",
                gpt2({.vocabulary = kKnownVocabulary, .positions = 80, .width = 24, .layers = 2, .heads = 2}),
                tokens(70)),
      known_run("llama", "9ac5667936987cc0",
                llama({.vocabulary = kKnownVocabulary,
                       .width = 24,
                       .layers = 1,
                       .heads = 4,
                       .inner_width = 40,
                       .key_value_heads = 2,
                       .rope_scaling = {.factor = 8, .positions = 16},
                       .qk_norm = true,
                       .attention_dropout = 0.1}),
                tokens(35)),
      known_run("bert", "f856147754d1d46c",
                bert_classifier({.vocabulary = kKnownVocabulary,
                                 .positions = 32,
                                 .width = 32,
                                 .layers = 2,
                                 .heads = 2,
                                 .inner_width = 48,
                                 .classes = kKnownClasses}),
                padded_pairs(21))};
}

}  // namespace lockstep::detail
