#include <filesystem>

#include "lockstep/models.h"
#include "lockstep/weights.h"
#include "runtime/core/storage.h"
#include "tests/support/backend.h"
#include "tests/support/compare.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

class WeightStreams : public testing::Test {
 protected:
  static Recipe with_lora(Precision precision = Precision::fp32) {
    Recipe recipe = awkward_recipe();
    recipe.precision = precision;
    recipe.lora = {.rank = 2, .dropout = 0.1, .targets = {"0"}, .trained_whole = {"4"}};
    return recipe;
  }

  TempFolder folder;
  ModelFactory model = mlp({24, {16, 8}, 5});
  Loader loader{random_data(48), {.batch_size = 12}};
};

TEST_F(WeightStreams, WriteTheCheckpointThatASnapshotDoes) {
  for (const int steps : {0, 2}) {
    DataParallel engine(devices(2), awkward_model(), awkward_recipe());
    train_until(steps, engine, loader);
    engine.save(folder / "copied");
    engine.save(folder / "streamed", {.snapshot_bytes = 0});
    const std::string manifest =
        "/checkpoint-" + std::to_string(steps) + "/manifest.json";  // with every file's checksum
    EXPECT_EQ(read_bytes(folder / "streamed" + manifest), read_bytes(folder / "copied" + manifest));
    EXPECT_EQ(engine.fingerprint(), fingerprint(engine.weights()));
  }
}

TEST(LargeWeightStreams, HoldOneTensorOnTheHostAtATime) {
  constexpr std::int64_t kSide = 2048;
  DataParallel engine(devices(1), mlp({kSide, {kSide, kSide}, kSide}), {.lora = {.rank = 1}});
  std::vector<std::weak_ptr<detail::Storage>> handed_out;
  std::int64_t most_alive = 0;
  Tensors base;
  for (const std::string layer : {"0", "2", "4"}) {
    base[layer + ".bias"] = Tensor::zeros(DType::f32, {kSide});
    base[layer + ".weight"] = detail::deferred(DType::f32, {kSide, kSide}, [&] {
      Tensor values = Tensor::zeros(DType::f32, {kSide, kSide});
      handed_out.push_back(detail::TensorAccess::shared_storage(values));
      most_alive = std::max<std::int64_t>(
          most_alive, std::ranges::count(handed_out, false, &std::weak_ptr<detail::Storage>::expired));
      return values;
    });
  }
  engine.load_weights(base);
  engine.stream_weights([](const Tensors& merged, const Tensors&) { fingerprint(merged); });
  EXPECT_EQ(handed_out.size(), 9);  // for the base's fingerprint, the device and the merge
  EXPECT_EQ(most_alive, 1);
}

TEST_F(WeightStreams, RefuseAFileThatChangesWhileItIsOpen) {
  save_safetensors(folder / "w.safetensors", {{"w", Tensor({2}, std::vector<float>{1, 2})}});
  const Tensors opened = open_weights(folder / "w.safetensors");
  EXPECT_THAT(floats_of(opened.at("w").to_host()), testing::ElementsAre(1, 2));
  std::filesystem::resize_file(folder / "w.safetensors", 1000);
  EXPECT_THAT(error_of([&] { opened.at("w").to_host(); }), Mentions({"w.safetensors", "has changed"}));
}

TEST_F(WeightStreams, MergeAnAdapterIntoAModelThatPredictsTheSame) {
  Tensor adapted;
  {
    DataParallel engine(devices(2), model, with_lora());
    train_until(4, engine, loader);
    adapted = engine.predict(loader.batch(0));
    engine.stream_weights([&](const Tensors& merged, const Tensors& adapter) {
      save_safetensors(folder / "merged.safetensors", merged);
      EXPECT_THAT(adapter, testing::ElementsAre(testing::Key("base_model.model.0.lora_A.weight"),
                                                testing::Key("base_model.model.0.lora_B.weight"),
                                                testing::Key("base_model.model.4.bias"),
                                                testing::Key("base_model.model.4.weight")));
    });
  }
  DataParallel plain(devices(1), model, awkward_recipe());
  const Tensors initial = plain.weights();
  plain.load_weights(open_weights(folder / "merged.safetensors"));
  EXPECT_LT(distance(plain.predict(loader.batch(0)), adapted), 1e-6);
  EXPECT_GT(distance(plain.weights().at("0.weight"), initial.at("0.weight")), 1e-4);
  EXPECT_EQ(distance(plain.weights().at("2.weight"), initial.at("2.weight")), 0);
}

TEST_F(WeightStreams, ResumeAnAdapterOnlyOnItsOwnBase) {
  const Tensors base = DataParallel(connect("cpu:1"), model, {.seed = 77}).weights();
  std::string saved;
  {
    DataParallel engine(devices(2), model, with_lora());
    engine.load_weights(base);
    train_until(2, engine, loader);
    engine.save(folder.path());
    saved = state_of(engine);
  }
  DataParallel engine(devices(1), model, with_lora());
  EXPECT_THAT(error_of([&] { engine.resume_if_present(folder.path()); }),
              Mentions({"checkpoint-2", "load that base first"}));
  engine.load_weights(base);
  ASSERT_TRUE(engine.resume_if_present(folder.path()));
  EXPECT_EQ(state_of(engine), saved);
}

}  // namespace
}  // namespace lockstep::test
