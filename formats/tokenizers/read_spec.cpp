// transformers builds BertTokenizer, GPT2Tokenizer and Qwen2Tokenizer from the vocabulary and
// tokenizer_config.json, whatever options tokenizer.json holds. Only its generic class takes that file as it
// is.
#include <algorithm>

#include "formats/tokenizers/byte_level.h"
#include "formats/tokenizers/readers.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/core/log.h"
#include "runtime/core/text.h"

namespace lockstep::detail::tokenize {
namespace {

enum class TokenizerClass : std::uint8_t { generic, gpt2, qwen2, bert };

/// The one that AutoTokenizer would choose.
TokenizerClass class_of(const Field& config, const Field& model_config) {
  const Field field = (config["tokenizer_class"].is_set() ? config : model_config)["tokenizer_class"];
  const std::string type = model_config["model_type"].text_or("");
  if (type == "qwen2") return TokenizerClass::qwen2;  // whatever the files say
  if (!field.is_set()) {
    if (type == "gpt2") return TokenizerClass::gpt2;
    if (type == "qwen3") return TokenizerClass::qwen2;
    if (type == "bert" || type == "distilbert" || type == "electra") return TokenizerClass::bert;
    if (type.empty() || type == "llama") return TokenizerClass::generic;
    model_config["model_type"].reject_as_unsupported("a GPT-2, Llama, Qwen or BERT model");
  }
  std::string_view name = field.text();
  if (name.ends_with("Fast")) name.remove_suffix(4);
  if (name == "GPT2Tokenizer") return TokenizerClass::gpt2;
  if (name == "Qwen2Tokenizer") return TokenizerClass::qwen2;
  if (name == "BertTokenizer" || name == "DistilBertTokenizer" || name == "ElectraTokenizer")
    return TokenizerClass::bert;
  if (name == "PreTrainedTokenizer" || name == "TokenizersBackend") return TokenizerClass::generic;
  field.reject_as_unsupported(
      "the class GPT2Tokenizer, Qwen2Tokenizer, BertTokenizer or PreTrainedTokenizerFast, or train on token "
      "shards");
}

Spec read_vocabulary_files(const std::string& folder, std::optional<Spec::Model> model) {
  Spec spec;
  const bool has_lines = path_exists(folder + "/vocab.txt");
  if (model != Spec::Model::wordpiece && path_exists(folder + "/vocab.json") &&
      (!has_lines || path_exists(folder + "/merges.txt"))) {
    spec.vocabulary = read_vocabulary(Document(folder + "/vocab.json").root());
    read_merge_lines(folder + "/merges.txt", spec);
  } else if (has_lines) {
    spec.model = Spec::Model::wordpiece;
    spec.vocabulary = read_vocabulary_lines(folder + "/vocab.txt");
  } else {
    reject(
        "{} holds no tokenizer for its model; it needs tokenizer.json, or vocab.json and merges.txt (GPT-2), "
        "or "
        "vocab.txt (BERT)",
        folder);
  }
  return spec;
}

TemplatePiece piece_for_role(const Spec& spec, const std::string& role, const Field& config) {
  const auto content = spec.roles.find(role);
  if (content == spec.roles.end()) config[role].reject_as_not("a token");
  const auto token = std::find_if(spec.added.begin(), spec.added.end(),
                                  [&](const AddedToken& added) { return added.content == content->second; });
  return {.token = token->content, .id = token->id};
}

void make_bert_tokenizer(const std::string& folder, const Field& tokenizer, const Field& config, Spec& spec) {
  const bool lowercase = config["do_lower_case"].flag().value_or(true);
  if (spec.normalizer && spec.normalizer->lowercase != lowercase && !config["do_lower_case"].is_set()) {
    reject("{} keeps letter case, but transformers would lower it; set do_lower_case to false or true in {}",
           tokenizer.file(), config.file());
  }
  spec.normalizer = {.space_chinese = config["tokenize_chinese_chars"].flag().value_or(true),
                     .lowercase = lowercase,
                     .strip_accents = config["strip_accents"].flag()};
  spec.composes = false;
  spec.continuation_prefix = Spec{}.continuation_prefix;
  spec.longest_word = Spec{}.longest_word;
  spec.roles = {{"unk_token", "[UNK]"},
                {"sep_token", "[SEP]"},
                {"pad_token", "[PAD]"},
                {"cls_token", "[CLS]"},
                {"mask_token", "[MASK]"}};
  read_added_tokens(folder, tokenizer, config, spec);
  spec.unknown_token = piece_for_role(spec, "unk_token", config).token;
  const TemplatePiece classifier = piece_for_role(spec, "cls_token", config),
                      separator = piece_for_role(spec, "sep_token", config);
  spec.single = bert_template(classifier, separator, false);
  spec.pair = bert_template(classifier, separator, true);
}

void make_bpe_tokenizer(const std::string& folder, const Field& tokenizer, const Field& config, bool is_qwen,
                        Spec& spec) {
  if (is_qwen) config["add_prefix_space"].require_off();
  spec.pattern = is_qwen ? WordPattern::qwen2 : WordPattern::gpt2;
  spec.composes = is_qwen;
  spec.digits = Digits::left_alone;
  spec.ignores_merges = false;
  spec.normalizer.reset();
  spec.unknown_token.reset();
  spec.add_prefix_space = config["add_prefix_space"].flag().value_or(false);
  for (const char* role : {"unk_token", is_qwen ? "pad_token" : "bos_token", "eos_token"})
    spec.roles[role] = "<|endoftext|>";
  read_added_tokens(folder, tokenizer, config, spec);
  if (tokenizer.is_set()) return;  // its template holds

  if (config["add_bos_token"].flag() == true)
    spec.single.insert(spec.single.begin(), piece_for_role(spec, "bos_token", config));
  if (config["add_eos_token"].flag() == true)
    spec.single.push_back(piece_for_role(spec, "eos_token", config));
  spec.pair = spec.single;
  for (TemplatePiece piece : spec.single) {
    if (piece.kind == TemplatePiece::Kind::first_text) piece.kind = TemplatePiece::Kind::second_text;
    piece.type = 1;
    spec.pair.push_back(piece);
  }
}

void check_coverage(const std::string& folder, const Spec& spec) {
  if (spec.unknown_token && spec.vocabulary.contains(*spec.unknown_token)) return;
  int missing = 0, missing_of_text = 0;
  for (int byte = 0; byte < 256; ++byte) {
    if (spec.vocabulary.contains(spell_byte(static_cast<unsigned char>(byte)))) continue;
    ++missing;
    // SmolLM lacks only control characters, and bytes that start no script's letters in UTF-8.
    const bool is_control = byte < ' ' && byte != '\t' && byte != '\n' && byte != '\r';
    missing_of_text += is_control || byte == 0xC0 || byte == 0xC1 || byte > 0xF0 ? 0 : 1;
  }
  if (spec.model == Spec::Model::bpe && missing == 0) return;
  if (spec.unknown_token) {
    reject("{}: the vocabulary lacks its token for unknown words, {}; add it, or set unk_token to another",
           folder, quote(*spec.unknown_token));
  }
  if (missing_of_text == 0) return;
  log::warn("{}: the vocabulary has no token for {} of the 256 bytes, so these are dropped from every text",
            folder, missing);
}

}  // namespace

Spec read_spec(const std::string& folder) {
  const Document tokenizer_file(folder + "/tokenizer.json"), config_file(folder + "/tokenizer_config.json");
  const Field tokenizer = tokenizer_file.root(), config = config_file.root();
  const TokenizerClass kind = class_of(config, Document(folder + "/config.json").root());
  std::optional<Spec::Model> model;
  if (kind != TokenizerClass::generic)
    model = kind == TokenizerClass::bert ? Spec::Model::wordpiece : Spec::Model::bpe;
  config["split_special_tokens"].require_off();

  Spec spec = tokenizer.is_set() ? read_tokenizer_json(tokenizer) : read_vocabulary_files(folder, model);
  if (model && model != spec.model) {
    reject(
        "{}: the vocabulary is not of the kind that its model's tokenizer takes; set tokenizer_class to "
        "\"PreTrainedTokenizerFast\" in tokenizer_config.json",
        folder);
  }
  spec.has_model_class = model || !tokenizer.is_set();
  if (!spec.has_model_class) {
    read_added_tokens(folder, tokenizer, config, spec);
  } else if (spec.model == Spec::Model::bpe) {
    make_bpe_tokenizer(folder, tokenizer, config, kind == TokenizerClass::qwen2, spec);
  } else {
    make_bert_tokenizer(folder, tokenizer, config, spec);
  }
  check_coverage(folder, spec);

  if (const Field side = config["truncation_side"]; side.is_set()) {
    if (side.text() != "left" && side.text() != "right") side.reject_as_not("left or right");
    spec.truncate_left = side.text() == "left";
  }
  Json others = Json::object();
  for (const char* key :
       {"chat_template", "padding_side", "clean_up_tokenization_spaces", "pad_to_multiple_of"}) {
    if (config[key].is_set()) others[key] = config[key].json();
  }
  spec.other_options = dump(others);
  // "No limit" is written as 10^30.
  if (const Json& length = config["model_max_length"].json();
      length.is_number_unsigned() && length <= INT32_MAX)
    spec.model_max_length = length.get<std::int64_t>();
  return spec;
}

}  // namespace lockstep::detail::tokenize
