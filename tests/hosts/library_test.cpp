#include <mutex>
#include <set>

#include <thread>

#include "collectives/group/connect.h"
#include "lockstep/models.h"
#include "lockstep/predictor.h"
#include "lockstep/weights.h"
#include "runtime/core/fail.h"
#include "runtime/core/file.h"
#include "runtime/device/backends.h"
#include "tests/support/files.h"
#include "tests/support/models.h"

// A library program under mpirun -n 2. The first process has one device, and the second two.
namespace lockstep::test {
namespace {

/// Without mpirun, LOCKSTEP_TEST_PROCESS gives this process's index, and the two meet through files.
[[maybe_unused]] const bool kHasOwnExchange = [] {
  const char* const index = std::getenv("LOCKSTEP_TEST_PROCESS");
  if (index == nullptr) return false;
  const auto all_gather = [index, round = 0](const std::string& own) mutable {
    detail::replace_file(fmt::format("said-{}-{}", ++round, index), own);
    std::vector<std::string> all;
    for (const std::string& file : {fmt::format("said-{}-0", round), fmt::format("said-{}-1", round)}) {
      detail::poll_until([&] { return detail::path_exists(file); });
      all.push_back(read_bytes(file));
    }
    return all;
  };
  join_processes({.index = std::stoi(index), .count = 2, .all_gather = all_gather});
  return true;
}();

class AcrossProcesses : public testing::Test {
 protected:
  void SetUp() override {
    if (this_process().count != 2) GTEST_SKIP() << "run this under mpirun -n 2";
  }

  static bool is_first() { return this_process().index == 0; }
  static Group spread() { return connect(is_first() ? "cpu:1" : "cpu:2", {.timeout_seconds = 60}); }

  /// One device that knows nothing of the other process.
  static Group alone() {
    static detail::ProcessGroup processes(nullptr);
    return make_group(processes, {{"cpu:0", [] { return detail::open_cpu(0); }}}, detail::Links::copies, {});
  }

