#include <filesystem>

#include "tests/text/tokenizer_folders.h"

namespace lockstep::test {
namespace {

std::string load_error(const TempFolder& folder) {
  return error_of([&] { Tokenizer::load(folder.path()); });
}

TEST(TokenizerFiles, AFolderWithoutThemIsToldWhichItNeeds) {
  const TempFolder folder;
  EXPECT_THAT(load_error(folder), Mentions({folder.path(), "tokenizer.json", "vocab.txt"}));
  write_bytes(folder / "vocab.json", tokenizer_data("vocab.json"));
  EXPECT_FALSE(Tokenizer::is_in(folder.path()));
  EXPECT_THAT(load_error(folder), Mentions({folder / "merges.txt"}));
  write_bytes(folder / "merges.txt", tokenizer_data("merges.txt"));
  EXPECT_TRUE(Tokenizer::is_in(folder.path()));
  EXPECT_EQ(Tokenizer::load(folder.path()).files(), tiny_tokenizer("gpt2_files").files());
}

TEST(TokenizerFiles, WhatIsUnsupportedOrWrongIsRefusedByName) {
  struct Case {
    std::string folder, file, patch, named;
  };
  const std::string whole = "tokenizer.json", config = "tokenizer_config.json";
  const Case cases[] = {
      {"gpt2", whole, R"({"model":{"type":"Unigram"}})", "Unigram"},
      {"gpt2", whole, R"({"model":{"dropout":0.1}})", "model.dropout"},
      {"gpt2", whole, R"({"model":{"byte_fallback":true}})", "byte_fallback"},
      {"gpt2", whole, R"({"model":{"byte_fallback":true}})", "byte_fallback"},
      {"gpt2", whole,
       R"({"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Split","behavior":"Isolated","pattern":{"Regex":"a+"}}]}})",
       "Llama 3 or Qwen2"},
      {"gpt2", whole,
       R"({"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"ByteLevel"},{"type":"Punctuation"}]}})",
       "Punctuation"},
      {"gpt2", whole, R"({"model":{"end_of_word_suffix":"</w>"}})", "</w>"},
      {"gpt2", whole, R"({"normalizer":{"type":"NFKC"}})", "NFKC"},
      {"gpt2", whole, R"({"pre_tokenizer":{"type":"Metaspace"}})", "Metaspace"},
      {"gpt2", whole, R"({"pre_tokenizer":{"use_regex":false}})", "use_regex"},
      {"gpt2", whole, R"({"post_processor":{"type":"RobertaProcessing"}})", "RobertaProcessing"},
      {"gpt2", whole, R"({"added_tokens":[{"id":0,"content":"x","single_word":true}]})", "single_word"},
      {"gpt2", whole, R"({"model":{"merges":["q q"]}})", "'qq'"},
      {"gpt2", whole, R"({"model":{"merges":[["q"]]}})", "model.merges[0]"},
      {"gpt2", whole, R"({"model":{"vocab":{"twin":7}}})", "both have the id 7"},
      {"gpt2", whole, R"({"model":{"vocab":{"far":16777216}}})", "16777215"},
      {"gpt2", whole, R"({"model":{"vocab":{")" + std::string(1025, 'x') + R"(":400}}})", "limit of 1024"},
      {"gpt2", "config.json", R"({"model_type":"roberta"})", "roberta"},
      {"gpt2", "config.json", R"({"model_type":"bert"})", "tokenizer_class"},
      {"bpe_generic", whole, R"({"post_processor":{"single":[]}})", "post_processor.single"},
      {"bert_cased", whole, R"({"pre_tokenizer":{"type":"Whitespace"}})", "Whitespace"},
      {"bert_cased", config, R"({"tokenizer_class":"BertJapaneseTokenizer"})", "BertJapaneseTokenizer"},
      {"bert_cased", config, R"({"split_special_tokens":true})", "split_special_tokens"},
      {"bert_cased", config, R"({"do_lower_case":"False"})", "true or false"},
      {"bert_cased", config, R"({"unk_token":"<unk>"})", "<unk>"},
  };
  for (const Case& each : cases) {
    const TempFolder folder;
    write_tokenizer(each.folder, folder);
    detail::Json json = detail::Json::parse(read_bytes(folder / each.file));
    json.merge_patch(detail::Json::parse(each.patch));
    write_bytes(folder / each.file, json.dump());
    EXPECT_THAT(load_error(folder), Mentions({folder.path(), each.named})) << each.patch;
  }
}

TEST(TokenizerFiles, MayHaveAByteOrderMarkAndWindowsLineEnds) {
  for (const auto& [name, file] : {std::pair{"bert_files", "vocab.txt"}, {"gpt2_files", "merges.txt"}}) {
    const TempFolder folder;
    write_tokenizer(name, folder);
    std::string text = "\xEF\xBB\xBF";
    for (const char c : tokenizer_data(file)) text += c == '\n' ? "\r\n" : std::string(1, c);
    write_bytes(folder / file, text);
    EXPECT_EQ(Tokenizer::load(folder.path()).files(), tiny_tokenizer(name).files()) << file;
  }
}

TEST(TokenizerFiles, BlankAndRepeatedLinesKeepTheirIds) {
  const TempFolder folder;
  write_bytes(folder / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n\nb\na\n\n\n");
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_THAT(tokenizer.encode("a b"), testing::ElementsAre(8, 7));
  EXPECT_EQ(tokenizer.vocabulary_size(), 9);
}

TEST(TokenizerFiles, OfAnotherKindAreDiagnosed) {
  const TempFolder folder;
  const std::pair<const char*, const char*> cases[] = {
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"<!DOCTYPE html>", "HTML"},
      {"\xFF\xFE[", "UTF-16"},
      {"[UNK]\ncaf\xE9\n", "line 2 is not UTF-8"},
      {"[UNK]\ra\r", "carriage return"}};
  for (const auto& [contents, cause] : cases) {
    write_bytes(folder / "vocab.txt", contents);
    EXPECT_THAT(load_error(folder), Mentions({folder / "vocab.txt", cause}));
  }
  std::filesystem::resize_file(folder / "vocab.txt", 65 << 20);
  EXPECT_THAT(load_error(folder), Mentions({"over the limit"}));
}

TEST(TokenizerFiles, ThatKeepCaseAreNeverLoweredByDefault) {
  const TempFolder folder;
  write_tokenizer_as_given("bert_default_case", folder);
  EXPECT_THAT(load_error(folder), Mentions({"keeps letter case", "do_lower_case"}));
}

TEST(TokenizerFiles, ThatLackBytesDropThemAsHuggingFaceDoes) {
  const CapturedLog log;
  const TempFolder folder;
  write_bytes(folder / "vocab.json", R"({"a":0,"b":1,"ab":2})");
  write_bytes(folder / "merges.txt", "a b\n");
  EXPECT_THAT(Tokenizer::load(folder.path()).encode("acb c"), testing::ElementsAre(2));
  EXPECT_THAT(log.text(), Mentions({"254 of the 256 bytes"}));
}

}  // namespace
}  // namespace lockstep::test
