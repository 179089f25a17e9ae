#include <algorithm>

#include "formats/tokenizers/byte_level.h"
#include "formats/tokenizers/readers.h"

namespace lockstep::detail::tokenize {
namespace {

using Kind = TemplatePiece::Kind;

/// The items of a Sequence, or else the one step itself.
std::vector<Field> steps_of(const Field& stage, const char* list) {
  if (!stage.is_set()) return {};
  if (stage["type"].text_or("") != "Sequence") return {stage};
  std::vector<Field> steps;
  stage[list].for_each_item([&](const Field& step) { steps.push_back(step); });
  return steps;
}

WordPattern read_split(const Field& split) {
  if (split["behavior"].text() != "Isolated")
    split["behavior"].reject_as_unsupported("the behavior Isolated");
  split["invert"].require_off();
  const Field regex = split["pattern"]["Regex"];
  for (const WordPattern pattern : {WordPattern::gpt2, WordPattern::llama3, WordPattern::qwen2}) {
    if (regex.text_or("") == regex_of(pattern)) return pattern;
  }
  regex.reject_as_unsupported("the pattern of GPT-2, Llama 3 or Qwen2");
}

/// ByteLevel, which may follow Digits, a Split, or both.
void read_byte_level(const Field& splitter, Spec& spec) {
  const std::vector<Field> steps = steps_of(splitter, "pretokenizers");
  auto step = steps.begin();
  const auto is_next = [&](const char* type) {
    return step != steps.end() && (*step)["type"].text_or("") == type;
  };
  if (is_next("Digits"))
    spec.digits = (*step++)["individual_digits"].flag() == true ? Digits::one_by_one : Digits::in_runs;
  const bool has_split = is_next("Split");
  if (has_split) spec.pattern = read_split(*step++);
  if (!is_next("ByteLevel") || step + 1 != steps.end())
    (step != steps.end() ? steps.back() : splitter)["type"].reject_as_unsupported(
        "the ByteLevel pre-tokenizer before BPE, after at most Digits and a Split");
  const Field own_pattern = (*step)["use_regex"], prefix = (*step)["add_prefix_space"];
  if (own_pattern.flag().value_or(true) == has_split)
    own_pattern.reject_as_unsupported("that option on, or off after a Split");
  spec.add_prefix_space = prefix.flag().value_or(true);
  if (spec.add_prefix_space && steps.size() > 1) prefix.reject_as_unsupported("that option off");
}

void read_bpe(const Field& root, Spec& spec) {
  const Field model = root["model"];
  read_byte_level(root["pre_tokenizer"], spec);
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    model[option].require_off();
  }
  if (model["unk_token"].is_set()) {
    model["fuse_unk"].require_off();
    spec.unknown_token = model["unk_token"].text();
  }
  spec.ignores_merges = model["ignore_merges"].flag().value_or(false);
  spec.vocabulary = read_vocabulary(model["vocab"]);
  read_merges(model["merges"], spec);
}

void read_wordpiece(const Field& root, Spec& spec) {
  const Field model = root["model"], splitter = root["pre_tokenizer"]["type"];
  if (splitter.text_or("") != "BertPreTokenizer")
    splitter.reject_as_unsupported("BertPreTokenizer before WordPiece");
  spec.model = Spec::Model::wordpiece;
  spec.unknown_token = model["unk_token"].text();
  spec.continuation_prefix = model["continuing_subword_prefix"].text_or(spec.continuation_prefix);
  if (const Field longest = model["max_input_chars_per_word"]; longest.is_set())
    spec.longest_word = longest.number(INT32_MAX);
  spec.vocabulary = read_vocabulary(model["vocab"]);
}

void read_normalizer(const Field& normalizer, Spec& spec) {
  const std::string& type = normalizer["type"].text();
  if ((type != "BertNormalizer" && type != "NFC") || spec.normalizer || spec.composes)
    normalizer["type"].reject_as_unsupported("BertNormalizer, NFC, or no normalizer");
  spec.composes = type == "NFC";
  if (spec.composes) return;
  spec.normalizer = {.clean = normalizer["clean_text"].flag().value_or(true),
                     .space_chinese = normalizer["handle_chinese_chars"].flag().value_or(true),
                     .lowercase = normalizer["lowercase"].flag().value_or(true),
                     .strip_accents = normalizer["strip_accents"].flag()};
}

Template read_template(const Field& items, const Field& special_tokens, bool is_pair) {
  Template pieces;
  std::string texts;
  items.for_each_item([&](const Field& item) {
    if (const Field text = item["Sequence"]; text.is_set()) {
      texts += text["id"].text() + ";";
      pieces.push_back(
          {text["id"].text() == "A" ? Kind::first_text : Kind::second_text, text["type_id"].number(1)});
      return;
    }
    const Field token = item["SpecialToken"];
    const std::string& name = token["id"].text();
    const Field ids = special_tokens[name]["ids"];
    if (ids.json().size() != 1) ids.reject_as_unsupported("one id for each token of its template");
    ids.for_each_item([&](const Field& id) {
      pieces.push_back({Kind::token, token["type_id"].number(1), name, id.number(kMaxId)});
    });
  });
  const auto by_type = [](const TemplatePiece& a, const TemplatePiece& b) { return a.type < b.type; };
  if (texts != (is_pair ? "A;B;" : "A;") || !std::is_sorted(pieces.begin(), pieces.end(), by_type))
    items.reject_as_unsupported("a template that has each text once, in order, and type 0 before type 1");
  return pieces;
}

TemplatePiece read_token_and_id(const Field& list) {
  std::vector<Field> items;
  list.for_each_item([&](const Field& item) { items.push_back(item); });
  if (items.size() != 2) list.reject_as_not("a token and its id");
  return {Kind::token, 0, items[0].text(), items[1].number(kMaxId)};
}

void read_post_processor(const Field& processor, Spec& spec) {
  const std::string& type = processor["type"].text();
  if (type != "ByteLevel" && spec.single.size() > 1) processor["type"].reject_as_unsupported("one template");
  if (type == "TemplateProcessing") {
    spec.single = read_template(processor["single"], processor["special_tokens"], false);
    spec.pair = read_template(processor["pair"], processor["special_tokens"], true);
  } else if (type == "BertProcessing") {
    const TemplatePiece classifier = read_token_and_id(processor["cls"]),
                        separator = read_token_and_id(processor["sep"]);
    spec.single = bert_template(classifier, separator, false);
    spec.pair = bert_template(classifier, separator, true);
  } else if (type != "ByteLevel") {  // which changes only offsets
    processor["type"].reject_as_unsupported("TemplateProcessing, BertProcessing or ByteLevel");
  }
}

}  // namespace

Template bert_template(const TemplatePiece& classifier, const TemplatePiece& separator, bool is_pair) {
  Template pieces{classifier, {Kind::first_text}, separator};
  if (is_pair)
    pieces.insert(pieces.end(), {{Kind::second_text, 1}, {Kind::token, 1, separator.token, separator.id}});
  return pieces;
}

Spec read_tokenizer_json(const Field& root) {
  Spec spec;
  const Field model = root["model"];
  // The files of the first GPT-2 and BERT models do not name their type.
  const std::string type = model["type"].text_or(model["merges"].is_set()                     ? "BPE"
                                                 : model["max_input_chars_per_word"].is_set() ? "WordPiece"
                                                                                              : "");
  if (type != "BPE" && type != "WordPiece") model["type"].reject_as_unsupported("a BPE or WordPiece model");
  for (const Field& step : steps_of(root["normalizer"], "normalizers")) read_normalizer(step, spec);
  for (const Field& step : steps_of(root["post_processor"], "processors")) read_post_processor(step, spec);
  spec.truncate_left = root["truncation"]["direction"].text_or("Right") == "Left";
  (type == "BPE" ? read_bpe : read_wordpiece)(root, spec);
  return spec;
}

}  // namespace lockstep::detail::tokenize
