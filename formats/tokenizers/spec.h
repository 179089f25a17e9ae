#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail::tokenize {

using Id = std::int32_t;
using Ids = std::vector<Id>;
using Vocabulary = std::map<std::string, Id, std::less<>>;

inline constexpr std::uint64_t kMaxFileBytes = std::uint64_t{64} << 20;
inline constexpr Id kMaxId = (1 << 24) - 1;
/// Bounds the work that one byte of text can cause.
inline constexpr std::size_t kMaxTokenBytes = 1024;

/// A token that is found in the text before it is split into words.
struct AddedToken {
  std::string content;
  Id id = 0;
  bool special = false;
  bool normalized = false;  ///< Looked for in the normalised text, not the raw one.
  bool strips_left = false, strips_right = false;
};

struct BertNormalizer {
  bool clean = true, space_chinese = true, lowercase = true;
  std::optional<bool> strip_accents{};  ///< Follows `lowercase` when unset.
};

/// One item of the template that makes a model's input from one text or two.
struct TemplatePiece {
  enum class Kind : std::uint8_t { token, first_text, second_text };

  Kind kind = Kind::token;
  int type = 0;
  std::string token{};
  Id id = 0;
};
using Template = std::vector<TemplatePiece>;

/// The regular expressions that byte-level tokenizers split words by.
enum class WordPattern : std::uint8_t { gpt2, llama3, qwen2 };

/// How digits are split from other text, before that.
enum class Digits : std::uint8_t { left_alone, in_runs, one_by_one };

/// All that decides the ids, whichever files it came from.
struct Spec {
  enum class Model : std::uint8_t { bpe, wordpiece };

  Model model = Model::bpe;
  Vocabulary vocabulary;
  std::optional<std::string> unknown_token;

  std::vector<std::pair<std::string, std::string>> merges;
  bool add_prefix_space = false;
  WordPattern pattern = WordPattern::gpt2;
  Digits digits = Digits::left_alone;
  bool ignores_merges = false;  ///< A word that is in the vocabulary is one token.

  std::string continuation_prefix = "##";
  std::int64_t longest_word = 100;  ///< In characters. A longer word is unknown.

  std::optional<BertNormalizer> normalizer;
  bool composes = false;  ///< In place of that: Unicode's NFC.
  std::vector<AddedToken> added;
  std::map<std::string, std::string> roles;  ///< "pad_token" and the like, to the added token's content.
  Template single{{TemplatePiece::Kind::first_text}};
  Template pair{{TemplatePiece::Kind::first_text}, {TemplatePiece::Kind::second_text, 1}};
  bool truncate_left = false;

  /// Whether transformers builds it as BertTokenizer, GPT2Tokenizer or Qwen2Tokenizer, and not from
  /// tokenizer.json as it is.
  bool has_model_class = false;
  std::optional<std::int64_t> model_max_length;
  /// JSON: what decides no id and is only handed on, such as `chat_template` and `padding_side`.
  std::string other_options = "{}";
  std::vector<std::string> extra_special;
};

/// What AutoTokenizer makes of the folder.
Spec read_spec(const std::string& folder);

/// tokenizer.json and tokenizer_config.json.
std::map<std::string, std::string> write_spec(const Spec& spec);

}  // namespace lockstep::detail::tokenize
