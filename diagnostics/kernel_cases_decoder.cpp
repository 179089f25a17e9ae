#include <fmt/core.h>

#include "diagnostics/kernel_families.h"

namespace lockstep::detail::families {
namespace {

void add_swiglus(Cases& cases, Size count, DType type) {
  const std::string size = fmt::format("{} {}", to_string(type), count);
  // Every seventh gate is far enough out to overflow an exponential.
  const auto gates = [=](KernelBench& b) {
    std::vector<float> values = b.random(count, -8, 8);
    for (Size i = 6; i < count; i += 7) values[i] *= 20;
    return b.input(type, values);
  };
  cases.push_back({"swiglu " + size, 4 * kRounding, [=](KernelBench& b) {
                     return SwiGlu{b.output(type, count), gates(b), b.input(type, count), count, type};
                   }});
  cases.push_back({"swiglu_gradient " + size, 4 * kRounding, [=](KernelBench& b) {
                     return SwiGluGradient{b.output(type, count),
                                           b.output(type, count),
                                           b.input(type, count),
                                           gates(b),
                                           b.input(type, count),
                                           count,
                                           type};
                   }});
}

void add_rotation(Cases& cases, Size length, Size heads, Size pairs, Size first_position, DType type) {
  const Size rows = 2 * length, count = rows * heads * 2 * pairs;
  cases.push_back(
      {fmt::format("rotate {} {} x {} x {} from {}", to_string(type), length, heads, pairs, first_position),
       kRounding, [=](KernelBench& b) {
         return Rotate{b.output(type, count),
                       b.input(type, count),
                       b.input(b.random(pairs, 0, 1)),
                       rows,
                       length,
                       heads,
                       pairs,
                       first_position,
                       heads % 2 == 0 ? 1.0F : -1.0F,
                       type};
       }});
}

}  // namespace

void add_decoder_cases(Cases& cases) {
  for (const DType type : kFloatTypes) {
    for (const Size count : {1, 37, 4101}) add_swiglus(cases, count, type);
    for (const auto& [length, heads, pairs, first_position] :
         {std::tuple{1, 1, 1, 0}, {37, 3, 5, 0}, {33, 2, 32, 0}, {3, 2, 20, 7}, {5, 1, 64, (1 << 20) - 5}})
      add_rotation(cases, length, heads, pairs, first_position, type);
  }
}

}  // namespace lockstep::detail::families
