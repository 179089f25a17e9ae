#include "lockstep/tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "formats/tokenizers/bert_text.h"
#include "formats/tokenizers/byte_level.h"
#include "formats/tokenizers/compose.h"
#include "formats/tokenizers/token_finder.h"
#include "formats/tokenizers/word_model.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"

namespace lockstep {

using namespace detail;
using namespace detail::tokenize;

namespace {

Tokenizer::SpecialTokens special_tokens_of(const Spec& spec) {
  Tokenizer::SpecialTokens special;
  for (const AddedToken& token : spec.added) {
    const auto serves_as = [&](const char* role) {
      return spec.roles.contains(role) && spec.roles.at(role) == token.content;
    };
    if (serves_as("pad_token")) special.pad = token.id;
    if (serves_as("mask_token")) special.mask = token.id;
    if (serves_as("eos_token")) special.end_of_text = token.id;
    if (token.special) special.all.push_back(token.id);
  }
  Ids* side = &special.before;
  for (const TemplatePiece& piece : spec.single) {
    if (piece.kind == TemplatePiece::Kind::token) {
      side->push_back(piece.id);
    } else {
      side = &special.after;
    }
  }
  return special;
}

/// The lengths to which Hugging Face's "longest_first" cuts two texts that overflow `room`.
std::pair<std::size_t, std::size_t> share_room(std::size_t first, std::size_t second, std::size_t room) {
  const std::size_t shorter = std::min({first, second, room / 2}), longer = room - shorter;
  return first > second ? std::pair{longer, shorter} : std::pair{shorter, longer};
}

}  // namespace

struct Tokenizer::Impl {
  explicit Impl(Spec given)
      : spec(std::move(given)),
        model(spec.model == Spec::Model::bpe ? make_bpe(spec) : make_wordpiece(spec)),
        special(special_tokens_of(spec)) {
    for (const auto& [token, id] : spec.vocabulary) {
      tokens.emplace(id, token);
      if (!token.empty()) count(id);  // a blank line at the end of vocab.txt needs no embedding
    }
    for (const AddedToken& token : spec.added) {
      (token.normalized ? normalized_tokens : raw_tokens)
          .add(token.normalized ? normalized(token.content) : token.content, token);
      if (!spec.vocabulary.contains(token.content)) added_tokens.emplace(token.id, token.content);
      count(token.id);
    }
    for (const Template* pieces : {&spec.single, &spec.pair}) {
      for (const TemplatePiece& piece : *pieces) count(piece.id);
    }
  }

  std::string normalized(std::string_view text) const {
    return spec.normalizer ? normalize(*spec.normalizer, text)
           : spec.composes ? compose(text)
                           : std::string(text);
  }

  void count(Id id) { size = std::max(size, std::int64_t{id} + 1); }

  const Spec spec;
  const std::unique_ptr<WordModel> model;
  const SpecialTokens special;
  TokenFinder raw_tokens, normalized_tokens;
  std::unordered_map<Id, std::string_view> tokens, added_tokens;
  std::int64_t size = 0;
};

Tokenizer Tokenizer::load(const std::string& folder) {
  return Tokenizer(std::make_shared<Impl>(read_spec(folder)));
}

bool Tokenizer::is_in(const std::string& folder) {
  const auto has = [&](const char* name) { return path_exists(folder + "/" + name); };
  return has("tokenizer.json") || (has("vocab.json") && has("merges.txt")) || has("vocab.txt");
}

Tokenizer Tokenizer::bytes() {
  Spec spec;
  for (Id byte = 0; byte < 256; ++byte) spec.vocabulary[spell_byte(static_cast<unsigned char>(byte))] = byte;
  spec.pair.insert(spec.pair.begin() + 1, {.token = spell_byte('\n'), .id = '\n'});
  return Tokenizer(std::make_shared<Impl>(std::move(spec)));
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text) const {
  Ids ids;
  const auto encode_words = [&](std::string_view words) { impl_->model->encode(words, ids); };
  impl_->raw_tokens.encode(text, ids, [&](std::string_view raw) {
    impl_->normalized_tokens.encode(impl_->normalized(raw), ids, encode_words);
  });
  return ids;
}

EncodedText Tokenizer::encode_input(std::string_view text, std::optional<std::string_view> pair,
                                    std::int64_t max_length) const {
  const Template& pieces = pair ? impl_->spec.pair : impl_->spec.single;
  const std::int64_t added = std::ssize(pieces) - (pair ? 2 : 1);
  if (max_length < added) {
    reject("a sequence of {} tokens cannot hold the {} special tokens around {}; choose a longer one",
           max_length, added, pair ? "a pair of texts" : "a text");
  }
  const auto room = static_cast<std::size_t>(max_length - added);
  const Ids first = encode(text), second = pair ? encode(*pair) : Ids{};

  EncodedText encoded;
  encoded.truncated = first.size() + second.size() > room;
  const auto [first_kept, second_kept] = encoded.truncated ? share_room(first.size(), second.size(), room)
                                                           : std::pair{first.size(), second.size()};
  const auto append = [&](std::span<const Id> ids, std::size_t count) {
    ids = impl_->spec.truncate_left ? ids.last(count) : ids.first(count);
    encoded.ids.insert(encoded.ids.end(), ids.begin(), ids.end());
  };
  encoded.ids.reserve(first_kept + second_kept + added);
  for (const TemplatePiece& piece : pieces) {
    if (piece.kind == TemplatePiece::Kind::token) encoded.ids.push_back(piece.id);
    if (piece.kind == TemplatePiece::Kind::first_text) append(first, first_kept);
    if (piece.kind == TemplatePiece::Kind::second_text) append(second, second_kept);
    if (piece.type == 0) encoded.first_segment = encoded.ids.size();
  }
  return encoded;
}

// An id without a token gives no text: a model's vocabulary is often padded past its tokenizer's.
std::string Tokenizer::decode(std::span<const std::int32_t> ids) const {
  std::string text;
  for (const Id id : ids) {
    if (const auto added = impl_->added_tokens.find(id); added != impl_->added_tokens.end()) {
      if (impl_->spec.model == Spec::Model::bpe) {
        text += added->second;  // plain text, unlike the vocabulary's tokens
      } else {
        impl_->model->decode(added->second, text);
      }
    } else if (const auto token = impl_->tokens.find(id); token != impl_->tokens.end()) {
      impl_->model->decode(token->second, text);
    }
  }
  return text;
}

const Tokenizer::SpecialTokens& Tokenizer::special_tokens() const { return impl_->special; }

std::int64_t Tokenizer::vocabulary_size() const { return impl_->size; }

std::map<std::string, std::string> Tokenizer::files() const { return write_spec(impl_->spec); }

}  // namespace lockstep
