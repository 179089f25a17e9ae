#include <algorithm>

#include "data/corpus.h"
#include "data/parallel.h"
#include "data/text_file.h"
#include "data/token_dataset.h"
#include "data/token_sources.h"
#include "lockstep/ops.h"
#include "runtime/core/fail.h"
#include "runtime/core/log.h"
#include "runtime/core/numbers.h"

namespace lockstep::detail {
namespace {

/// Of a row that is too long, the start of the prompt goes first, until the prompt has half the room.
EncodedText encode_completion(const Corpus::Row& row, const Tokenizer& tokenizer, std::size_t max_length,
                              bool marks_beginnings) {
  std::vector<std::int32_t> prompt = encode_beginning(row.text, tokenizer, marks_beginnings),
                            completion = tokenizer.encode(row.pair);
  if (const auto end = tokenizer.special_tokens().end_of_text;
      end && (completion.empty() || completion.back() != *end))
    completion.push_back(*end);
  const std::size_t kept =
      std::min(prompt.size(), std::max(max_length / 2, max_length - std::min(max_length, completion.size())));
  EncodedText text{{prompt.end() - static_cast<std::ptrdiff_t>(kept), prompt.end()},
                   kept,
                   prompt.size() + completion.size() > max_length};
  if (const auto& before = tokenizer.special_tokens().before; marks_beginnings && before.size() < kept)
    std::ranges::copy(before, text.ids.begin());
  completion.resize(std::min(completion.size(), max_length - kept));
  text.ids.insert(text.ids.end(), completion.begin(), completion.end());
  return text;
}

/// Frees each text once it is encoded.
std::vector<EncodedText> encode_rows(Corpus& corpus, const Tokenizer& tokenizer, const TokenTask& task,
                                     bool marks_beginnings) {
  constexpr std::size_t kRowsPerTask = 128;
  std::vector<EncodedText> encoded(corpus.rows.size());
  for_each_in_parallel(ceil_div(encoded.size(), kRowsPerTask), [&](std::size_t part) {
    for (std::size_t i = part * kRowsPerTask; i < std::min(encoded.size(), (part + 1) * kRowsPerTask); ++i) {
      const Corpus::Row row = std::move(corpus.rows[i]);
      const auto pair = corpus.has_pairs ? std::optional(trimmed(row.pair)) : std::nullopt;
      encoded[i] = task.objective == Objective::classify
                       ? tokenizer.encode_input(trimmed(row.text), pair, task.max_length)
                       : encode_completion(row, tokenizer, task.max_length, marks_beginnings);
      encoded[i].ids.shrink_to_fit();
    }
  });
  return encoded;
}

/// A sample a row: a text or a pair to classify, or a prompt with its completion.
Loaded row_dataset(Corpus corpus, Objective objective, const DataOptions& options) {
  const auto empty = std::count_if(corpus.rows.begin(), corpus.rows.end(),
                                   [](const Corpus::Row& row) { return trimmed(row.text).empty(); });
  if (empty == std::ssize(corpus.rows))
    reject("{}: every text is empty; choose another column with `text_column`", corpus.origins.files());
  const Tokenizer tokenizer = tokenizer_of(options);
  TokenTask task{objective, sequence_length(options), pad_token_of(tokenizer, options)};
  PackedTokens packed;
  task.truncated = 0;
  for (EncodedText& text : encode_rows(corpus, tokenizer, task, options.marks_beginnings)) {
    // Attention needs one token, and not every tokenizer adds any.
    if (text.ids.empty()) text.ids.push_back(tokenizer.special_tokens().end_of_text.value_or(0));
    const std::int32_t largest = *std::max_element(text.ids.begin(), text.ids.end());
    if (options.vocabulary > 0 && largest >= options.vocabulary)
      reject_token(corpus.origins.locate(std::ssize(packed.ends)), largest, options.vocabulary);
    if (objective == Objective::causal_lm) {
      packed.targets.resize(packed.ids.size() + text.first_segment, kIgnoredLabel);
      packed.targets.insert(packed.targets.end(),
                            text.ids.begin() + static_cast<std::ptrdiff_t>(text.first_segment),
                            text.ids.end());
    } else if (corpus.has_pairs) {
      packed.types.resize(packed.ids.size() + text.first_segment, 0);
      packed.types.resize(packed.ids.size() + text.ids.size(), 1);
    }
    packed.ids.insert(packed.ids.end(), text.ids.begin(), text.ids.end());
    packed.ends.push_back(std::ssize(packed.ids));
    *task.truncated += text.truncated ? 1 : 0;
    text = {};
  }
  if (*task.truncated > 0) {
    log::warn("{}: {} of {} texts were truncated to {} tokens; a larger `seq_len` keeps more of them",
              corpus.origins.files(), *task.truncated, packed.ends.size(), task.max_length);
  }
  auto locate = [origins = std::move(corpus.origins)](std::int64_t row) { return origins.locate(row); };
  Loaded data = token_dataset(packed_rows(std::move(packed), std::move(locate)), std::move(task));
  data->class_labels = std::move(corpus.classes);
  if (empty > 0) data->reading["empty_texts"] = std::int64_t{empty};
  if (objective == Objective::causal_lm) data->reading["treatment"] = "the loss is on the second column";
  return data;
}

}  // namespace

Loaded text_dataset(Corpus corpus, const DataOptions& options) {
  const Objective objective = objective_of(corpus, options);
  if (objective == Objective::classify || (objective == Objective::causal_lm && corpus.has_pairs))
    return row_dataset(std::move(corpus), objective, options);
  const Tokenizer tokenizer = tokenizer_of(options);
  return window_dataset(tokenize_stream(corpus, tokenizer, options.marks_beginnings), objective, &tokenizer,
                        options);
}

}  // namespace lockstep::detail
