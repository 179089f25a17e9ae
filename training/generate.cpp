#include <algorithm>
#include <cmath>
#include <numeric>

#include "collectives/group/process_group.h"
#include "data/token_sources.h"
#include "runtime/core/fail.h"
#include "runtime/core/hash.h"
#include "runtime/core/philox.h"
#include "training/inference.h"

namespace lockstep {

using namespace detail;

namespace {

/// The tokens that the model's cache lacks, as one sample. Only the last one's logits are wanted.
class NewTokens final : public Dataset {
 public:
  NewTokens(std::span<const std::int32_t> ids, std::int64_t first_position)
      : ids_(ids.begin(), ids.end()), first_position_(first_position) {}

  static Samples batch(std::span<const std::int32_t> ids, std::int64_t first_position) {
    return {std::make_shared<NewTokens>(ids, first_position), {0}};
  }

  std::int64_t size() const override { return 1; }
  std::string digest() const override { return to_hex(hash(to_bytes<std::int32_t>(ids_))); }

  std::vector<Field> fields(std::span<const std::int64_t>) const override {
    return {{"input_ids", DType::i64, {1, std::ssize(ids_)}},
            {"output_rows", DType::i64, {1}},
            {"first_position", DType::i64, {1}}};
  }

  void read(std::span<const std::int64_t>, std::span<const Tensor> into) const override {
    std::copy(ids_.begin(), ids_.end(), into[0].values<std::int64_t>().begin());
    into[1].values<std::int64_t>()[0] = std::ssize(ids_) - 1;
    into[2].values<std::int64_t>()[0] = first_position_;
  }

 private:
  std::vector<std::int32_t> ids_;
  std::int64_t first_position_;
};

/// `chance` is uniform from 0 to 1.
std::int32_t sample_token(std::span<const float> logits, const GenerateOptions& options, double chance) {
  if (std::any_of(logits.begin(), logits.end(), [](float logit) { return !std::isfinite(logit); }))
    fail("generate: the model's logits are not finite; use an earlier checkpoint");
  std::vector<std::int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto all = static_cast<std::int64_t>(ids.size());
  const std::int64_t count = options.temperature == 0 ? 1
                             : options.top_k == 0     ? all
                                                      : std::min(options.top_k, all);
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](std::int32_t a, std::int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  if (count == 1) return ids[0];
  std::vector<double> cumulative(count);
  double total = 0;
  for (std::int64_t i = 0; i < count; ++i)
    cumulative[i] = total += std::exp((double{logits[ids[i]]} - logits[ids[0]]) / options.temperature);
  total = *std::lower_bound(cumulative.begin(), cumulative.end(), options.top_p * total);
  return ids[std::lower_bound(cumulative.begin(), cumulative.end(), chance * total) - cumulative.begin()];
}

Generation run_generation(const RunRecipe& given, const GenerateOptions& options, Hardware hardware) {
  if (options.max_new_tokens < 1)
    reject("`max_new_tokens` must be at least 1, not {}", options.max_new_tokens);
  if (!(options.temperature >= 0))
    reject("`temperature` cannot be {}; 0 takes the likeliest token", options.temperature);
  if (options.top_k < 0) reject("`top_k` cannot be {}; 0 is no limit", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1))
    reject("`top_p` must be above 0 and at most 1, not {}", options.top_p);
  RunRecipe recipe = given;
  recipe.batch_size = recipe.micro_batch = 1;
  const ModelSource model = find_trained_model(recipe);
  if (model.architecture().objective() != Objective::causal_lm)
    reject("generate needs a GPT-2, Llama or Qwen model, and {} is {}; use predict", *recipe.model,
           model.architecture().describe());

  const Tokenizer& tokenizer = model.tokenizer();
  const std::optional<std::int32_t> end_of_text = tokenizer.special_tokens().end_of_text;
  recipe.seq_len = given.seq_len;  // the model's limit, and not its usual length in training
  const DataOptions reading = model.data_options(recipe);
  std::vector<std::int32_t> ids = encode_beginning(options.prompt, tokenizer, reading.marks_beginnings);
  if (ids.empty()) ids = end_of_text ? std::vector{*end_of_text} : tokenizer.encode("\n");
  const std::set<std::int32_t> end_tokens = model.end_tokens();
  const std::uint64_t key = philox::derive(static_cast<std::uint64_t>(*recipe.seed), hash("generate"));

  const std::int64_t positions =
      std::min(reading.seq_len, std::ssize(ids) + std::min(options.max_new_tokens, reading.seq_len));
  model.architecture().set_cached_positions(positions);
  if (hardware.placement.shares.automatic())
    hardware.placement.shares = Shares::even();  // to stay where the cache is
  DataParallel engine = make_inference_engine(model, recipe, hardware);
  engine.reserve({.predict = {NewTokens::batch(std::span(ids).last(1), positions - 1)}});

  Generation result;
  for (std::int64_t step = 0; step < options.max_new_tokens; ++step) {
    // Once the text outgrows the model, its window moves, and every position changes.
    const std::int64_t window = std::min(std::ssize(ids), positions),
                       cached = step > 0 && window == std::ssize(ids) ? window - 1 : 0;
    const Tensor logits = engine.predict(NewTokens::batch(std::span(ids).last(window - cached), cached));
    const double chance = static_cast<double>(philox::derive(key, step) >> 11) * 0x1p-53;
    // A vocabulary may be padded with ids that stand for nothing.
    const std::int32_t next =
        sample_token(logits.values<float>().first(tokenizer.vocabulary_size()), options, chance);
    if (end_tokens.contains(next)) break;
    ids.push_back(next);
    result.ids.push_back(next);
    const std::size_t known = result.text.size();
    result.text = tokenizer.decode(result.ids);
    if (options.on_text && result.text.size() > known)
      options.on_text(std::string_view(result.text).substr(known));
  }
  return result;
}

}  // namespace

Generation generate(const RunRecipe& recipe, const GenerateOptions& options, const Hardware& hardware) {
  return join_process_group(hardware.group.timeout_seconds).or_leave([&] {
    return run_generation(recipe, options, hardware);
  });
}

}  // namespace lockstep
