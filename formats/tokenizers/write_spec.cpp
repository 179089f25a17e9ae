#include "formats/tokenizers/byte_level.h"
#include "runtime/core/json.h"

namespace lockstep::detail::tokenize {
namespace {

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json added_token_json(const AddedToken& token) {
  return {{"content", token.content},    {"special", token.special},     {"normalized", token.normalized},
          {"lstrip", token.strips_left}, {"rstrip", token.strips_right}, {"single_word", false}};
}

Json post_processor_json(const Spec& spec) {
  Json json{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  for (const auto& [name, pieces] : {std::pair{"single", &spec.single}, {"pair", &spec.pair}}) {
    for (const TemplatePiece& piece : *pieces) {
      Json item;
      if (piece.kind == TemplatePiece::Kind::token) {
        item["SpecialToken"] = {{"id", piece.token}, {"type_id", piece.type}};
        json["special_tokens"][piece.token] = {
            {"id", piece.token}, {"ids", Json::array({piece.id})}, {"tokens", Json::array({piece.token})}};
      } else {
        item["Sequence"] = {{"id", piece.kind == TemplatePiece::Kind::first_text ? "A" : "B"},
                            {"type_id", piece.type}};
      }
      json[name].push_back(item);
    }
  }
  return json;
}

Json pre_tokenizer_json(const Spec& spec, Json byte_level) {
  Json steps = Json::array();
  if (spec.digits != Digits::left_alone)
    steps.push_back({{"type", "Digits"}, {"individual_digits", spec.digits == Digits::one_by_one}});
  if (spec.pattern != WordPattern::gpt2) {
    steps.push_back({{"type", "Split"},
                     {"pattern", {{"Regex", regex_of(spec.pattern)}}},
                     {"behavior", "Isolated"},
                     {"invert", false}});
    byte_level["use_regex"] = false;
  }
  if (steps.empty()) return byte_level;
  steps.push_back(byte_level);
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

Json tokenizer_json(const Spec& spec) {
  Json json{{"version", "1.0"},
            {"truncation", nullptr},
            {"padding", nullptr},
            {"normalizer", nullptr},
            {"added_tokens", Json::array()},
            {"post_processor", post_processor_json(spec)}};
  for (const AddedToken& token : spec.added)
    json["added_tokens"].emplace_back(added_token_json(token))["id"] = token.id;
  if (spec.composes) json["normalizer"]["type"] = "NFC";
  if (spec.normalizer) {
    json["normalizer"] = {{"type", "BertNormalizer"},
                          {"clean_text", spec.normalizer->clean},
                          {"handle_chinese_chars", spec.normalizer->space_chinese},
                          {"strip_accents", or_null(spec.normalizer->strip_accents)},
                          {"lowercase", spec.normalizer->lowercase}};
  }
  Json model{{"vocab", spec.vocabulary}, {"unk_token", or_null(spec.unknown_token)}};
  if (spec.model == Spec::Model::bpe) {
    model.update({{"type", "BPE"}, {"merges", Json::array()}});
    // As strings, which every version of Hugging Face's library reads, unless that would be ambiguous.
    bool needs_pairs = false;
    for (const auto& [left, right] : spec.merges)
      needs_pairs |= (left + right).find(' ') != std::string::npos || left.starts_with("#version");
    for (const auto& [left, right] : spec.merges)
      model["merges"].push_back(needs_pairs ? Json::array({left, right})
                                            : Json(std::string(left).append(" ").append(right)));
    if (spec.ignores_merges) model["ignore_merges"] = true;
    json["decoder"] = {{"type", "ByteLevel"},
                       {"add_prefix_space", spec.add_prefix_space},
                       {"trim_offsets", true},
                       {"use_regex", true}};
    json["pre_tokenizer"] = pre_tokenizer_json(spec, json["decoder"]);
  } else {
    model.update({{"type", "WordPiece"},
                  {"continuing_subword_prefix", spec.continuation_prefix},
                  {"max_input_chars_per_word", spec.longest_word}});
    json["pre_tokenizer"]["type"] = "BertPreTokenizer";
    json["decoder"] = {{"type", "WordPiece"}, {"prefix", spec.continuation_prefix}, {"cleanup", true}};
  }
  json["model"] = std::move(model);
  return json;
}

Json config_json(const Spec& spec) {
  const bool is_bpe = spec.model == Spec::Model::bpe;
  Json json{{"tokenizer_class", !spec.has_model_class                ? "PreTrainedTokenizerFast"
                                : !is_bpe                            ? "BertTokenizer"
                                : spec.pattern == WordPattern::qwen2 ? "Qwen2Tokenizer"
                                                                     : "GPT2Tokenizer"},
            {"truncation_side", spec.truncate_left ? "left" : "right"},
            {"added_tokens_decoder", Json::object()},
            {"model_input_names", is_bpe ? Json::array({"input_ids", "attention_mask"})
                                         : Json::array({"input_ids", "token_type_ids", "attention_mask"})}};
  for (const AddedToken& token : spec.added)
    json["added_tokens_decoder"][std::to_string(token.id)] = added_token_json(token);
  // Null, or a role that was taken away would get its class's default back.
  for (const char* role : {"bos_token", "eos_token", "unk_token", "pad_token", "mask_token"})
    json[role] = nullptr;
  for (const auto& [role, content] : spec.roles) json[role] = content;
  if (spec.model_max_length) json["model_max_length"] = *spec.model_max_length;
  if (is_bpe) {
    json["add_prefix_space"] = spec.add_prefix_space;
    json["clean_up_tokenization_spaces"] = false;
  } else if (spec.normalizer) {
    json["do_lower_case"] = spec.normalizer->lowercase;
    json["strip_accents"] = or_null(spec.normalizer->strip_accents);
    json["tokenize_chinese_chars"] = spec.normalizer->space_chinese;
  }
  if (!spec.extra_special.empty()) json["additional_special_tokens"] = spec.extra_special;
  json.update(Json::parse(spec.other_options));
  return json;
}

}  // namespace

std::map<std::string, std::string> write_spec(const Spec& spec) {
  return {{"tokenizer.json", dump(tokenizer_json(spec), -1) + "\n"},
          {"tokenizer_config.json", dump(config_json(spec)) + "\n"}};
}

}  // namespace lockstep::detail::tokenize
