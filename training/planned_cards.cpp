#include "training/planned_cards.h"

#include "collectives/group/device_group.h"
#include "runtime/core/fail.h"
#include "runtime/core/storage.h"
#include "runtime/device/immediate_device.h"

namespace lockstep::detail {
namespace {

// Only a real card can say what its context, NCCL and the vendor's algorithms take, so these are generous.
constexpr std::size_t kTakenByLibraries = std::size_t{1536} << 20;
constexpr std::size_t kAssumedWorkspace = std::size_t{256} << 20,
                      kAssumedConvolutionWorkspace = std::size_t{1} << 30;

class PlannedCard final : public ImmediateDevice {
 public:
  PlannedCard(const std::string& name, std::size_t memory)
      : ImmediateDevice({.name = name, .memory_pool = name, .arithmetic_class = {}, .asynchronous = true}),
        memory_(memory) {}

  std::size_t free_memory() override { return memory_ - std::min(memory_, kTakenByLibraries); }

  std::size_t prepare(const Kernel& kernel) override {
    return std::holds_alternative<Convolve>(kernel) ? kAssumedConvolutionWorkspace : kAssumedWorkspace;
  }

  PackedSizes packed_sizes(const Convolution& shape, bool /*trains*/) override {
    return {.forward = shape.filter_count() * size_of(shape.type)};
  }

  void run(const Kernel& /*kernel*/, Queue /*queue*/) override {
    fail("{} exists only in a plan", info().name);
  }

 private:
  std::size_t memory_;
};

}  // namespace

Group connect_planned_cards(const PlannedCards& cards, const GroupOptions& options) {
  if (cards.count < 1 || cards.count > kMaxDevices)
    reject("`cards` must be from 1 to {} in number, not {}", kMaxDevices, cards.count);
  std::vector<DeviceSpec> devices(cards.count);
  for (int index = 0; index < cards.count; ++index) {
    const std::string name = fmt::format("card:{}", index);
    devices[index] = {name, [=] { return std::make_unique<PlannedCard>(name, cards.memory); }};
  }
  const auto group = std::make_shared<DeviceGroup>(process_group(), devices, options.timeout_seconds);
  group->open(devices, /*allow_mixed=*/false);
  return Group(group);
}

std::string describe_assumptions() {
  return fmt::format(
      "the workspace of these cards is an estimate, as is the {} of each that is left to CUDA's libraries",
      format_bytes(kTakenByLibraries));
}

}  // namespace lockstep::detail