  Loader loader{random_data(100), {.batch_size = 48, .seed = 3}};
};

TEST_F(AcrossProcesses, EveryResultIsThatOfOneDevice) {
  const auto results = [&](const Group& group, const Placement& placement) {
    DataParallel engine(group, awkward_model(), awkward_recipe(), placement);
    const Tensor untrained = engine.predict(loader.batch(0));  // so that training must move the state
    std::string all = train_until(4, engine, loader);
    all += fingerprint(engine.gradients());
    all += fingerprint(engine.weights());
    all += fingerprint({{"before", untrained}, {"after", engine.predict(loader.batch(2))}});
    return all + testing::PrintToString(engine.evaluate(loader).loss);
  };
  const std::string expected = results(alone(), {});
  EXPECT_EQ(results(spread(), {}), expected);
  EXPECT_EQ(results(spread(),
                    {.shares = Shares::fixed({0, 5, 2}), .bucket_bytes = 1, .output_rank = 2, .workers = 1}),
            expected);
}

TEST_F(AcrossProcesses, EachReadsOnlyItsOwnSamples) {
  std::mutex mutex;
  std::set<std::int64_t> read;
  const Loader ordered(watched(random_data(96),
                               [&](auto samples) {
                                 const std::lock_guard lock(mutex);
                                 read.insert(samples.begin(), samples.end());
                               }),
                       {.batch_size = 48, .shuffle = false});
  {
    DataParallel engine(spread(), awkward_model(), awkward_recipe(),
                        {.shares = Shares::even(), .workers = 2});
    train_until(2, engine, ordered);
  }
  std::erase_if(read,
                [](std::int64_t sample) { return sample < 4; });  // the example from which memory is planned
  EXPECT_EQ(read.size(), is_first() ? 28 : 64);
  for (const std::int64_t sample : read) EXPECT_EQ(sample % 48 < 16, is_first()) << sample;
}

TEST_F(AcrossProcesses, OnlyTheFirstNeedsTheCheckpoints) {
  const TempFolder own;
  DataParallel unbroken(alone(), awkward_model(), awkward_recipe());
  train_until(5, unbroken, loader);
  for (const std::int64_t end : {2, 5}) {
    DataParallel engine(spread(), awkward_model(), awkward_recipe(), {.bucket_bytes = 20000});
    EXPECT_EQ(engine.resume_if_present(own.path()), end == 5);
    train_until(end, engine, loader);
    engine.save(own.path());
  }
  if (!is_first()) {
    EXPECT_THAT(names_in(own.path()), testing::IsEmpty());
    return;
  }
  DataParallel resumed(alone(), awkward_model(), awkward_recipe());
  ASSERT_TRUE(resumed.resume_if_present(own.path()));
  EXPECT_EQ(state_of(resumed), state_of(unbroken));
}

TEST_F(AcrossProcesses, StreamAnAdaptersCheckpointAndShareTheFirstOnesFailure) {
  const TempFolder own;
  Recipe recipe = awkward_recipe();
  recipe.lora.rank = 2;
  DataParallel unbroken(alone(), mlp({24, {16}, 5}), recipe);
  train_until(5, unbroken, loader);
  for (const std::int64_t end : {2, 5}) {
    DataParallel engine(spread(), mlp({24, {16}, 5}), recipe);
    EXPECT_EQ(engine.resume_if_present(own.path()), end == 5);
    train_until(end, engine, loader);
    const auto write_nowhere = [&](const Tensors& model, const Tensors&) {
      fingerprint(model);
      save_safetensors(own / "missing/model.safetensors", model);
    };
    EXPECT_THAT(error_of([&] { engine.stream_weights(write_nowhere); }), Mentions({"missing"}));
    engine.save(own.path(), {.snapshot_bytes = 0});
    EXPECT_EQ(engine.fingerprint() == unbroken.fingerprint(), end == 5);
  }
}

TEST_F(AcrossProcesses, ACancelOrABadSampleInOneReachesAllAndHarmsNone) {
  DataParallel engine(spread(), awkward_model(), awkward_recipe());
  const std::stop_source cancel;
  if (!is_first()) cancel.request_stop();
  EXPECT_EQ(engine.step(loader.batch(0), cancel.get_token()).outcome, StepResult::Outcome::cancelled);
  const Loader spoilt(watched(random_data(48),
                              [](auto samples) {
                                if (samples[0] == 44) throw InputError("cat/45.jpg is cut short");
                              }),
                      {.batch_size = 48, .shuffle = false});
  EXPECT_THAT(error_of([&] { engine.step(spoilt.batch(0)); }), Mentions({"process 1 on", "cat/45.jpg"}));
  DataParallel twin(alone(), awkward_model(), awkward_recipe());
  EXPECT_EQ(train_until(2, engine, loader), train_until(2, twin, loader));
}

TEST_F(AcrossProcesses, DisagreementsAreRefusedWithTheDifference) {
  const Group group = spread();
  Recipe recipe = awkward_recipe();
  recipe.seed = 40 + this_process().index;
  EXPECT_THAT(error_of([&] { const DataParallel refused(group, awkward_model(), recipe); }),
              Mentions({"process 1 on", "seed: 40 -> 41"}));
  DataParallel engine(group, awkward_model(), awkward_recipe());
  const Loader other(random_data(100, 1 + this_process().index), {.batch_size = 48});
  EXPECT_THAT(error_of([&] { engine.step(other.batch(0)); }), Mentions({"their batches", "digest"}));
  EXPECT_THAT(error_of([&] { engine.step(loader.batch(this_process().index)); }), Mentions({"indices"}));
  EXPECT_THAT(error_of([&] { engine.predict({other.batch(0).dataset, {0, 1}}); }), Mentions({"digest"}));
  EXPECT_THAT(error_of([] { const Predictor refused({}); }), Mentions({"LOCKSTEP_MPI=0"}));
  const Tensors weights = engine.weights();
  weights.begin()->second.values<float>()[0] = is_first() ? 1 : 2;
  EXPECT_THAT(error_of([&] { engine.load_weights(weights); }), Mentions({"weights to load"}));
  EXPECT_EQ(engine.step(loader.batch(0)).step, 1);
}

TEST_F(AcrossProcesses, AllReduceAndAnySpanThem) {
  const Group group = spread();
  const float leaves[] = {1e8F, 3, -1e8F, 3, 5, 0.25F, 7};
  const int starts[] = {0, 3, 6, 7};
  std::vector<float> sums(3);
  std::vector<Addends> parts;
  for (const int rank : group.local_ranks()) {
    parts.push_back({.sum = &sums[rank]});
    for (int leaf = starts[rank]; leaf < starts[rank + 1]; ++leaf)
      parts.back().leaves.push_back(&leaves[leaf]);
  }
  group.all_reduce(parts, 1);
  EXPECT_EQ(sums, (is_first() ? std::vector<float>{12.25F, 0, 0} : std::vector<float>{0, 12.25F, 12.25F}));
  EXPECT_TRUE(group.any(!is_first()));
  EXPECT_FALSE(group.any(false));
}

// Each of these ends the job, so it gets an mpirun of its own.
using Fatal = AcrossProcesses;

TEST_F(Fatal, AThrowOnOneDeviceIsTheCauseEverywhere) {
  const Group group = spread();
  DataParallel engine(group, awkward_model(), awkward_recipe());
  const Loader faulty(watched(random_data(48),
                              [](auto samples) {
                                if (samples[0] == 44) throw std::runtime_error("the disk is on fire");
                              }),
                      {.batch_size = 48, .shuffle = false});
  EXPECT_EQ(error_of<Error>([&] { engine.step(faulty.batch(0)); }),
            group.device_name(2) + ": the disk is on fire");
}

TEST_F(Fatal, DifferentCallsAreNamed) {
  const Group group = spread();
  DataParallel engine(group, awkward_model(), awkward_recipe());
  EXPECT_THAT(error_of<Error>([&] { is_first() ? void(engine.weights()) : void(group.any(true)); }),
              Mentions({"out of step", "weights", "Group::any"}));
}

TEST_F(Fatal, AProcessThatFreezesAtTheEnd) {
  EXPECT_EQ(connect("cpu:1", {.timeout_seconds = 2}).size(), 2);
  if (!is_first()) std::this_thread::sleep_for(std::chrono::seconds(200));
}

TEST_F(Fatal, AProcessThatEndsEarlyIsNamed) {
  const Group group = spread();
  EXPECT_EQ(group.size(), 3);
  if (!is_first()) return;
  EXPECT_THAT(error_of<Error>([&] { group.any(true); }), Mentions({"process 1 on", "has ended"}));
}

}  // namespace
}  // namespace lockstep::test
