#include <fmt/core.h>

#include <bit>

#include "runtime/cpu/instructions.h"
#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/sums_inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::cpu::HWY_NAMESPACE {

void fill(Fill k) {
  const Floats value = splat(k.source != nullptr ? *k.source : k.value);
  for (std::int64_t i = 0; i < k.count; i += kLanes) store(value, k.out + i, k.count - i);
}

// Plain loops, which the compiler vectorises for this target: Highway 1.0 truncates to bf16 and cannot
// narrow int64 to fp32.
template <class From>
void widen(float* HWY_RESTRICT out, const void* in, std::int64_t count) {
  const From* HWY_RESTRICT values = static_cast<const From*>(in);
  for (std::int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<From, BFloat16>) {
      out[i] = std::bit_cast<float>(std::uint32_t{values[i].bits} << 16);
    } else {
      out[i] = static_cast<float>(values[i]);
    }
  }
}

void narrow(std::uint16_t* HWY_RESTRICT out, const float* HWY_RESTRICT in, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) out[i] = round_to_bf16(std::bit_cast<std::uint32_t>(in[i]));
}

void cast_fp16(Cast k) {
  const Source in{k.in, k.from};
  const Target out{k.out, k.to};
  for (std::int64_t i = 0; i < k.count; i += kLanes) out.set(i, k.count - i, in.at(i, k.count - i));
}

void cast(Cast k) {
  auto* const floats = static_cast<float*>(k.out);
  switch (k.from) {
    case DType::f16:
      return cast_fp16(k);
    case DType::f32:
      if (k.to == DType::f16) return cast_fp16(k);
      return narrow(static_cast<std::uint16_t*>(k.out), static_cast<const float*>(k.in), k.count);
    case DType::bf16:
      return widen<BFloat16>(floats, k.in, k.count);
    case DType::u8:
      return widen<std::uint8_t>(floats, k.in, k.count);
    case DType::i32:
      return widen<std::int32_t>(floats, k.in, k.count);
    case DType::i64:
      return widen<std::int64_t>(floats, k.in, k.count);
  }
}

template <int kOp = 0>
void map_from(Map k) {
  constexpr auto op = static_cast<Map::Op>(kOp);
  if constexpr (kOp + 1 < Map::kOps) {
    if (k.op != op) return map_from<kOp + 1>(k);
  }
  const auto run = [=](DType type, std::int64_t begin, std::int64_t end, bool is_whole) LOCKSTEP_INLINED {
    const Source a{k.a, type}, b{k.b, type};
    const Target out{k.out, type};
    for (std::int64_t i = begin; i < end; i += kLanes) {
      const std::int64_t left = is_whole ? kLanes : end - i;
      out.set(i, left,
              formula::mapped<op>(a.at(i, left), Map::has_one_operand(op) ? splat(k.factor) : b.at(i, left)));
    }
  };
  // A loop with no call for tails or fp16 keeps its constants in registers.
  const std::int64_t body = k.type == DType::f16 ? 0 : k.count / kLanes * kLanes;
  k.type == DType::f32 ? run(DType::f32, 0, body, true) : run(DType::bf16, 0, body, true);
  run(k.type, body, k.count, false);
}

void map(const Map& k) { map_from(k); }

template <Map::Op op, DType type>
void map_and_sum_as(const MapAndSum k, std::byte* workspace) {
  const Source a{k.map.a, type}, b{k.map.b, type};
  const Target out{k.map.out, type};
  sum_columns_by_rows(
      k.map.count / k.columns, k.columns, workspace, {&k.sums, 1}, [=](Range rows) LOCKSTEP_INLINED {
        for (std::int64_t first = rows.begin * k.columns; first < rows.end * k.columns; first += k.columns) {
          for_each_vector(k.columns, [=](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
            const Floats result = formula::mapped<op>(a.at(first + i, left), b.at(first + i, left));
            out.set(first + i, left, result);
            store(load(k.sums + i, left) + result, k.sums + i, left);
          });
        }
      });
}

