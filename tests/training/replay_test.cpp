#include <cmath>

#include "engine/checkpoint.h"
#include "lockstep/diagnostics.h"
#include "tests/support/backend.h"
#include "tests/support/small_run.h"

namespace lockstep::test {
namespace {

class Replay : public testing::Test {
 protected:
  void run(std::int64_t save_every) {
    recipe.dropout = 0.1;
    train({.recipe = recipe, .hardware = hardware(2), .out = folder / "run", .save_every = save_every});
  }

  /// As a faulty card would have left it: with good checksums.
  void nudge(Tensors detail::Checkpoint::*part, const std::string& name) const {
    const std::string path = folder / "run/checkpoint-12";
    std::filesystem::rename(path, folder / "good");
    detail::Checkpoint checkpoint = detail::read_checkpoint(folder / "good");
    Tensor& tensor = (checkpoint.*part).at(name);
    std::vector<float> values = floats_of(tensor.to_host());
    values[0] = std::nextafter(values[0], 9.0F);
    tensor = Tensor(tensor.shape(), values);
    checkpoint.files["recipe.json"] = read_bytes(folder / "good/recipe.json");
    std::filesystem::create_directory(path);
    detail::write_checkpoint(path, checkpoint);
    std::filesystem::remove_all(folder / "good");
  }

  std::string failures() const {
    std::string text;
    for (const Check& check : replay(folder / "run", {}, hardware(3))) {
      if (check.status != Check::Status::passed) text += check.name + ": " + check.detail + "\n";
    }
    return text;
  }

  TempFolder folder;
  RunRecipe recipe = write_small_run(folder);
};

TEST_F(Replay, GoesFromTheOlderCheckpointOnOtherDevicesAndChangesNothing) {
  run(/*save_every=*/4);
  const auto before = names_in(folder / "run");
  const std::vector<Check> checks = replay(folder / "run", {}, hardware(3));
  EXPECT_TRUE(all_passed(checks));
  ASSERT_EQ(checks.size(), 4);
  EXPECT_EQ(checks[0].name, "steps 9 to 12");
  EXPECT_EQ(names_in(folder / "run"), before);
}

TEST_F(Replay, GoesFromTheStartIfThereIsOneCheckpoint) {
  run(/*save_every=*/0);
  const std::vector<Check> checks = replay(folder / "run", {}, hardware(1));
  EXPECT_TRUE(all_passed(checks));
  EXPECT_EQ(checks.at(0).name, "steps 1 to 12");
}

TEST_F(Replay, OfAnExtendedRunNeedsTheCheckpointOfTheExtension) {
  run(/*save_every=*/0);
  train({{.steps = 15}, hardware(1), folder / "run", /*resume=*/true});
  EXPECT_EQ(failures(), "");
  std::filesystem::remove_all(folder / "run/checkpoint-12");
  EXPECT_THAT(error_of([&] { failures(); }), Mentions({"cannot be replayed", "extended"}));
}

TEST_F(Replay, FindsOneWrongBit) {
  run(/*save_every=*/10);
  const std::string name = load_safetensors(folder / "run/model.safetensors").begin()->first;
  nudge(&detail::Checkpoint::optimizer, name + ".exp_avg");
  EXPECT_THAT(failures(), testing::MatchesRegex("its optimizer's state: [^\n]*exp_avg.\n"));
  nudge(&detail::Checkpoint::weights, name);
  EXPECT_THAT(failures(), Mentions({"the weights of", name}));

  std::string metrics = read_bytes(folder / "run/metrics.jsonl");
  metrics.insert(metrics.find("\"loss\": ", metrics.find("\"step\": 11,")) + 8, "1");
  write_bytes(folder / "run/metrics.jsonl", metrics);
  EXPECT_THAT(failures(), Mentions({"step 11 differs: loss"}));
}

}  // namespace
}  // namespace lockstep::test
