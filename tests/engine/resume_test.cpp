#include <filesystem>
#include <mutex>
#include <set>

#include "engine/checkpoint.h"
#include "lockstep/models.h"
#include "lockstep/weights.h"
#include "tests/support/backend.h"
#include "tests/support/compare.h"
#include "tests/support/files.h"
#include "tests/support/models.h"

namespace lockstep::test {
namespace {

class Resume : public testing::Test {
 protected:
  static DataParallel engine_on(int count, const Recipe& recipe = awkward_recipe()) {
    return {devices(count), awkward_model(), recipe};
  }

  void save_steps(std::initializer_list<int> steps) {
    DataParallel engine = engine_on(2);
    for (const int step : steps) {
      train_until(step, engine, loader);
      engine.save(folder.path());
    }
  }

  TempFolder folder;
  Loader loader{random_data(30), {.batch_size = 12, .seed = 3}};
};

TEST_F(Resume, AfterEveryStepOnAnotherDeviceCount) {
  DataParallel unbroken = engine_on(1);
  const std::string expected = train_until(9, unbroken, loader);
  std::string log;
  for (int step = 0; step < 9; ++step) {
    DataParallel engine = engine_on(1 + step % 3);
    EXPECT_EQ(engine.resume_if_present(folder.path()), step > 0);
    log += train_until(step + 1, engine, loader);
    engine.save(folder.path());
    if (step < 8) continue;
    EXPECT_EQ(state_of(engine), state_of(unbroken));
  }
  EXPECT_EQ(log, expected);
  EXPECT_THAT(names_in(folder.path()), testing::ElementsAre(".lock", "checkpoint-8", "checkpoint-9"));
}

TEST_F(Resume, KeepsTheOptimizerThroughEvaluationAndASaveBeforeAnyStep) {
  save_steps({3});
  DataParallel unbroken = engine_on(1), engine = engine_on(3);
  train_until(3, unbroken, loader);
  engine.resume_if_present(folder.path());
  engine.evaluate(loader);
  EXPECT_EQ(state_of(engine), state_of(unbroken));
  EXPECT_EQ(train_until(5, engine, loader), train_until(5, unbroken, loader));
  EXPECT_EQ(state_of(engine), state_of(unbroken));
}

TEST_F(Resume, ACheckpointsBytesDoNotDependOnThePlacementOrOnLaterSteps) {
  save_steps({2});
  const TempFolder other;
  DataParallel engine(devices(3), awkward_model(), awkward_recipe(), {.bucket_bytes = 1});
  train_until(2, engine, loader);
  engine.save_in_background(other.path());
  train_until(4, engine, loader);
  engine.wait_for_save();
  for (const std::string file : {"/manifest.json", "/model.safetensors", "/optimizer.safetensors"}) {
    EXPECT_TRUE(read_bytes(other / "checkpoint-2" + file) == read_bytes(folder / "checkpoint-2" + file))
        << file;
  }
}

TEST_F(Resume, AtStepOneMillionReadsNoSkippedSample) {
  save_steps({1});
  detail::Checkpoint checkpoint = detail::read_checkpoint(folder / "checkpoint-1");
  checkpoint.step = 1'000'000;
  std::filesystem::create_directory(folder / "checkpoint-1000000");
  detail::write_checkpoint(folder / "checkpoint-1000000", checkpoint);

  std::mutex mutex;
  std::set<std::int64_t> read;
  const Loader counting(watched(random_data(30),
                                [&](auto samples) {
                                  const std::lock_guard lock(mutex);
                                  read.insert(samples.begin(), samples.end());
                                }),
                        {.batch_size = 12, .seed = 3});
  DataParallel engine = engine_on(2);
  engine.resume_if_present(folder.path());
  const Samples batch = counting.batch(engine.steps());
  EXPECT_EQ(engine.step(batch).step, 1'000'001);
  EXPECT_THAT(read, testing::UnorderedElementsAreArray(batch.indices));
}

TEST_F(Resume, RefusesAnotherRecipeModelOrDataAndShowsTheDifference) {
  save_steps({2});
  const auto refusal = [&](const Recipe& recipe) {
    return error_of([&] { engine_on(1, recipe).resume_if_present(folder.path()); });
  };
  Recipe faster = awkward_recipe(), shorter = awkward_recipe();
  std::get<AdamW>(faster.optimizer).lr = 0.02;
  shorter.schedule.total_steps = 50;
  EXPECT_THAT(refusal(faster), Mentions({"checkpoint-2", "lr: 0.01 -> 0.02"}));
  EXPECT_THAT(refusal(shorter), Mentions({"steps: 100 -> 50"}));
  EXPECT_THAT(
      error_of([&] {
        DataParallel(devices(1), mlp({24, {8}, 5}), awkward_recipe()).resume_if_present(folder.path());
      }),
      Mentions({"missing: 0.weight"}));

  DataParallel engine = engine_on(1);
  engine.resume_if_present(folder.path());
  EXPECT_THAT(
      error_of([&] { engine.step(Loader(random_data(30, 2), {.batch_size = 12, .seed = 3}).batch(2)); }),
      Mentions({"data has changed", "digest: "}));
  EXPECT_THAT(error_of([&] { engine.step(Loader(random_data(30), {.batch_size = 8, .seed = 3}).batch(2)); }),
              Mentions({"batch_size: 12 -> 8"}));
  EXPECT_EQ(engine.step(loader.batch(2)).step, 3);
}

TEST_F(Resume, PassesOverADamagedCheckpointAndDeletesNothing) {
  save_steps({1, 2});
  const std::string intact = read_bytes(folder / "checkpoint-2/optimizer.safetensors");
  flip_byte(folder / "checkpoint-2/optimizer.safetensors", intact.size() / 2);
  const CapturedLog log;
  DataParallel engine = engine_on(3);
  engine.resume_if_present(folder.path());
  EXPECT_EQ(engine.steps(), 1);
  EXPECT_THAT(log.text(), Mentions({"checkpoint-2/optimizer.safetensors does not match its checksum"}));
  train_until(2, engine, loader);
  engine.save(folder.path());
  EXPECT_THAT(names_in(folder.path()),
              testing::ElementsAre(".lock", "checkpoint-1", "checkpoint-2", "checkpoint-2.damaged"));
  EXPECT_TRUE(read_bytes(folder / "checkpoint-2/optimizer.safetensors") == intact);
}

TEST_F(Resume, RefusesASecondEngineAndASaveBehindALaterCheckpoint) {
  save_steps({2});
  DataParallel second = engine_on(1);
  {
    DataParallel first = engine_on(1);
    first.resume_if_present(folder.path());
    EXPECT_THAT(error_of([&] { second.resume_if_present(folder.path()); }),
                Mentions({folder.path(), "in use by another run"}));
  }
  EXPECT_THAT(error_of([&] { second.save(folder.path()); }),
              Mentions({"cannot save step 0", "checkpoint-2"}));
}

// Every later version must pass this, with these files as they are.
TEST_F(Resume, OpensTheCommittedCheckpointOfFormat1) {
  std::filesystem::copy(test_data("format-1/checkpoint-2"), folder / "checkpoint-2");
  DataParallel engine(devices(2), mlp({4, {6}, 3}),
                      {.seed = 5,
                       .micro_batch = 2,
                       .optimizer = AdamW{.lr = 0.01},
                       .schedule = {Schedule::Kind::cosine, 0, 4}});
  ASSERT_TRUE(engine.resume_if_present(folder.path()));
  EXPECT_EQ(engine.steps(), 2);
  EXPECT_EQ(fingerprint(engine.weights()),
            fingerprint(load_safetensors(folder / "checkpoint-2/model.safetensors")));
  const Tensors saved = load_safetensors(folder / "checkpoint-2/optimizer.safetensors");

  EXPECT_EQ(fingerprint(optimizer_state_of(engine)), fingerprint(saved));
  train_until(4, engine,
              Loader(open_dataset(test_data("format-1/data.safetensors")), {.batch_size = 8, .seed = 5}));
  const Tensors weights = engine.weights();
  for (const auto& [name, expected] : load_safetensors(test_data("format-1/final.safetensors"))) {
    EXPECT_THAT(floats_of(weights.at(name)),
                testing::Pointwise(testing::FloatNear(1e-5F), floats_of(expected)))
        << name;
  }
}

// The same for an adapter, whose base is that checkpoint's model.
TEST_F(Resume, OpensTheCommittedCheckpointOfFormat2) {
  std::filesystem::copy(test_data("format-2/checkpoint-2"), folder / "checkpoint-2");
  DataParallel engine(devices(2), mlp({4, {6}, 3}),
                      {.seed = 5, .micro_batch = 2, .optimizer = AdamW{.lr = 0.01}, .lora = {.rank = 2}});
  engine.load_weights(open_weights(test_data("format-1/checkpoint-2")));
  ASSERT_TRUE(engine.resume_if_present(folder.path()));
  EXPECT_EQ(engine.fingerprint(),
            fingerprint(load_safetensors(folder / "checkpoint-2/adapter_model.safetensors")));
  train_until(4, engine,
              Loader(open_dataset(test_data("format-1/data.safetensors")), {.batch_size = 8, .seed = 5}));
  const Tensors weights = engine.weights();
  for (const auto& [name, expected] : load_safetensors(test_data("format-2/final.safetensors")))
    EXPECT_LT(distance(weights.at(name), expected), 1e-5) << name;
}

}  // namespace
}  // namespace lockstep::test
