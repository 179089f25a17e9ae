#pragma once

#include "data/loaded_dataset.h"

// The data sets of token ids, by where the ids come from.
namespace lockstep::detail {

struct Corpus;
struct TokenStream;

/// Tokenises the texts for their objective.
Loaded text_dataset(Corpus corpus, const DataOptions& options);

/// The ids of a text that starts a document or a prompt. It gets the tokenizer's first tokens, unless it has
/// them.
std::vector<std::int32_t> encode_beginning(std::string_view text, const Tokenizer& tokenizer,
                                           bool marks_beginnings);

/// All texts as one stream, with the end-of-text token between them.
TokenStream tokenize_stream(const Corpus& corpus, const Tokenizer& tokenizer, bool marks_beginnings);

/// On the host. All but `ids` may be undefined.
struct TokenArrays {
  Tensor ids, mask{}, types{}, labels{};
  bool are_transformers_labels = true;  ///< By their name, which says that the model shifts them.
};
Loaded token_array_dataset(const TokenArrays& arrays, const std::string& origin, const DataOptions& options);

/// Files of llm.c or nanoGPT, as one stream.
Loaded shard_dataset(const std::vector<std::string>& files, const DataOptions& options);
bool starts_as_shard(std::string_view first_bytes);

/// Learnable, and the same on every machine.
Loaded synthetic_tokens(bool held_out, const DataOptions& options);

}  // namespace lockstep::detail
