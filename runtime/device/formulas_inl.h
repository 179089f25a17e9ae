// The arithmetic on single elements, written once for every back end. Each operator and each `fma` rounds
// once, so these lines are the specification that docs/portable.md refers to.
//
// It has no guard, since it is included in a namespace of each instruction set's and in one of the GPU's.
// That defines LOCKSTEP_FORMULA; the types Number and Words; and splat, splat_word, fma, select, abs,
// negated, sqrt, bits_of, from_bits, shift_left and shift_right.

inline constexpr float kInfinite = std::numeric_limits<float>::infinity(),
                       kNotANumber = std::numeric_limits<float>::quiet_NaN(), kLeastNormal = 0x1p-126F;
inline constexpr float kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;

/// By Horner's rule, from the highest power.
template <class... Coefficients>
LOCKSTEP_FORMULA Number polynomial(Number x, float highest, Coefficients... lower) {
  Number sum = splat(highest);
  ((sum = fma(sum, x, splat(lower))), ...);
  return sum;
}

/// e^x = power * (1 + rest * slope), where the power is one of 2.
struct Exponential {
  Number power, rest, slope;
};

LOCKSTEP_FORMULA Exponential split_exp(Number x) {
  // The addition rounds x / ln 2 to a whole number n, and leaves the exponent of 2^n in the lowest bits.
  const Number rounder = splat(0x1.8p23F + 127), shifted = fma(x, splat(1.44269504F), rounder);
  const Number n = shifted - rounder, rest = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  return {from_bits(shift_left<23>(bits_of(shifted))), rest,
          polynomial(rest, 1 / 5040.0F, 1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1.0F)};
}

/// For x up to 88, to about an ulp. Below -87 it is 0, and NaN stays NaN.
LOCKSTEP_FORMULA Number exp(Number x) {
  const Exponential e = split_exp(x);
  return select(x < splat(-87), splat(0), fma(e.slope, e.rest, splat(1)) * e.power);
}

/// NaN stays NaN.
LOCKSTEP_FORMULA Number at_most(Number a, float limit) { return select(a > splat(limit), splat(limit), a); }

LOCKSTEP_FORMULA Number exp_of_any(Number x) {
  const auto is_large = x > splat(88);  // the last factor of e may then overflow, as it does by 89
  const Number power = exp(select(is_large, at_most(x, 89) - splat(1), x));
  return select(is_large, power * splat(2.71828183F), power);
}

/// log(1 + x), for x from -0.3 to 1. It is twice the inverse of tanh at x / (2 + x).
LOCKSTEP_FORMULA Number log_of_one_plus(Number x) {
  const Number s = x / (splat(2) + x);
  return s * polynomial(s * s, 2 / 15.0F, 2 / 13.0F, 2 / 11.0F, 2 / 9.0F, 2 / 7.0F, 2 / 5.0F, 2 / 3.0F, 2.0F);
}

LOCKSTEP_FORMULA Number log(Number x) {
  constexpr std::uint32_t kOne = 0x3F800000, kRootOfHalf = 0x3F3504F3, kTwoTo23 = 0x4B000000;
  const auto is_tiny = x < splat(kLeastNormal);
  const Words bits = bits_of(select(is_tiny, x * splat(0x1p23F), x));
  // x = 2^exponent * mantissa, with the mantissa between the roots of 1/2 and 2.
  const Words biased = shift_right<23>(bits + splat_word(kOne - kRootOfHalf));
  const Number mantissa = from_bits(bits - shift_left<23>(biased) + splat_word(kOne));
  const Number exponent =
      from_bits(biased + splat_word(kTwoTo23)) - select(is_tiny, splat(0x1p23F + 150), splat(0x1p23F + 127));
  const Number inside =
      fma(exponent, splat(kLn2High), fma(exponent, splat(kLn2Low), log_of_one_plus(mantissa - splat(1))));
  return select(x > splat(0), select(x == splat(kInfinite), x, inside),
                select(x == splat(0), splat(-kInfinite), splat(kNotANumber)));
}

/// What the activations are made of. For 16-bit results, a GPU has quicker ones.
struct ExactMath {
  static LOCKSTEP_FORMULA Number exponential(Number x) { return exp(x); }
  static LOCKSTEP_FORMULA Number divide(Number a, Number b) { return a / b; }
};

template <class Math>
LOCKSTEP_FORMULA Number hyperbolic_tangent(Number x) {
  const Exponential e = split_exp(at_most(abs(x), 20) * splat(-2));
  const Number less_one = fma(e.slope * e.rest, e.power, e.power - splat(1));
  const Number size = abs(Math::divide(less_one, less_one + splat(2)));
  return select(x < splat(0), negated(size), size);
}

struct Normal {
  Number below, density;
};

