#include "engine/checkpoint_folder.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>

#include "lockstep/weights.h"
#include "runtime/core/hash.h"
#include "tests/support/files.h"
#include "tests/support/models.h"

// The program is linked with --wrap for these calls, so that the n-th of them can fail or be the last.
namespace {

enum class Disaster { full_disk, kill };
thread_local Disaster disaster = Disaster::full_disk;
thread_local int calls_until_disaster = -1;
thread_local std::string calls;

bool strikes(char call) {
  calls += call;
  if (calls_until_disaster < 0 || calls_until_disaster-- > 0) return false;
  if (disaster == Disaster::kill) raise(SIGKILL);
  errno = ENOSPC;
  return true;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
ssize_t __real_write(int descriptor, const void* bytes, size_t count);
int __real_fsync(int descriptor);
int __real_rename(const char* from, const char* to);
ssize_t __wrap_write(int descriptor, const void* bytes, size_t count) {
  return strikes('w') ? -1 : __real_write(descriptor, bytes, count);
}
int __wrap_fsync(int descriptor) { return strikes('s') ? -1 : __real_fsync(descriptor); }
int __wrap_rename(const char* from, const char* to) { return strikes('r') ? -1 : __real_rename(from, to); }
}
// NOLINTEND(bugprone-reserved-identifier)

namespace lockstep::test {
namespace {

using namespace detail;

Checkpoint checkpoint_at(std::int64_t step) {
  return {.step = step,
          .weights = {{"w", Tensor({9}, random_floats(9, step))}},
          .optimizer = {{"w.m", Tensor({9}, random_floats(9, 50 + step))}},
          .files = {{"note", "n"}}};
}

TEST(CheckpointFolder, SyncsEverythingBeforeTheRenameAndPrunesAfterIt) {
  const TempFolder path;
  CheckpointFolder folder(path.path());
  folder.save(checkpoint_at(1), 1);
  calls.clear();
  folder.save(checkpoint_at(2), 1);
  // Four files, their folder, the rename and its sync; then the old checkpoint's rename and its sync.
  EXPECT_THAT(calls, testing::MatchesRegex("(w+s){4}srsrs"));
  EXPECT_THAT(names_in(path.path()), testing::ElementsAre(".lock", "checkpoint-2"));
}

TEST(CheckpointFolder, SurvivesAKillOrAFullDiskAtEveryCall) {
  for (const Disaster kind : {Disaster::full_disk, Disaster::kill}) {
    int call = 0;
    for (bool struck = true; struck; ++call) {
      const TempFolder path;
      CheckpointFolder(path.path()).save(checkpoint_at(1), 1);
      const auto save = [&] {
        disaster = kind;
        calls_until_disaster = call;
        std::string error = error_of<Error>([&] { CheckpointFolder(path.path()).save(checkpoint_at(2), 1); });
        calls_until_disaster = -1;
        return error;
      };
      if (kind == Disaster::full_disk) {
        const std::string error = save();
        struck = error != "nothing was thrown";
        EXPECT_TRUE(!struck || Mentions({path.path(), "No space left", "free some space"}).Matches(error))
            << error;
      } else if (const pid_t child = fork(); child == 0) {
        save();
        _exit(0);
      } else {
        int status = 0;
        waitpid(child, &status, 0);
        struck = WIFSIGNALED(status);
      }
      const CapturedLog log;
      CheckpointFolder folder(path.path());
      const Checkpoint found = folder.load_newest().value();
      EXPECT_EQ(found.step, call <= 13 ? 1 : 2) << "call " << call;  // the 14th is the rename
      EXPECT_EQ(fingerprint(found.weights), fingerprint(checkpoint_at(found.step).weights));
      EXPECT_EQ(log.text(), "");
      folder.save(checkpoint_at(3), 1);
      EXPECT_THAT(names_in(path.path()), testing::ElementsAre(".lock", "checkpoint-3"));
    }
    EXPECT_EQ(call, 18);
  }
}

TEST(CheckpointFolder, NoticesAFlipOfAnyByteAndAnyMissingFile) {
  const TempFolder path;
  CheckpointFolder(path.path()).save(checkpoint_at(1), 1);
  const std::string folder = path / "checkpoint-1/";
  for (const std::string& name : names_in(folder)) {
    const std::string file = folder + name, intact = read_bytes(file);
    for (std::size_t offset = 0; offset < intact.size(); ++offset) {
      flip_byte(file, offset);
      ASSERT_THAT(error_of([&] { read_checkpoint(folder); }), Mentions({name})) << offset;
      write_bytes(file, intact);
    }
    std::filesystem::remove(file);
    EXPECT_THAT(error_of([&] { read_checkpoint(folder); }), Mentions({name}));
    write_bytes(file, intact);
  }
}

TEST(CheckpointFolder, StopsAtANewerFormatRatherThanPassingOverIt) {
  const TempFolder path;
  CheckpointFolder folder(path.path());
  folder.save(checkpoint_at(1), 2);
  folder.save(checkpoint_at(2), 2);
  std::string manifest = read_bytes(path / "checkpoint-2/manifest.json");
  const std::size_t digits = manifest.find("\"checksum\"") + 13;
  manifest.replace(manifest.find("\"format_version\": 1") + 18, 1, "3")
      .replace(digits, 16, std::string(16, '0'));
  write_bytes(path / "checkpoint-2/manifest.json", manifest.replace(digits, 16, to_hex(hash(manifest))));
  EXPECT_THAT(error_of([&] { folder.load_newest(); }), Mentions({"format version 3", "newer Lockstep"}));
}

TEST(CheckpointFolder, KeepsIntactCheckpointsAndRemovesNoDamagedOne) {
  const TempFolder path;
  for (const int step : {1, 2, 3}) CheckpointFolder(path.path()).save(checkpoint_at(step), 3);
  flip_byte(path / "checkpoint-3/note", 0);
  std::filesystem::copy(path / "checkpoint-1", path / "checkpoint-9");
  EXPECT_EQ(CheckpointFolder(path.path()).load_newest()->step, 2);
  CheckpointFolder(path.path()).save(checkpoint_at(4), 2);
  EXPECT_THAT(checkpoint_steps(path.path()), testing::ElementsAre(9, 4, 3, 2));
}

TEST(CheckpointFolder, ChecksForRoom) {
  const TempFolder path;
  const CheckpointFolder folder(path.path());
  EXPECT_NO_THROW(folder.require_room(1000, 2));
  EXPECT_THAT(error_of<Error>([&] { folder.require_room(std::uint64_t{1} << 50, 2); }),
              Mentions({path.path(), "3.00 PiB", "`keep`"}));
}

}  // namespace
}  // namespace lockstep::test
