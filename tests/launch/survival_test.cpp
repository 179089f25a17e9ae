#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <random>
#include <thread>

#include "engine/checkpoint_folder.h"
#include "tests/launch/process.h"

namespace lockstep::test {
namespace {

class Survival : public LaunchTest {
 protected:
  static std::string command(int cpus, const std::string& out) {
    return "launch train --data synthetic --steps 40 --clip 0.3 --dropout 0.1 --resume --cpus " +
           std::to_string(cpus) + " --out " + out;
  }

  std::int64_t steps_logged(const std::string& out) const {
    const std::string metrics = read_bytes(folder / out + "/metrics.jsonl");
    return std::count(metrics.begin(), metrics.end(), '\n');
  }

  void expect_like_the_unbroken_run(const std::string& out) const {
    EXPECT_TRUE(read_bytes(folder / out + "/model.safetensors") ==
                read_bytes(folder / "unbroken/model.safetensors"));
    EXPECT_EQ(steps_logged(out), 41);  // each step once, and the evaluation
    EXPECT_THAT(succeed("launch verify unbroken " + out), Mentions({"The 40 steps"}));
  }
};

// LOCKSTEP_TEST_KILLS=200 is the full check.
TEST_F(Survival, OfKillsAtRandomMoments) {
  const auto start = std::chrono::steady_clock::now();
  succeed(command(2, "unbroken") + " --save-every 2");
  const auto whole_run = std::chrono::steady_clock::now() - start;
  std::mt19937 random(6);
  const int kills = rounds_from("LOCKSTEP_TEST_KILLS", 10);
  int during_saves = 0;
  int kill = 0;
  while (kill < kills || (during_saves == 0 && kill < 4 * kills)) {  // a busy machine can miss a short save
    std::filesystem::remove_all(folder / "run");
    Process victim(folder.path(), command(static_cast<int>(1 + random() % 5), "run") +
                                      " --save-every 2 --keep " + std::to_string(1 + random() % 2));
    std::this_thread::sleep_for(whole_run * (1 + random() % 1000) / 1000);
    const auto is_saving = [&] { return std::filesystem::exists(folder / "run/.checkpoint-being-written"); };
    if (kill % 4 == 0 || kill >= kills) victim.wait_until(is_saving);
    victim.signal(SIGKILL);
    if (victim.finish().status != -SIGKILL) continue;  // it had already finished
    ++kill;
    during_saves += is_saving() ? 1 : 0;
    const Outcome resumed = run(command(static_cast<int>(1 + random() % 5), "run"));
    ASSERT_EQ(resumed.status, 0) << resumed.err;
    EXPECT_THAT(resumed.err, testing::Not(testing::HasSubstr("damaged")));
    expect_like_the_unbroken_run("run");
  }
  EXPECT_GT(during_saves, 0);
  std::printf("%d kills, %d of them during a save\n", kill, during_saves);
}

TEST_F(Survival, OfStopSignalsWithACheckpoint) {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
    const std::string out = "run-" + std::to_string(signal);
    Process process(folder.path(), "launch train --data synthetic --steps 1000000 --cpus 2 --out " + out);
    ASSERT_TRUE(process.wait_until([&] { return steps_logged(out) >= 2; }));
    process.signal(signal);
    EXPECT_EQ(process.finish().status, 128 + signal);
    const std::int64_t step = steps_logged(out);
    EXPECT_THAT(detail::checkpoint_steps(folder / out), testing::ElementsAre(step));
    succeed(fmt::format("launch train --resume --cpus 1 --out {} --stop-after {}", out, step + 2));
    succeed(fmt::format("launch train --data synthetic --steps 1000000 --out twin-{} --stop-after {}", out,
                        step + 2));
    EXPECT_THAT(succeed(fmt::format("launch verify {0} twin-{0}", out)), Mentions({"weights are the same"}));
  }
}

TEST_F(Survival, OfASecondSignalWhichQuitsAtOnce) {
  Process process(folder.path(), "launch train --data synthetic --steps 1000000 --cpus 1 --out run");
  ASSERT_TRUE(process.wait_until([&] { return steps_logged("run") >= 1; }));
  for (const int signal : {SIGSTOP, SIGINT, SIGTERM, SIGCONT})
    process.signal(signal);  // both arrive within one step
  EXPECT_THAT(process.finish().status, testing::AnyOf(128 + SIGINT, 128 + SIGTERM));
  EXPECT_THAT(detail::checkpoint_steps(folder / "run"), testing::IsEmpty());
}

TEST_F(Survival, OfOneSignalThatArrivesTwice) {
  Process process(folder.path(), "launch train --data synthetic --steps 1000000 --cpus 1 --out run");
  ASSERT_TRUE(process.wait_until([&] { return steps_logged("run") >= 1; }));
  process.signal(SIGTERM);
  process.wait_until([&] { return process.err().find("stopping") != std::string::npos; });
  process.signal(SIGTERM);
  EXPECT_EQ(process.finish().status, 128 + SIGTERM);
  EXPECT_THAT(detail::checkpoint_steps(folder / "run"), testing::ElementsAre(steps_logged("run")));
}

TEST_F(Survival, OfASuspensionLongerThanTheDeadline) {
  Process process(
      folder.path(),
      "launch train --data synthetic --steps 100 --cpus 2 --timeout 2 --max-restarts 0 --out run");
  ASSERT_TRUE(process.wait_until([&] { return steps_logged("run") >= 1; }));
  process.signal(SIGSTOP);
  std::this_thread::sleep_for(std::chrono::milliseconds(4500));
  process.signal(SIGCONT);
  EXPECT_EQ(process.finish().status, 0);
}

TEST_F(Survival, OfAFailedSave) {
  succeed(command(2, "unbroken"));
  succeed(command(2, "run") + " --stop-after 10");
  const Outcome failed = run("sh -c 'ulimit -f 2000; exec " + command(1, "run") + " --save-every 5'");
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.err, Mentions({"error: cannot write", "model.safetensors"}));
  EXPECT_THAT(detail::checkpoint_steps(folder / "run"), testing::ElementsAre(10));
  succeed(command(3, "run"));
  expect_like_the_unbroken_run("run");
}

}  // namespace
}  // namespace lockstep::test
