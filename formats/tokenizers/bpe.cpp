#include <algorithm>
#include <array>
#include <unordered_map>

#include "formats/tokenizers/byte_level.h"
#include "formats/tokenizers/word_model.h"

namespace lockstep::detail::tokenize {
namespace {

class Bpe : public WordModel {
 public:
  explicit Bpe(const Spec& spec) : spec_(spec) {
    const Vocabulary& vocabulary = spec.vocabulary;
    for (int byte = 0; byte < 256; ++byte) {
      auto found = vocabulary.find(spell_byte(static_cast<unsigned char>(byte)));
      if (found == vocabulary.end() && spec.unknown_token) found = vocabulary.find(*spec.unknown_token);
      byte_ids_[byte] = found == vocabulary.end() ? kNone : found->second;
    }
    merges_.reserve(2 * spec.merges.size());
    std::int32_t rank = 0;
    for (const auto& [left, right] : spec.merges)
      merges_[pair_key(vocabulary.at(left), vocabulary.at(right))] = {rank++, vocabulary.at(left + right)};
    find_whole_words(vocabulary);
  }

  void encode(std::string_view text, Ids& ids) const override {
    if (spec_.add_prefix_space && !text.starts_with(' ')) return encode(" " + std::string(text), ids);
    if (merges_.empty() && !spec_.ignores_merges) return append_bytes(text, ids);
    Scratch scratch;
    for_each_word(text, spec_.pattern, spec_.digits, [&](std::string_view word) {
      if (word.size() == 1) return append_bytes(word, ids);
      const auto whole = whole_words_.find(word);
      if (whole == whole_words_.end()) return merge_word(word, scratch, ids);
      ids.push_back(whole->second);
    });
  }

  void decode(std::string_view token, std::string& text) const override {
    text += unspell(token).value_or(std::string(token));
  }

 private:
  static constexpr Id kNone = -1;

  struct Merge {
    std::int32_t rank;
    Id result;
  };
  struct Candidate {
    Merge merge;
    std::ptrdiff_t left;

    bool operator<(const Candidate& other) const {  // the heap's top is the leftmost of the lowest rank
      return merge.rank != other.merge.rank ? merge.rank > other.merge.rank : left > other.left;
    }
  };
  struct Links {
    std::ptrdiff_t previous, next;
  };
  struct Scratch {
    Ids symbols;
    std::vector<Links> links;
    std::vector<Candidate> heap;
  };
  struct WordHash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  static std::uint64_t pair_key(Id left, Id right) {
    return std::uint64_t{static_cast<std::uint32_t>(left)} << 32 | static_cast<std::uint32_t>(right);
  }

  const Merge* find_merge(Id left, Id right) const {
    const auto found = merges_.find(pair_key(left, right));
    return found == merges_.end() ? nullptr : &found->second;
  }

  // Hugging Face, too, drops a byte that has no token.
  void append_bytes(std::string_view bytes, Ids& ids) const {
    for (const unsigned char byte : bytes) {
      if (byte_ids_[byte] != kNone) ids.push_back(byte_ids_[byte]);
    }
  }

  // Most words of a text are one token. This table serves them as a cache would, and threads can share it.
  // Being in the vocabulary is not enough, unless merges are ignored: they need not lead there.
  void find_whole_words(const Vocabulary& vocabulary) {
    whole_words_.reserve(2 * vocabulary.size());
    Scratch scratch;
    Ids ids;
    for (const auto& entry : vocabulary) {
      std::optional<std::string> word = unspell(entry.first);
      ids.clear();
      if (word) spec_.ignores_merges ? ids.push_back(entry.second) : merge_word(*word, scratch, ids);
      if (ids.size() == 1) whole_words_.emplace(std::move(*word), ids[0]);
    }
  }

  // A linked list of symbols and a heap of possible merges: n log n, however long the word.
  void merge_word(std::string_view word, Scratch& scratch, Ids& ids) const {
    Ids& symbols = scratch.symbols;
    std::vector<Links>& links = scratch.links;
    std::vector<Candidate>& heap = scratch.heap;
    symbols.clear();
    append_bytes(word, symbols);
    const std::ptrdiff_t count = std::ssize(symbols);
    const auto merge_at = [&](std::ptrdiff_t left) -> const Merge* {
      if (left < 0 || symbols[left] == kNone || links[left].next == count) return nullptr;
      return find_merge(symbols[left], symbols[links[left].next]);
    };
    const auto propose = [&](std::ptrdiff_t left) {
      if (const Merge* const merge = merge_at(left)) {
        heap.push_back({*merge, left});
        std::push_heap(heap.begin(), heap.end());
      }
    };

    links.resize(count);
    for (std::ptrdiff_t i = 0; i < count; ++i) {
      links[i] = {i - 1, i + 1};
      propose(i);
    }
    while (!heap.empty()) {
      std::pop_heap(heap.begin(), heap.end());
      const auto [merge, left] = heap.back();
      heap.pop_back();
      const Merge* const current = merge_at(left);
      if (current == nullptr || current->rank != merge.rank) continue;  // a neighbour was merged first
      const std::ptrdiff_t right = links[left].next, after = links[right].next;
      symbols[left] = merge.result;
      symbols[right] = kNone;
      links[left].next = after;
      if (after < count) links[after].previous = left;
      propose(links[left].previous);
      propose(left);
    }
    for (std::ptrdiff_t i = 0; i < count; i = links[i].next) ids.push_back(symbols[i]);
  }

  const Spec& spec_;
  std::array<Id, 256> byte_ids_{};
  std::unordered_map<std::uint64_t, Merge> merges_;
  std::unordered_map<std::string, Id, WordHash, std::equal_to<>> whole_words_;
};

}  // namespace

std::unique_ptr<WordModel> make_bpe(const Spec& spec) { return std::make_unique<Bpe>(spec); }

}  // namespace lockstep::detail::tokenize
