#include "lockstep/training.h"
#include "tests/cuda_sim/control.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

constexpr std::size_t k24GiB = std::size_t{24} << 30;

TEST(LargePlans, ForAbsentCardsAreThoseOfPresentOnesWithRoomToSpare) {
  const TempFolder folder;
  write_bytes(folder / "llama-3-8b.json",
              R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "num_hidden_layers": 32,
                  "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336, "max_position_embeddings": 8192})");
  RunRecipe recipe{.model = folder / "llama-3-8b.json"};
  const Hardware absent{.planned_cards = {{2, k24GiB}}};
  EXPECT_THAT(plan_training(recipe, absent).refusal, Mentions({"card:0 needs at least"}));

  recipe.lora_rank = 16;
  recipe.seq_len = 1024;
  EXPECT_EQ(plan_training(recipe, {.planned_cards = {{1, k24GiB}}}).refusal, "");
  cuda_sim::reset({.gpus = 2, .arch = {90}, .memory = k24GiB, .executes = false});
  const Plan planned = plan_training(recipe, absent), real = plan_training(recipe, {"cuda:0,1"});
  EXPECT_EQ(planned.refusal, "");
  EXPECT_EQ(planned.precision, "bf16");
  const DeviceMemory &guess = planned.devices.at(1), &truth = real.devices.at(1);
  EXPECT_NEAR(static_cast<double>(guess.weights), 2 * 8.03e9, 2.5e8);
  EXPECT_EQ(std::tuple(guess.weights, guess.gradients, guess.optimizer, guess.activations),
            std::tuple(truth.weights, truth.gradients, truth.optimizer, truth.activations));
  EXPECT_GE(guess.workspace, truth.workspace);
  EXPECT_LE(guess.available, truth.available);
}

}  // namespace
}  // namespace lockstep::test
