// Where a step's time goes on CPU devices, kernel by kernel.
//
//   profile_benchmark MODEL PRECISION BATCH MICRO_BATCH [TOKENS_OR_PIXELS [DEVICES [STEPS]]]
//
// The fixed tree's only work is `Fold`, so that row bounds what it costs over any way of accumulating.
// The peak is the best rate of a product that stays in the cache, on as many cores at once.
#include <fmt/core.h>

#include <algorithm>
#include <future>

#include "benchmarks/kernel_name.h"
#include "collectives/group/connect.h"
#include "runtime/core/clock.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/device/flops.h"
#include "training/setup.h"

namespace {

using namespace lockstep;
using namespace lockstep::detail;

struct Account {
  double seconds = 0, flops = 0, calls = 0;
};
using Accounts = std::map<std::string, Account>;

class TimedDevice final : public cpu::CpuDevice {
 public:
  explicit TimedDevice(Accounts& accounts) : CpuDevice(0), accounts_(accounts) {}

  void run(const Kernel& kernel, Queue queue) override {
    const double start = now();
    CpuDevice::run(kernel, queue);
    const double seconds = now() - start;
    Account& account = accounts_[kernel_name(kernel)];
    account = {account.seconds + seconds, account.flops + product_flops(kernel), account.calls + 1};
  }

 private:
  Accounts& accounts_;
};

double product_peak(std::int64_t cores) {
  const auto on_one_core = [] {
    constexpr std::int64_t kRows = 192, kColumns = 256, kTerms = 240, kRepeats = 400;
    cpu::CpuDevice device(0);
    const std::vector<float> factor(kTerms * kColumns, 1);
    const Buffer out = device.allocate(float_bytes(kRows * kColumns));
    const Matmul product{out.data(), factor.data(), factor.data(), nullptr, kRows, kColumns, kTerms};
    const double start = now();
    for (int i = 0; i < kRepeats; ++i) device.run(product, Queue::compute);
    return kRepeats * product_flops(product) / (now() - start);
  };
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    std::vector<std::future<double>> rates(cores);
    for (auto& rate : rates) rate = std::async(std::launch::async, on_one_core);
    double total = 0;
    for (auto& rate : rates) total += rate.get();
    best = std::max(best, total);
  }
  return best;
}

void profile(const std::vector<std::string>& words) {
  const auto number = [&](std::size_t i, std::int64_t usual) {
    return i < words.size() ? std::stoll(words[i]) : usual;
  };
  RunRecipe recipe{.model = words[0],
                   .data = "synthetic",
                   .batch_size = number(2, 0),
                   .micro_batch = number(3, 0),
                   .steps = 1000,
                   .dropout = 0,
                   .precision = words[1]};
  if (number(4, 0) > 0) (words[0].starts_with("resnet") ? recipe.image_size : recipe.seq_len) = number(4, 0);
  const Hardware hardware;
  const Setup setup(recipe, nullptr, hardware);

  Accounts accounts;  // of the first device
  std::vector<DeviceSpec> devices{{"cpu:0", [&] { return std::make_unique<TimedDevice>(accounts); }}};
  for (int index = 1; index < number(5, 2); ++index)
    devices.push_back(
        {fmt::format("cpu:{}", index), [index] { return std::make_unique<cpu::CpuDevice>(index); }});
  DataParallel engine =
      setup.make_engine(make_group(process_group(), devices, Links::copies, {}), {.shares = Shares::even()});
  engine.step(setup.loader().batch(0));
  accounts.clear();
  const double start = now(), steps = static_cast<double>(number(6, 3));
  double flops = 0;
  while (engine.steps() <= number(6, 3))
    flops += engine.step(setup.loader().batch(engine.steps())).product_flops;
  const double seconds = now() - start;

  Account& rest = accounts["(exchange, waits, host)"];
  double in_kernels = 0;
  for (const auto& entry : accounts) in_kernels += entry.second.seconds;
  rest.seconds = seconds - in_kernels;
  std::vector<std::pair<std::string, Account>> rows(accounts.begin(), accounts.end());
  std::sort(rows.begin(), rows.end(),
            [](const auto& a, const auto& b) { return a.second.seconds > b.second.seconds; });
  fmt::print("{:.2f} ms a step\n{:<26}{:>8}{:>10}{:>10}\n", 1e3 * seconds / steps, "kernel", "share", "calls",
             "GFLOP/s");
  for (const auto& [name, account] : rows) {
    fmt::print("{:<26}{:>7.1f}%{:>10.0f}{:>10}\n", name, 100 * account.seconds / seconds,
               account.calls / steps,
               account.flops > 0 ? fmt::format("{:.0f}", account.flops / account.seconds / 1e9) : "");
  }
  const double peak = product_peak(number(5, 2));
  fmt::print("{:.0f} GFLOP/s in all, {:.0f}% of the fp32 product's peak of {:.0f}\n", flops / seconds / 1e9,
             100 * flops / seconds / peak, peak / 1e9);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 5)
    throw std::invalid_argument(
        "usage: profile_benchmark MODEL PRECISION BATCH MICRO_BATCH [TOKENS_OR_PIXELS [DEVICES [STEPS]]]");
  profile({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