/// The probability is within 1e-7, by formula 7.1.26 of Abramowitz and Stegun for erf.
template <class Math>
LOCKSTEP_FORMULA Normal normal_distribution(Number x) {
  const Number bell = Math::exponential(x * x * splat(-0.5F));
  const Number t = Math::divide(splat(1), fma(abs(x), splat(0.3275911F * 0.70710678F), splat(1)));
  const Number tail = polynomial(t, 1.061405429F / 2, -1.453152027F / 2, 1.421413741F / 2, -0.284496736F / 2,
                                 0.254829592F / 2) *
                      t * bell;
  return {select(x < splat(0), tail, splat(1) - tail), bell * splat(0.39894228F)};
}

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), and 2u is x * (kLinear + kCubic * x^2).
inline constexpr float kLinear = 2 * 0.79788456F, kCubic = kLinear * 0.044715F;

/// For a gate of 1 / (1 + this). Far enough down, that is 0, so that no gradient is denormal.
template <class Math>
LOCKSTEP_FORMULA Number exp_for_gate(Number exponent) {
  return select(exponent > splat(40), splat(kInfinite), Math::exponential(exponent));
}

template <class Math>
LOCKSTEP_FORMULA Number exp_of_minus_2u(Number x) {
  return exp_for_gate<Math>(x * fma(x * x, splat(-kCubic), splat(-kLinear)));
}

template <class Math = ExactMath>
LOCKSTEP_FORMULA Number swiglu(Number gate, Number up) {
  return Math::divide(gate, splat(1) + exp_for_gate<Math>(negated(gate))) * up;
}

/// Turns `gate` and `up` into their gradients.
template <class Math = ExactMath>
LOCKSTEP_FORMULA void differentiate_swiglu(Number upstream, Number& gate, Number& up) {
  const Number open = Math::divide(splat(1), splat(1) + exp_for_gate<Math>(negated(gate)));
  const Number passed = upstream * open, dup = passed * gate;
  gate = passed * up * fma(gate, splat(1) - open, splat(1));
  up = dup;
}

struct Turn {
  Number cosine, sine;
};

/// Within 3e-7 for angles up to 2^20. A `direction` of -1 turns the other way.
LOCKSTEP_FORMULA Turn turn_by(Number angle, float direction) {
  // angle = n * pi + rest, with pi in three parts. The last bit of n, moved to the top, is the sign of both.
  const Number rounder = splat(0x1.8p23F), shifted = fma(angle, splat(0.318309886F), rounder);
  const Number n = shifted - rounder, sign = from_bits(shift_left<31>(bits_of(shifted)) + bits_of(splat(1)));
  const Number rest =
      fma(n, splat(-1.07806057e-14F), fma(n, splat(-1.50995788e-7F), fma(n, splat(-3.1415925F), angle)));
  const Number square = rest * rest;
  return {sign * polynomial(square, 1 / 479001600.0F, -1 / 3628800.0F, 1 / 40320.0F, -1 / 720.0F, 1 / 24.0F,
                            -0.5F, 1.0F),
          sign * splat(direction) * rest *
              polynomial(square, 1 / 6227020800.0F, -1 / 39916800.0F, 1 / 362880.0F, -1 / 5040.0F, 1 / 120.0F,
                         -1 / 6.0F, 1.0F)};
}

LOCKSTEP_FORMULA void rotate(const Turn& turn, Number& x, Number& y) {
  const Number turned = fma(x, turn.cosine, negated(y * turn.sine));
  y = fma(y, turn.cosine, x * turn.sine);
  x = turned;
}

/// Of a `Map`. An op of one operand gets its factor as `b`.
template <Map::Op op, class Math = ExactMath>
LOCKSTEP_FORMULA Number mapped(Number a, [[maybe_unused]] Number b) {
  using Op = Map::Op;
  if constexpr (op == Op::add) {
    return a + b;
  } else if constexpr (op == Op::multiply || op == Op::scale) {
    return a * b;
  } else if constexpr (op == Op::relu || op == Op::relu_gradient) {
    return select((op == Op::relu ? a : b) <= splat(0), splat(0), a);
  } else if constexpr (op == Op::gelu) {
    return a * normal_distribution<Math>(a).below;
  } else if constexpr (op == Op::gelu_gradient) {
    const Normal normal = normal_distribution<Math>(b);
    return a * fma(b, normal.density, normal.below);
  } else if constexpr (op == Op::gelu_tanh) {
    return Math::divide(a, splat(1) + exp_of_minus_2u<Math>(a));
  } else if constexpr (op == Op::gelu_tanh_gradient) {
    const Number gate = Math::divide(splat(1), splat(1) + exp_of_minus_2u<Math>(b));
    return a * gate * fma(splat(1) - gate, b * fma(b * b, splat(3 * kCubic), splat(kLinear)), splat(1));
  } else if constexpr (op == Op::tanh) {
    return hyperbolic_tangent<Math>(a);
  } else {
    return a * fma(negated(b), b, splat(1));
  }
}

