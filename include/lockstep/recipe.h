#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace lockstep {

/// `torch.optim.SGD`. Decay applies to parameters of two or more dimensions.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

/// `torch.optim.AdamW`. Decay applies to parameters of two or more dimensions.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

using Optimizer = std::variant<AdamW, Sgd>;

/// The learning rate rises from 0 over the warm-up, then stays or falls to 0 at `total_steps`.
struct Schedule {
  enum class Kind : std::uint8_t { constant, linear, cosine };
  Kind kind = Kind::constant;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
};

/// Settings for some of the parameters. Of several groups that cover a parameter, the last one counts.
struct ParameterGroup {
  std::string pattern;  ///< `*` and `?` are wildcards, and a name covers all below it.
  double lr_scale = 1;  ///< Multiplies the schedule's learning rate.
  /// In place of the optimizer's. It applies to parameters of one dimension too.
  std::optional<double> weight_decay{};
};

/// Low-rank adaptation. Each targeted `Linear` adds `scale() * B A x` to its result, and all but A and B is
/// frozen.
struct Lora {
  std::int64_t rank = 0;  ///< 0 is off.
  double alpha = 0;       ///< 0 is twice the rank.
  double dropout = 0;     ///< Of A's input.
  /// Layers, by their whole name or its last parts, such as "q_proj". `*` and `?` are wildcards. Empty is
  /// all.
  std::vector<std::string> targets{};
  std::vector<std::string> trained_whole{};  ///< Layers, such as a new head, that are trained in full.

  double scale() const { return alpha != 0 ? alpha / static_cast<double>(rank) : 2; }
};

/// What a step does when its loss or gradient holds NaN or infinity. An overflow that a smaller loss scale
/// may cure is skipped in either case.
enum class OnNonFinite : std::uint8_t { stop, skip };

/// Under tf32, a GPU's matrix products round their inputs to 10 bits of mantissa; a CPU's stay fp32. Under
/// bf16 and fp16, the model sees its weights in that type, while master weights, gradients, sums and
/// optimizer state are fp32. fp16 is for cards without bf16: it scales the loss, and skips the steps that
/// overflow. `portable` is fp32 in a specified order, whose bits are the same on every processor and card.
enum class Precision : std::uint8_t { fp32, tf32, bf16, fp16, portable };

/// With the model, the data and the arithmetic class, this decides every bit of the weights.
struct Recipe {
  std::uint64_t seed = 0;
  std::int64_t micro_batch = 32;
  Optimizer optimizer = AdamW{};
  Schedule schedule{};
  double clip = 0;  ///< The largest gradient norm. 0 is off.
  OnNonFinite on_non_finite = OnNonFinite::stop;
  Precision precision = Precision::fp32;
  /// Patterns of the tensors that training leaves alone. `*` and `?` are wildcards, a name covers all below
  /// it, and a leading `!` takes tensors out again: {"*", "!fc"} trains only `fc.weight` and `fc.bias`.
  std::vector<std::string> freeze{};
  std::vector<ParameterGroup> groups{};
  Lora lora{};
};

}  // namespace lockstep