template <Map::Op op>
void map_and_sum_by(const MapAndSum& k, std::byte* workspace) {
  with_type(k.map.type, [&]<class T>(T) HWY_ATTR { map_and_sum_as<op, dtype_of<T>()>(k, workspace); });
}

void map_and_sum(const MapAndSum& k, std::byte* workspace) {
  using enum Map::Op;
  if (k.map.op == relu_gradient) return map_and_sum_by<relu_gradient>(k, workspace);
  if (k.map.op == gelu_gradient) return map_and_sum_by<gelu_gradient>(k, workspace);
  if (k.map.op == gelu_tanh_gradient) return map_and_sum_by<gelu_tanh_gradient>(k, workspace);
  map_and_sum_by<tanh_gradient>(k, workspace);
}

void swiglu(const SwiGlu k) {
  with_type(k.type, [=]<class T>(T) HWY_ATTR {
    const Source gate{k.gate, dtype_of<T>()}, up{k.up, dtype_of<T>()};
    const Target out{k.out, dtype_of<T>()};
    for_each_vector(k.count, [=](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
      out.set(i, left, formula::swiglu(gate.at(i, left), up.at(i, left)));
    });
  });
}

void swiglu_gradient(const SwiGluGradient k) {
  with_type(k.type, [=]<class T>(T) HWY_ATTR {
    constexpr DType kType = dtype_of<T>();
    for_each_vector(k.count, [=](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
      Floats gate = Source{k.gate, kType}.at(i, left), up = Source{k.up, kType}.at(i, left);
      formula::differentiate_swiglu(Source{k.upstream, kType}.at(i, left), gate, up);
      Target{k.dgate, kType}.set(i, left, gate);
      Target{k.dup, kType}.set(i, left, up);
    });
  });
}

void rotate(const Rotate k) {
  const Source in{k.in, k.type};
  const Target out{k.out, k.type};
  for (std::int64_t row = 0; row < k.rows; ++row) {
    const Floats position = splat(static_cast<float>(k.first_position + row % k.length));
    for_each_vector(k.pairs, [=](std::int64_t i, std::int64_t left) LOCKSTEP_INLINED {
      const formula::Turn turn = formula::turn_by(position * load(k.frequencies + i, left), k.direction);
      for (std::int64_t head = 0; head < k.heads; ++head) {
        const std::int64_t first = (row * k.heads + head) * 2 * k.pairs + i, second = first + k.pairs;
        Floats x = in.at(first, left), y = in.at(second, left);
        formula::rotate(turn, x, y);
        out.set(first, left, x);
        out.set(second, left, y);
      }
    });
  }
}

void dropout(ApplyDropout k, Range elements) {
  const Source in{k.in, k.in_type};
  const Target out{k.out, k.out_type};
  std::uint32_t words[kDrawnAtOnce] = {};
  for (std::int64_t begin = elements.begin, count = 0; begin < elements.end; begin += count) {
    const std::int64_t sample = begin / k.width, first = begin % k.width;
    count = std::min({kDrawnAtOnce, k.width - first, elements.end - begin});
    if (k.mask.threshold != 0) draw_words(k.mask, sample, first, count, words);
    for (std::int64_t i = 0; i < count; i += kLanes) {
      const std::int64_t left = count - i;
      Floats x = hn::IfThenZeroElse(dropped(words + i, k.mask.threshold),
                                    hn::Mul(in.at(begin + i, left), splat(k.mask.scale)));
      if (k.residual != nullptr) x = hn::Add(load(k.residual + begin + i, left), x);
      out.set(begin + i, left, x);
    }
  }
}

