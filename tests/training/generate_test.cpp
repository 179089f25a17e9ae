#include <cmath>
#include <filesystem>
#include <set>

#include "lockstep/weights.h"
#include "tests/readers/token_data.h"
#include "tests/support/backend.h"
#include "tests/support/compare.h"
#include "tests/text/tokenizer_folders.h"
#include "training/model_source.h"

namespace lockstep::test {
namespace {

TEST(KeyValueCache, GivesTheLogitsOfTheWholeSequence) {
  class Part final : public Dataset {
   public:
    Part(std::int64_t first, std::int64_t count) : first_(first), count_(count) {}
    std::int64_t size() const override { return 1; }
    std::string digest() const override { return ""; }
    std::vector<Field> fields(std::span<const std::int64_t>) const override {
      return {{"input_ids", DType::i64, {1, count_}}, {"first_position", DType::i64, {1}}};
    }
    void read(std::span<const std::int64_t>, std::span<const Tensor> into) const override {
      std::ranges::copy(counting(count_, first_), into[0].values<std::int64_t>().begin());
      into[1].values<std::int64_t>()[0] = first_;
    }

   private:
    std::int64_t first_, count_;
  };
  for (const std::string name : {"gpt2", "llama", "qwen3"}) {
    for (const Precision precision : {Precision::fp32, Precision::fp16}) {
      const detail::ModelSource model(RunRecipe{.model = test_data("transformers/" + name)});
      const auto logits_in = [&](const std::vector<std::int64_t>& parts) {
        DataParallel engine(devices(1), model.architecture().factory(), {.precision = precision});
        model.load_into(engine, std::nullopt);
        std::vector<float> all;
        std::int64_t first = 0;
        for (const std::int64_t count : parts) {
          const Tensor logits =
              engine.predict({std::make_shared<Part>(std::exchange(first, first + count), count), {0}});
          all.insert(all.end(), logits.values<float>().begin(), logits.values<float>().end());
        }
        return Tensor({std::ssize(all)}, all);
      };
      const Tensor whole = logits_in({40});
      model.architecture().set_cached_positions(40);
      EXPECT_LT(distance(logits_in({33, 1, 1, 5}), whole), precision == Precision::fp32 ? 1e-6 : 2e-3)
          << name;
      EXPECT_THAT(error_of([&] {
                    logits_in({40, 1});
                  }),
                  Mentions({name == "gpt2" ? "slice" : "do not fit a cache"}));
    }
  }
}

class SmallLlama3 : public testing::Test {
 protected:
  SmallLlama3() {
    write_tokenizer("llama3", folder);
    write_bytes(folder / "config.json",
                R"({"model_type": "llama", "vocab_size": 420, "hidden_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 1, "intermediate_size": 8, "max_position_embeddings": 12, "initializer_range": 1})");
    const detail::ModelSource model(recipe);
    save_safetensors(folder / "model.safetensors",
                     DataParallel(connect("cpu:1"), model.architecture().factory()).weights());
    tokenizer.emplace(model.tokenizer());
  }

  Ids as_read(const std::string& text) const {
    const std::vector<std::int32_t> ids = tokenizer->encode_input(text, {}, 100).ids;
    return {ids.begin(), ids.end()};
  }

  /// From the last positions alone, with no cache.
  std::vector<float> next_logits(Ids ids) {
    if (ids.size() > 12) ids.erase(ids.begin(), ids.end() - 12);
    save_safetensors(folder / "ids.safetensors", {{"input_ids", Tensor({1, std::ssize(ids)}, ids)}});
    const std::vector<float> all =
        floats_of(predict({.model = recipe.model, .data = folder / "ids.safetensors"}, hardware(1)).logits);
    return {all.end() - 420, all.end() - 420 + tokenizer->vocabulary_size()};
  }

  TempFolder folder;
  RunRecipe recipe{.model = folder.path()};
  std::optional<Tokenizer> tokenizer;
};

TEST_F(SmallLlama3, GeneratesWhatItPredictsPastItsLastPositionAndUpToAnyEndToken) {
  const GenerateOptions greedy{.prompt = "the gulls leave", .max_new_tokens = 8, .temperature = 0};
  const std::vector<std::int32_t> generated = generate(recipe, greedy, hardware(2)).ids;
  Ids ids = as_read(greedy.prompt);
  ASSERT_EQ(generated.size(), 8);
  ASSERT_LT(ids.size(), 11);
  ASSERT_GT(ids.size(), 5);
  for (const std::int32_t id : generated) {
    const std::vector<float> logits = next_logits(ids);
    EXPECT_EQ(id, std::ranges::max_element(logits) - logits.begin());
    ids.push_back(id);
  }
  write_bytes(folder / "generation_config.json",
              R"({"eos_token_id": [419, )" + std::to_string(generated[0]) + "]}");
  EXPECT_THAT(generate(recipe, greedy, hardware(1)).ids, testing::IsEmpty());
}

TEST_F(SmallLlama3, SamplesAmongTheFewestTokensThatReachTopP) {
  const std::vector<float> logits = next_logits(as_read("the"));
  Ids order = counting(std::ssize(logits));
  std::ranges::sort(order, std::greater(), [&](std::int64_t id) { return logits[id]; });
  const auto weight = [&](std::int64_t id) { return std::exp(logits[id] / 10.0); };
  double total = 0;
  for (const std::int64_t id : order) total += weight(id);
  const double top_p = (weight(order[0]) + weight(order[1]) / 2) / total;
  std::set<std::int64_t> drawn;
  for (recipe.seed = 0; recipe.seed < 10; ++*recipe.seed)
    drawn.insert(
        generate(recipe,
                 {.prompt = "the", .max_new_tokens = 1, .temperature = 10, .top_k = 0, .top_p = top_p},
                 hardware(1))
            .ids.at(0));
  EXPECT_EQ(drawn, (std::set{order[0], order[1]}));
  EXPECT_THAT(error_of([&] { generate(recipe, {.top_p = 0}); }), Mentions({"`top_p`"}));
}

TEST_F(SmallLlama3, StartsEachTextAndPromptWithItsFirstTokenOnce) {
  const auto first_sample = [&](const std::string& rows) {
    write_bytes(*(recipe.data = folder / "rows.jsonl"), rows);
    return read_fields(*open_training_data(recipe), {0}).at("input_ids");
  };
  const std::int64_t begin = as_read("").at(0), end = tokenizer->special_tokens().end_of_text.value(),
                     a = as_read("a").at(1);
  recipe.seq_len = 5;
  EXPECT_EQ(first_sample("{\"text\": \"a\"}\n{\"text\": \"<s>a\"}\n"), (Ids{begin, a, end, begin, a}));
  recipe.seq_len = 12;
  const Ids cut = first_sample(R"({"prompt": "a!a!a!a!a!a!a!a!a", "completion": "a"})");
  EXPECT_THAT(cut, testing::AllOf(testing::SizeIs(12), testing::Contains(begin).Times(1)));
  EXPECT_EQ(cut.front(), begin);
}

}  // namespace
}  // namespace lockstep::test