LOCKSTEP_FORMULA Number raised(Number x, float exponent) {
  if (!BroadcastMap::is_whole(exponent)) return exp_of_any(splat(exponent) * log(x));
  Number result = splat(1), base = exponent < 0 ? splat(1) / x : x;
  for (auto left = static_cast<int>(exponent < 0 ? -exponent : exponent); left > 0; left /= 2) {
    if (left % 2 == 1) result = result * base;
    base = base * base;
  }
  return result;
}

struct Logistic {
  Number value, slope;
};

/// From an exponential that cannot overflow.
LOCKSTEP_FORMULA Logistic logistic(Number x) {
  const Number small = exp(negated(abs(x))), upper = splat(1) / (splat(1) + small), lower = small * upper;
  return {select(x < splat(0), lower, upper), lower * upper};
}

LOCKSTEP_FORMULA Number evaluate(const BroadcastMap& k, Number a, Number b) {
  using Op = BroadcastMap::Op;
  const Number zero = splat(0), p = splat(k.p), q = splat(k.q);
  switch (k.op) {
    case Op::add:
      return a + b;
    case Op::subtract:
      return a - b;
    case Op::multiply:
      return a * b;
    case Op::divide:
      return a / b;
    case Op::abs:
      return abs(a);
    case Op::abs_gradient:
      return select(b > zero, a, select(b < zero, negated(a), zero));
    case Op::leaky:
      return select(b > zero, a, a * p);
    case Op::clamp:
      return select(a < p, p, at_most(a, k.q));
    case Op::clamp_gradient:
      return select(p <= b, select(b <= q, a, zero), zero);
    case Op::sqrt:
      return sqrt(a);
    case Op::sqrt_gradient:
      return a / (splat(2) * sqrt(b));
    case Op::divisor_gradient:
      return negated(a / b / b);
    case Op::exp:
      return exp_of_any(a - b);
    case Op::log:
      return log(a);
    case Op::power:
      return raised(a, k.p);
    case Op::power_gradient:
      return k.p == 0 ? zero : a * (p * raised(b, k.p - 1));
    case Op::sigmoid:
      return logistic(a).value;
    case Op::sigmoid_gradient:
      return a * logistic(b).slope;
    case Op::silu:
      return a * logistic(a).value;
    case Op::silu_gradient: {
      const Logistic gate = logistic(b);
      return a * fma(b, gate.slope, gate.value);
    }
    case Op::softplus:
      return select(a < zero, zero, a) + log_of_one_plus(exp(negated(abs(a))));
    case Op::softplus_gradient:
      return a * logistic(b).value;
  }
  return zero;
}

LOCKSTEP_FORMULA Number inverse_deviation(Number variance, float eps) {
  return splat(1) / sqrt(variance + splat(eps));
}

/// The middle one, by which a batch norm centres its sums.
LOCKSTEP_FORMULA Number median(Number a, Number b, Number c) {
  const Number low = select(b < a, b, a), high = select(b < a, a, b);
  return select(c < low, low, select(high < c, high, c));
}

/// Turns the sums of a column's distances from `origin`, and of their squares, into its mean and variance.
LOCKSTEP_FORMULA void to_moments(Number& sum, Number& squares, Number origin, float rows) {
  const Number shift = sum / splat(rows), variance = fma(negated(shift), shift, squares / splat(rows));
  sum = origin + shift;
  squares = select(variance < splat(0), splat(0), variance);
}

/// State that decays would stay denormal for many steps, which some processors are slow at.
LOCKSTEP_FORMULA Number flushed(Number x) { return select(abs(x) < splat(kLeastNormal), splat(0), x); }

/// These return the new weight.
LOCKSTEP_FORMULA Number updated(const SgdUpdate& k, Number weight, Number gradient, Number& velocity) {
  const Number step = fma(splat(k.weight_decay), weight, gradient * splat(k.gradient_scale));
  velocity = k.velocity != nullptr ? flushed(fma(splat(k.momentum), velocity, step)) : step;
  return fma(splat(-k.lr), velocity, weight);
}

LOCKSTEP_FORMULA Number updated(const AdamWUpdate& k, Number weight, Number gradient, Number& mean,
                                Number& square) {
  const Number scaled = gradient * splat(k.gradient_scale);
  mean = flushed(fma(scaled - mean, splat(k.mean_rate), mean));
  square = flushed(fma(scaled * splat(k.square_rate), scaled, square * splat(k.square_decay)));
  const Number ratio = mean / fma(sqrt(square), splat(k.root_correction), splat(k.eps));
  return fma(splat(-k.step_size), ratio, weight * splat(k.keep));
}