// `kTerms` is the number of terms where that is known, so that the inner loop unrolls; else -1.
template <int kTerms>
void fold_part(const Fold& k, const Fold::Part part) {
  const int count = kTerms >= 0 ? kTerms : k.term_count;
  const float* terms[kTerms >= 0 ? kTerms : Fold::kMaxTerms];  // copies, which no store can alias
  for (int term = 0; term < count; ++term) terms[term] = k.terms[term] + part.begin;
  float* const out = k.out + part.begin;
  for (std::int64_t i = 0; i < part.count; i += kLanes) {
    const std::int64_t left = part.count - i;
    Floats total = load(part.last + i, left);
    for (int term = count; term > 0; --term) total = hn::Add(load(terms[term - 1] + i, left), total);
    store(total, out + i, left);
  }
}

void fold(const Fold& k) {
  const auto run = k.term_count == 1 ? fold_part<1> : k.term_count == 2 ? fold_part<2> : fold_part<-1>;
  for (int part = 0; part < k.part_count; ++part) run(k, k.parts[part]);
}

std::int64_t target() { return HWY_TARGET; }

// The square has a last bit that rounding the product would lose.
bool fuses() { return hn::GetLane(hn::MulAdd(splat(4097), splat(4097), splat(-16785408.0F))) != 0; }

}  // namespace lockstep::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail::cpu {

HWY_EXPORT(fill);
HWY_EXPORT(cast);
HWY_EXPORT(map);
HWY_EXPORT(map_and_sum);
HWY_EXPORT(swiglu);
HWY_EXPORT(swiglu_gradient);
HWY_EXPORT(rotate);
HWY_EXPORT(dropout);
HWY_EXPORT(fold);
HWY_EXPORT(target);
HWY_EXPORT(fuses);

void run(const Fill& kernel) { HWY_DYNAMIC_DISPATCH(fill)(kernel); }
void run(const Cast& kernel) { HWY_DYNAMIC_DISPATCH(cast)(kernel); }
void run(const Map& kernel) { HWY_DYNAMIC_DISPATCH(map)(kernel); }
void run(const MapAndSum& kernel, std::byte* workspace) {
  HWY_DYNAMIC_DISPATCH(map_and_sum)(kernel, workspace);
}
void run(const SwiGlu& kernel) { HWY_DYNAMIC_DISPATCH(swiglu)(kernel); }
void run(const SwiGluGradient& kernel) { HWY_DYNAMIC_DISPATCH(swiglu_gradient)(kernel); }
void run(const Rotate& kernel) { HWY_DYNAMIC_DISPATCH(rotate)(kernel); }
void run(const ApplyDropout& kernel) { run(kernel, {0, kernel.rows * kernel.width}); }
void run(const ApplyDropout& kernel, Range elements) { HWY_DYNAMIC_DISPATCH(dropout)(kernel, elements); }

void run(const Rescale& k) {
  if (*k.factor != 1) run(Map{Map::Op::scale, k.values, k.values, nullptr, k.count, *k.factor});
}

void run(const Fold& kernel) { HWY_DYNAMIC_DISPATCH(fold)(kernel); }

Facts highway_facts() {
  // The first dispatch chooses the target. A static makes sure that device threads do not race to do it.
  static const std::string isa = [] {
    // As oneDNN does where it is told to, so that one variable runs all of a narrower processor's code.
    const std::int64_t first_lacking = !instructions().avx2     ? HWY_AVX2
                                       : !instructions().avx512 ? HWY_AVX3
                                                                : 0;
    if ((hwy::SupportedTargets() & first_lacking) != 0)
      hwy::DisableTargets(first_lacking | (first_lacking - 1));
    return hwy::TargetName(HWY_DYNAMIC_DISPATCH(target)());
  }();
  return {{"highway", fmt::format("{}.{}.{}", HWY_MAJOR, HWY_MINOR, HWY_PATCH)}, {"highway_isa", isa}};
}

bool has_fma() {
  highway_facts();
  return HWY_DYNAMIC_DISPATCH(fuses)();
}

}  // namespace lockstep::detail::cpu
#endif
