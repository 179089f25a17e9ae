#include <fmt/core.h>

#include <cmath>

#include "diagnostics/kernel_families.h"
#include "runtime/core/storage.h"

namespace lockstep::detail::families {
namespace {

enum Feature : unsigned {
  kCausal = 1,
  kPacked = 2,
  kDropped = 4,
  kPaddedRight = 8,
  kPaddedLeft = 16,
  kHoles = 32,
  kNegativeScale = 64,
  kSharp = 128,
  kTf32 = 256,
  kPortable = 512
};

struct Heads {
  Size samples, length, heads, head_size;
  unsigned features = 0;
  Size group = 1, first_query = 0;

  bool has(Feature feature) const { return (features & feature) != 0; }
  Heads with(Feature feature) const {
    return {samples, length, heads, head_size, features | feature, group, first_query};
  }
  Size width() const { return heads * head_size; }
  Size positions() const { return samples * length; }

  std::string describe() const {
    std::string text = fmt::format("{} x {} x {} x {}", samples, length, heads, head_size);
    if (group > 1) text += fmt::format(", groups of {}", group);
    if (first_query > 0) text += fmt::format(", from query {}", first_query);
    unsigned feature = 1;
    for (const char* name : {"causal", "packed", "dropout", "padded right", "padded left", "holes",
                             "negative scale", "sharp", "tf32", "portable"}) {
      if ((features & feature) != 0) text += std::string(", ") + name;
      feature *= 2;
    }
    return text;
  }
};

/// The first sample has two thirds of padding, and a third sample would be nothing else. Holes are single
/// keys, and the keys from 60 to 130, which cover whole tiles.
const Size* key_mask(KernelBench& b, const Heads& h) {
  if (!h.has(kPaddedRight) && !h.has(kPaddedLeft) && !h.has(kHoles)) return nullptr;
  const Size paddings[] = {2 * h.length / 3, 1, h.length};
  std::vector<Size> mask;
  for (const float x : b.random(h.positions())) {
    const Size position = std::ssize(mask) % h.length, padding = paddings[std::ssize(mask) / h.length % 3];
    const bool hidden = (h.has(kPaddedRight) && position >= h.length - padding) ||
                        (h.has(kPaddedLeft) && position < padding) ||
                        (h.has(kHoles) && (x > 0.5F || (position >= 60 && position < 130)));
    mask.push_back(hidden ? 0 : 1);
  }
  return b.input(mask);
}

/// Three arrays from `make(count)`, or the thirds of one.
template <class Make>
std::array<void*, 3> three_arrays(const Heads& h, DType type, Make make) {
  const Size count = h.positions() * h.width();
  if (!h.has(kPacked)) return {make(count), make(count / h.group), make(count / h.group)};
  auto* const rows = static_cast<std::byte*>(make(3 * count));
  const std::size_t third = h.width() * size_of(type);
  return {rows, rows + third, rows + 2 * third};
}

Attention forward_of(KernelBench& b, const Heads& h, DType type) {
  // Scores spread widely enough that single keys matter. Sharp ones would overflow an unshifted exponential.
  const auto [q, k, v] = three_arrays(h, type, [&](Size count) { return b.input(type, count); });
  const float scale = (h.has(kSharp) ? 150.0F : 4.0F) / std::sqrt(static_cast<float>(h.head_size));
  const Size stride = (h.has(kPacked) ? 3 : 1) * h.width();
  return {
      b.output(type, h.positions() * h.width()),
      b.output(h.positions() * h.heads),
      {q, k, v, key_mask(b, h), h.samples, h.length, h.heads, h.head_size, stride, stride / h.group,
       h.has(kNegativeScale) ? -scale : scale, h.has(kCausal), h.has(kDropped) ? kSomeDropout : DropoutMask{},
       type, h.has(kTf32), h.has(kPortable), h.group, h.first_query}};
}

void add_attentions(Cases& cases, const Heads& h, DType type) {
  const std::string size = to_string(type) + " " + h.describe();
  const bool needs_bf16 = type == DType::bf16 || h.has(kTf32);
  // In 16 bits, the probabilities and their gradients may be rounded too. tf32 also rounds the inputs, as
  // fp16 would.
  const double tolerance =
      h.has(kTf32) ? 4 * rounding_to(DType::f16) : std::max(rounding_to(type), kSummation);
  cases.push_back(
      {"attention " + size, tolerance, [=](KernelBench& b) { return forward_of(b, h, type); }, needs_bf16});
  if (h.has(kSharp) || h.first_query > 0) return;
  const auto gradient = [=](KernelBench& b, bool checks_arrays) {
    const Attention forward = forward_of(b, h, type);
    b.run_first(forward);
    const auto [dq, dk, dv] = three_arrays(
        h, type, [&](Size count) { return checks_arrays ? b.output(type, count) : b.input(type, count); });
    return AttentionGradient{
        dq, dk, dv, forward.out, b.input(type, h.positions() * h.width()), forward.log_sums, forward.in};
  };
  cases.push_back({"attention_gradient " + size, 2 * tolerance,
                   [=](KernelBench& b) { return gradient(b, true); }, needs_bf16});
  if (h.positions() > 140 || h.has(kPortable) || h.group > 1) return;
  // Each term of these sums has the error above.
  cases.push_back({"attention_gradient's column sums " + size,
                   tolerance * (2 + std::sqrt(static_cast<double>(h.positions())) / 2),
                   [=](KernelBench& b) {
                     AttentionGradient k = gradient(b, false);
                     float* const sums = b.output(3 * h.width());
                     for (int part = 0; part < 3; ++part) k.sums[part] = sums + part * h.width();
                     return k;
                   },
                   needs_bf16});
}

}  // namespace

void add_attention_cases(Cases& cases) {
  for (const Heads heads : {Heads{1, 1, 1, 1},
                            {5, 3, 13, 8, kCausal},  // more sequences than a group has
                            {1, 135, 1, 64, kCausal | kDropped},
                            {2, 1, 2, 8, kCausal},
                            {2, 5, 3, 3, kPacked | kCausal | kDropped},
                            {3, 17, 2, 16, kPacked | kPaddedRight | kDropped},
                            {3, 33, 1, 20, kCausal | kPaddedLeft},
                            {1, 128, 1, 32},
                            {1, 200, 2, 8, kHoles | kDropped},
                            {2, 210, 1, 24, kCausal | kPaddedLeft | kPacked},
                            {2, 200, 1, 40, kPaddedRight},
                            {1, 257, 1, 64, kCausal | kPacked | kDropped},
                            {1, 150, 1, 64, kCausal | kHoles},
                            {1, 70, 1, 16, kNegativeScale | kCausal},
                            {1, 140, 1, 16, kSharp},
                            {1, 70, 2, 67, kPacked | kHoles | kDropped},
                            {2, 65, 1, 80, kPaddedLeft | kPacked},
                            {1, 131, 1, 128, kCausal | kDropped},
                            {1, 35, 2, 136, kCausal},
                            {1, 40, 1, 256, kPaddedRight | kPacked},
                            {2, 37, 6, 16, kPaddedRight | kDropped, 3},
                            {1, 210, 4, 64, kCausal | kPaddedLeft, 2},
                            {1, 34, 2, 128, kCausal, 2},
                            {1, 70, 4, 8, kCausal, 2, 69},
                            {1, 150, 1, 24, kCausal, 1, 13},
                            {1, 100, 2, 128, kCausal, 2, 67}}) {
    for (const DType type : kFloatTypes) add_attentions(cases, heads, type);
    add_attentions(cases, heads.with(kPortable), DType::f32);
    if (!heads.has(kSharp) && heads.head_size <= 67) add_attentions(cases, heads.with(kTf32), DType::f32);
  }
  add_attentions(cases, {5, 3, 13, 4, kCausal | kDropped}, DType::f32);
}

}  // namespace lockstep::detail::families
