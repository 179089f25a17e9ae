#include <ctime>
#include <future>
#include <numeric>
#include <random>

#include "tests/text/tokenizer_folders.h"

namespace lockstep::test {
namespace {

using detail::Json;
using testing::ElementsAre;

Tokenizer saved_and_loaded(const Tokenizer& tokenizer) {
  const TempFolder folder;
  for (const auto& [name, contents] : tokenizer.files()) write_bytes(folder / name, contents);
  return Tokenizer::load(folder.path());
}

void expect_as_hugging_face(const Tokenizer& tokenizer, const Json& expected) {
  const Json &texts = tokenizer_reference().at("texts"), &inputs = tokenizer_reference().at("inputs");
  for (std::size_t i = 0; i < texts.size(); ++i)
    EXPECT_EQ(Json(tokenizer.encode(texts[i].get<std::string>())), expected.at("ids")[i]) << texts[i];
  EXPECT_EQ(tokenizer.decode(tokenizer.encode(texts[2].get<std::string>())), expected.at("decoded"));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::string text = inputs[i][0];
    std::optional<std::string> pair;
    if (inputs[i][1].is_string()) pair = inputs[i][1].get<std::string>();
    const EncodedText encoded = tokenizer.encode_input(text, pair, inputs[i][2]);
    EXPECT_EQ(Json::array({encoded.ids, encoded.first_segment}), expected.at("inputs")[i]) << inputs[i];
    EXPECT_EQ(encoded.truncated, encoded.ids != tokenizer.encode_input(text, pair, 1000).ids);
  }

  const Tokenizer::SpecialTokens& special = tokenizer.special_tokens();
  const auto as_json = [](std::optional<std::int32_t> id) { return id ? Json(*id) : Json(); };
  EXPECT_EQ(tokenizer.vocabulary_size(), expected.at("size"));
  EXPECT_EQ(as_json(special.pad), expected.at("pad"));
  EXPECT_EQ(as_json(special.mask), expected.at("mask"));
  EXPECT_EQ(as_json(special.end_of_text), expected.at("end_of_text"));
  EXPECT_EQ(Json(special.all), expected.at("special"));
  std::vector<std::int32_t> around = special.before;
  for (const auto& part : {tokenizer.encode("ferry"), special.after})
    around.insert(around.end(), part.begin(), part.end());
  EXPECT_EQ(around, tokenizer.encode_input("ferry", {}, 64).ids);
}

TEST(Tokenizer, GivesWhatAutoTokenizerGivesBeforeAndAfterSaving) {
  ASSERT_FALSE(tokenizer_reference().at("folders").empty());
  for (const auto& folder : tokenizer_reference().at("folders").items()) {
    SCOPED_TRACE(folder.key());
    const Tokenizer tokenizer = tiny_tokenizer(folder.key()), again = saved_and_loaded(tokenizer);
    expect_as_hugging_face(tokenizer, folder.value());
    expect_as_hugging_face(again, folder.value());
    EXPECT_EQ(again.files(), tokenizer.files());
  }
}

TEST(Tokenizer, BytesAreTheirOwnIds) {
  std::vector<std::int32_t> ids(256);
  std::iota(ids.begin(), ids.end(), 0);
  const std::string text(ids.begin(), ids.end());
  for (const Tokenizer& tokenizer : {Tokenizer::bytes(), saved_and_loaded(Tokenizer::bytes())}) {
    EXPECT_EQ(tokenizer.encode(text), ids);
    EXPECT_EQ(tokenizer.decode(ids), text);
    EXPECT_EQ(tokenizer.vocabulary_size(), 256);
    EXPECT_TRUE(tokenizer.special_tokens().all.empty());
    EXPECT_THAT(tokenizer.encode_input("abc", {}, 2).ids, ElementsAre('a', 'b'));
    const EncodedText pair = tokenizer.encode_input("abcd", "e", 4);
    EXPECT_THAT(pair.ids, ElementsAre('a', 'b', '\n', 'e'));
    EXPECT_EQ(pair.first_segment, 3);
  }
}

TEST(Tokenizer, InvalidUtf8SurvivesBpeAndIsDroppedByBert) {
  const Tokenizer gpt2 = tiny_tokenizer("gpt2"), bert = tiny_tokenizer("bert_uncased");
  EXPECT_EQ(bert.encode("fer\xFFry\xED\xA0\x80 \xE6\xB8"), bert.encode("ferry"));
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text(random() % 24, ' ');
    for (char& c : text) c = static_cast<char>(random());
    ASSERT_EQ(gpt2.decode(gpt2.encode(text)), text);
    for (const std::int32_t id : bert.encode(text)) ASSERT_LT(id, bert.vocabulary_size());
  }
}

TEST(Tokenizer, DecodesAddedTokensAsWrittenAndSkipsIdsWithoutAToken) {
  const Tokenizer tokenizer = tiny_tokenizer("bpe_generic");
  std::vector<std::int32_t> ids = tokenizer.encode("a quai→<s>");
  ids.insert(ids.begin() + 1, {-1, 50000});
  EXPECT_EQ(tokenizer.decode(ids), "a quai→<s>");
}

TEST(Tokenizer, RefusesALengthThatTheSpecialTokensOverflow) {
  const Tokenizer bert = tiny_tokenizer("bert_cased");
  EXPECT_EQ(bert.encode_input("a", "b", 3).ids.size(), 3);
  EXPECT_THAT(error_of([&] { bert.encode_input("a", "b", 2); }), Mentions({"2 tokens", "3 special tokens"}));
}

TEST(Tokenizer, AHugeWordTakesNoQuadraticTime) {
  const Tokenizer gpt2 = tiny_tokenizer("bpe_generic"), bert = tiny_tokenizer("bert_legacy"),
                  qwen = tiny_tokenizer("qwen2");
  const std::clock_t start = std::clock();
  for (const char* unit : {"a", " ", "\n", "\xFF", "<|endoftex", "\U0001D16D\U0001D165"}) {
    std::string text;
    while (text.size() < 300'000) text += unit;
    text += "x";
    EXPECT_TRUE(gpt2.decode(gpt2.encode(text)) == text) << unit;
    EXPECT_FALSE(bert.encode(text).empty()) << unit;
    EXPECT_FALSE(qwen.encode(text).empty()) << unit;
  }
  EXPECT_LT(std::clock() - start, 60 * CLOCKS_PER_SEC);  // it needs under one, without a sanitizer
}

TEST(Tokenizer, ServesSeveralThreadsAtOnce) {
  const std::string text = tokenizer_reference().at("texts").dump();
  for (const char* name : {"gpt2", "bert_uncased"}) {
    const Tokenizer tokenizer = tiny_tokenizer(name);
    const std::vector<std::int32_t> expected = tokenizer.encode(text);
    std::vector<std::future<void>> threads(4);
    for (std::future<void>& thread : threads) {
      thread = std::async(std::launch::async, [&] {
        for (int round = 0; round < 50; ++round) ASSERT_EQ(tokenizer.encode(text), expected);
      });
    }
  }
}

}  // namespace
}  // namespace lockstep::test
