#include "engine/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/core/fail.h"
#include "runtime/core/host_math.h"
#include "runtime/core/text.h"

namespace lockstep::detail {
namespace {

void require_size(const char* name, double value) {
  if (!(value >= 0 && value <= std::numeric_limits<float>::max()))
    reject("{} must be finite and not negative, not {}", name, value);
}

void require_fraction(const char* name, double value) {
  if (!(value >= 0 && value < 1)) reject("{} must be at least 0 and below 1, not {}", name, value);
}

}  // namespace

void validate(const Recipe& recipe) {
  if (recipe.micro_batch < 1)
    reject("the micro-batch must hold at least 1 sample, not {}", recipe.micro_batch);
  require_size("the clipping norm", recipe.clip);
  std::visit(
      [](const auto& any) {
        require_size("the learning rate", any.lr);
        require_size("the weight decay", any.weight_decay);
      },
      recipe.optimizer);
  if (const auto* sgd = std::get_if<Sgd>(&recipe.optimizer)) require_fraction("the momentum", sgd->momentum);
  if (const auto* adam = std::get_if<AdamW>(&recipe.optimizer)) {
    require_fraction("beta1", adam->beta1);
    require_fraction("beta2", adam->beta2);
    require_size("eps", adam->eps);
    if (adam->eps < std::numeric_limits<float>::min())
      reject("eps must be at least 1.2e-38, or a zero gradient gives NaN; it is {}", adam->eps);
  }
  for (const ParameterGroup& group : recipe.groups) {
    require_size("a parameter group's lr_scale", group.lr_scale);
    require_size("a parameter group's weight decay", group.weight_decay.value_or(0));
    if (group.pattern.starts_with('!'))
      reject("the parameter group {} cannot start with !; follow a wider group by a narrower one",
             quote(group.pattern));
  }
  if (recipe.lora.rank < 0 || recipe.lora.rank > 4096)
    reject("`lora_rank` must be at most 4096 and not negative, not {}", recipe.lora.rank);
  require_size("`lora_alpha`", recipe.lora.alpha);
  require_fraction("`lora_dropout`", recipe.lora.dropout);
  if (recipe.lora.rank > 0 && !recipe.freeze.empty())
    reject(
        "`freeze` and `lora_rank` both choose what is trained; give one, and narrow LoRA with "
        "`lora_targets`");
  const Schedule& schedule = recipe.schedule;
  if (schedule.warmup_steps < 0) reject("the warm-up cannot be {} steps", schedule.warmup_steps);
  if (schedule.kind != Schedule::Kind::constant && schedule.total_steps < 1) {
    reject("a linear or cosine schedule needs total_steps of at least 1, not {}", schedule.total_steps);
  }
}

Facts facts_of(const Recipe& recipe) {
  constexpr const char* kSchedules[] = {"constant", "linear", "cosine"};
  constexpr const char* kPrecisions[] = {"fp32", "tf32", "bf16", "fp16", "portable"};
  Facts facts{{"seed", static_cast<std::int64_t>(recipe.seed)},
              {"micro_batch", recipe.micro_batch},
              {"precision", kPrecisions[static_cast<int>(recipe.precision)]},
              {"schedule", kSchedules[static_cast<int>(recipe.schedule.kind)]},
              {"warmup_steps", recipe.schedule.warmup_steps},
              {"clip", recipe.clip},
              {"on_nan", recipe.on_non_finite == OnNonFinite::stop ? "stop" : "skip"}};
  for (std::size_t i = 0; i < recipe.groups.size(); ++i) {
    const auto& [pattern, lr_scale, decay] = recipe.groups[i];
    facts[fmt::format("group_{}", i + 1)] = fmt::format(
        "{} at {} of the rate{}", pattern, lr_scale, decay ? fmt::format(" and a decay of {}", *decay) : "");
  }
  if (const Lora& lora = recipe.lora; lora.rank > 0) {
    facts.insert({{"lora_rank", lora.rank},
                  {"lora_scale", lora.scale()},
                  {"lora_dropout", lora.dropout},
                  {"lora_targets", join(lora.targets, ",", SIZE_MAX)},
                  {"lora_trained_whole", join(lora.trained_whole, ",", SIZE_MAX)}});
  }
  if (!recipe.freeze.empty()) facts["freeze"] = join(recipe.freeze, ",", SIZE_MAX);
  if (recipe.schedule.kind != Schedule::Kind::constant) facts["steps"] = recipe.schedule.total_steps;
  if (const auto* sgd = std::get_if<Sgd>(&recipe.optimizer)) {
    facts.insert({{"optimizer", "sgd"},
                  {"lr", sgd->lr},
                  {"momentum", sgd->momentum},
                  {"weight_decay", sgd->weight_decay}});
  } else {
    const auto& adam = std::get<AdamW>(recipe.optimizer);
    facts.insert({{"optimizer", "adamw"},
                  {"lr", adam.lr},
                  {"beta1", adam.beta1},
                  {"beta2", adam.beta2},
                  {"eps", adam.eps},
                  {"weight_decay", adam.weight_decay}});
  }
  return facts;
}

double learning_rate(const Recipe& recipe, std::int64_t step) {
  const double peak = std::visit([](const auto& any) { return any.lr; }, recipe.optimizer);
  const auto [kind, warmup, total] = recipe.schedule;
  if (step < warmup) return peak * (static_cast<double>(step) / static_cast<double>(warmup));
  if (kind == Schedule::Kind::constant) return peak;
  if (step >= total) return 0;
  const double progress = static_cast<double>(step - warmup) / static_cast<double>(total - warmup);
  return peak * (kind == Schedule::Kind::linear ? 1 - progress : (1 + host_math::cos_pi(progress)) / 2);
}

std::vector<std::string> moment_names(const Optimizer& optimizer) {
  if (std::holds_alternative<AdamW>(optimizer)) return {"exp_avg", "exp_avg_sq"};
  if (std::get<Sgd>(optimizer).momentum != 0) return {"momentum_buffer"};
  return {};
}

Kernel update_kernel(const Optimizer& optimizer, const Update& u) {
  const auto single = [](double value) { return static_cast<float>(value); };
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    return SgdUpdate{.weights = u.weights,
                     .velocity = u.moments[0],
                     .gradient = u.gradient,
                     .blocks = u.blocks,
                     .gradient_scale = single(u.gradient_scale),
                     .lr = single(u.learning_rate),
                     .momentum = single(sgd->momentum),
                     .weight_decay = single(u.weight_decay),
                     .rounded = u.rounded,
                     .rounded_type = u.rounded_type};
  }
  const auto& adam = std::get<AdamW>(optimizer);
  return AdamWUpdate{.weights = u.weights,
                     .mean = u.moments[0],
                     .square = u.moments[1],
                     .gradient = u.gradient,
                     .blocks = u.blocks,
                     .gradient_scale = single(u.gradient_scale),
                     .mean_rate = single(1 - adam.beta1),
                     .square_decay = single(adam.beta2),
                     .square_rate = single(1 - adam.beta2),
                     .keep = single(1 - u.learning_rate * u.weight_decay),
                     .step_size = single(u.learning_rate / (1 - host_math::power(adam.beta1, u.count))),
                     .root_correction = single(1 / std::sqrt(1 - host_math::power(adam.beta2, u.count))),
                     .eps = single(adam.eps),
                     .rounded = u.rounded,
                     .rounded_type = u.rounded_type};
}

}  // namespace lockstep::detail
