// Each stage on every character, against checksums of what Hugging Face's stages give.
#include "formats/tokenizers/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>
#include <zlib.h>

#include "formats/tokenizers/bert_text.h"
#include "formats/tokenizers/byte_level.h"
#include "formats/tokenizers/compose.h"
#include "tests/text/tokenizer_folders.h"

namespace lockstep::test {
namespace {

namespace tokenize = detail::tokenize;

/// The stage is given 1024 characters at a time, each in place of the pattern's "@".
void expect_checksum(const std::string& name, std::string_view pattern,
                     const std::function<std::string(std::string_view)>& stage) {
  uLong checksum = 0;
  for (char32_t start = 0; start < 0x110000; start += 1024) {
    if (start >= 0xD800 && start < 0xE000) continue;
    std::string text;
    for (char32_t code = start; code < start + 1024; ++code) {
      for (const char c : pattern) c == '@' ? tokenize::append_character(text, code) : text.push_back(c);
    }
    const std::string result = stage(text);
    checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(result.data()), result.size());
  }
  EXPECT_EQ(checksum, detail::Json::parse(tokenizer_data("sweep.json")).at(name)) << name;
}

TEST(EveryCharacter, IsNormalisedAndSplitAsBertDoes) {
  if (std::stoi(utf8proc_unicode_version()) < 15) GTEST_SKIP() << "utf8proc is older than Unicode 15";
  const auto normalizer = [](tokenize::BertNormalizer options) {
    return [options](std::string_view text) { return tokenize::normalize(options, text); };
  };
  expect_checksum("cased", "@", normalizer({.lowercase = false}));
  expect_checksum("lowered", "@",
                  normalizer({.clean = false, .space_chinese = false, .strip_accents = false}));
  expect_checksum(
      "stripped", "a\U0001D16D@\U0001D165",
      normalizer({.clean = false, .space_chinese = false, .lowercase = false, .strip_accents = true}));
  expect_checksum("bert_words", "a@", [](std::string_view text) {
    std::string words;
    for (auto word = tokenize::take_bert_word(text); !word.empty(); word = tokenize::take_bert_word(text))
      words.append(word).append("|");
    return words;
  });
}

TEST(EveryCharacter, IsSplitAsTheByteLevelTokenizersDo) {
  char version[64] = {};
  pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, version);
  if (const int major = std::stoi(version); major < 14 || major > 16)
    GTEST_SKIP() << "PCRE2 follows Unicode " << version << ", not 14 to 16";
  using tokenize::Digits, tokenize::WordPattern;
  const auto splitter = [](WordPattern pattern, Digits digits) {
    return [=](std::string_view text) {
      std::string words;
      tokenize::for_each_word(text, pattern, digits,
                              [&](std::string_view word) { words.append(word).append("|"); });
      return words;
    };
  };
  expect_checksum("gpt2_words", "a@1@!@", splitter(WordPattern::gpt2, Digits::left_alone));
  expect_checksum("llama3_words", "a@1@!@'@a @\n", splitter(WordPattern::llama3, Digits::left_alone));
  expect_checksum("digits", "a @@", splitter(WordPattern::gpt2, Digits::one_by_one));
}

TEST(EveryCharacter, IsComposedAsQwenDoes) {
  expect_checksum("composed", "@a\u0301@\u0323 @\u0308\u1100@\u11A8", tokenize::compose);
}

}  // namespace
}  // namespace lockstep::test
