#include <fmt/core.h>

#include <algorithm>

#include "data/corpus.h"
#include "data/parallel.h"
#include "data/token_rows.h"
#include "data/token_sources.h"

namespace lockstep::detail {
namespace {

constexpr std::size_t kBytesPerTask = 1 << 18;

/// A text, or a part of a long one.
struct Passage {
  std::string_view text;
  std::int64_t row = 0;
  bool follows_another_text = false;
  std::int64_t tokens = 0;
};

/// Where a word ends and white space starts, tokenizers start a new token. One that adds a space before its
/// input, or has an added token with a space in it, may not, so the tokenizer itself is asked.
bool can_cut_at(std::string_view text, std::size_t at, const Tokenizer& tokenizer) {
  constexpr std::size_t kContext = 256;
  const auto inside_character = [&](std::size_t i) { return i < text.size() && (text[i] & 0xC0) == 0x80; };
  std::size_t begin = at - std::min(at, kContext), end = std::min(text.size(), at + kContext);
  while (inside_character(begin)) ++begin;
  while (inside_character(end)) ++end;
  std::vector<std::int32_t> apart = tokenizer.encode(text.substr(begin, at - begin));
  const std::vector<std::int32_t> rest = tokenizer.encode(text.substr(at, end - at));
  apart.insert(apart.end(), rest.begin(), rest.end());
  return apart == tokenizer.encode(text.substr(begin, end - begin));
}

/// The length of the first passage of `text`. It follows from the text alone, never from the thread count.
std::size_t passage_length(std::string_view text, const Tokenizer& tokenizer) {
  constexpr std::size_t kAfterFailure = 1 << 12;
  for (std::size_t at = kBytesPerTask; at < text.size(); ++at) {
    if ((text[at] != ' ' && text[at] != '\n') || static_cast<unsigned char>(text[at - 1]) <= ' ') continue;
    if (can_cut_at(text, at, tokenizer)) return at;
    at += kAfterFailure;
  }
  return text.size();
}

std::vector<Passage> passages_of(const Corpus& corpus, const Tokenizer& tokenizer) {
  std::vector<Passage> passages;
  for (std::int64_t row = 0; row < std::ssize(corpus.rows); ++row) {
    for (std::string_view text :
         {std::string_view(corpus.rows[row].text), std::string_view(corpus.rows[row].pair)}) {
      for (bool follows = !passages.empty(); !text.empty(); follows = false) {
        passages.push_back({text.substr(0, passage_length(text, tokenizer)), row, follows});
        text.remove_prefix(passages.back().text.size());
      }
    }
  }
  return passages;
}

template <class Id>
TokenStream::Piece piece_of(const std::vector<std::int32_t>& ids) {
  const auto stored = std::make_shared<std::vector<Id>>(ids.begin(), ids.end());
  return {{stored, stored->data()}, std::ssize(ids), sizeof(Id) == 4};
}

}  // namespace

std::vector<std::int32_t> encode_beginning(std::string_view text, const Tokenizer& tokenizer,
                                           bool marks_beginnings) {
  std::vector<std::int32_t> ids = tokenizer.encode(text);
  const std::vector<std::int32_t>& before = tokenizer.special_tokens().before;
  if (marks_beginnings && std::ranges::mismatch(before, ids).in1 != before.end())
    ids.insert(ids.begin(), before.begin(), before.end());
  return ids;
}

TokenStream tokenize_stream(const Corpus& corpus, const Tokenizer& tokenizer, bool marks_beginnings) {
  std::vector<Passage> passages = passages_of(corpus, tokenizer);
  std::vector<std::span<Passage>> tasks;
  for (std::size_t first = 0, end = 0; first < passages.size(); first = end) {
    for (std::size_t bytes = 0; end < passages.size() && bytes < kBytesPerTask;)
      bytes += passages[end++].text.size();
    tasks.push_back(std::span(passages).subspan(first, end - first));
  }

  TokenStream stream{std::vector<TokenStream::Piece>(tasks.size()), corpus.origins.files(), {}};
  const std::optional<std::int32_t> end_of_text = tokenizer.special_tokens().end_of_text;
  for_each_in_parallel(tasks.size(), [&](std::size_t task) {
    std::vector<std::int32_t> ids;
    for (Passage& passage : tasks[task]) {
      const std::int64_t before = std::ssize(ids);
      if (passage.follows_another_text && end_of_text) ids.push_back(*end_of_text);
      const bool begins = passage.follows_another_text || &passage == passages.data();
      const std::vector<std::int32_t> encoded =
          encode_beginning(passage.text, tokenizer, marks_beginnings && begins);
      ids.insert(ids.end(), encoded.begin(), encoded.end());
      passage.tokens = std::ssize(ids) - before;
    }
    stream.pieces[task] =
        tokenizer.vocabulary_size() <= 1 << 16 ? piece_of<std::uint16_t>(ids) : piece_of<std::uint32_t>(ids);
  });

  std::vector<std::int64_t> starts(corpus.rows.size() + 1);
  for (const Passage& passage : passages) starts[passage.row + 1] += passage.tokens;
  for (std::size_t row = 1; row < starts.size(); ++row) starts[row] += starts[row - 1];
  stream.locate = [origins = corpus.origins, starts = std::move(starts)](std::int64_t position) {
    const auto row = std::upper_bound(starts.begin(), starts.end(), position) - starts.begin() - 1;
    return fmt::format("{}, token {}", origins.locate(row), position - starts[row]);
  };
  return stream;
}

}  // namespace lockstep::detail
