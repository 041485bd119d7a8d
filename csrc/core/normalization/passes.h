// The arithmetic of the norms and softmax, as passes over a group, for scalars and vectors alike.
//
// A pass takes `step` on each element, which adds to its sums. `finish` turns their totals into
// what later passes read. The last pass, Apply, gives the results, and its sums are the
// parameters'.
#pragma once

#include "core/activation/elementary.h"
#include "core/normalization.h"

namespace torchnnx::passes {

using maths::all;
using maths::multiply_add;

template <class V, int N>
struct Values {
  V at[N];

  TORCHNNX_INLINE V& operator[](int i) { return at[i]; }
  TORCHNNX_INLINE const V& operator[](int i) const { return at[i]; }
};

// What is known of a group: its statistics, then what Projections found.
constexpr int kMostSums = 7, kProjection = kStatistics, kFields = kStatistics + kMostSums;
template <class V>
using Group = Values<V, kFields>;

template <class V>
struct Element {
  V x, exponential, cotangent, direction;
  V weight, bias, weight_direction, bias_direction;
  V value, gradient;
};

template <class A>
struct Constants {
  A count, eps, root_eps;
  bool centres, is_fixed, is_moved;

  explicit Constants(const Normalization& op)
      : count(static_cast<A>(op.rows * op.width)),
        eps(static_cast<A>(op.eps)),
        root_eps(static_cast<A>(sqrt(fabs(op.eps)))),
        centres(op.form != NormForm::rms),
        is_fixed(op.form == NormForm::fixed),
        is_moved(op.form == NormForm::softmax_slope_moved) {}
};

// The three forms that standardize differ only by their Constants.
constexpr NormForm kNorm = NormForm::standardize;

template <NormMode M>
constexpr bool kPulls = M == NormMode::pullback || M == NormMode::second;
template <NormMode M>
constexpr bool kPushes = M == NormMode::pushforward || M == NormMode::second;

template <class V>
TORCHNNX_INLINE V standardized(const Group<V>& group, V x) {
  return multiply_add(multiply_add(x, group[kScale], group[kShift]), group[kGain], group[kLift]);
}

template <class V>
TORCHNNX_INLINE V exponential_of(const Group<V>& group, V x) {
  return maths::exponential(maths::at_least(x + group[kShift], all<V>(-maths::kFar<V>))).value();
}

template <class V, class A>
TORCHNNX_INLINE void complete_fixed(Group<V>& group, const Constants<A>& constants) {
  group[kScale] = all<V>(1);
  group[kShift] = -group[kMean];
  group[kGain] = 1 / maths::square_root(group[kVariance] + constants.eps);
  group[kLift] = V{};
}

struct Pass {
  static constexpr int kKnown = kMean;  // the fields that `step` reads end here
  static constexpr bool kReadsParameters = false, kIsLast = false;
  static constexpr bool kReadsExponential = false, kWritesExponential = false;
  static constexpr bool kWritesValue = false, kWritesGradient = false;
  static constexpr NormMode kMode = NormMode::value;

  template <class V>
  static TORCHNNX_INLINE V start(int) {
    return V{};
  }
  template <class V>
  static TORCHNNX_INLINE V merge(int, V a, V b) {
    return a + b;
  }
};

// The largest element and, for a norm, the smallest and the sum.
template <bool kIsNorm>
struct Extent : Pass {
  static constexpr int kSums = kIsNorm ? 3 : 1, kKnown = 0;

  template <class V>
  static TORCHNNX_INLINE V start(int i) {
    return all<V>(i == 0 ? -INFINITY : i == 1 ? INFINITY : 0);
  }
  // Both ends pass over a NaN in b. The next pass spreads it.
  template <class V>
  static TORCHNNX_INLINE V merge(int i, V a, V b) {
    return i == 0 ? maths::at_least(a, b) : i == 1 ? maths::at_most(a, b) : a + b;
  }
  template <class V, class A>
  static TORCHNNX_INLINE void step(Values<V, kSums>& sums, const Group<V>&, Element<V>& element,
                                   const Constants<A>&) {
    TORCHNNX_UNROLL_ORDERS
    for (int i = 0; i < kSums; ++i) sums[i] = merge(i, sums[i], element.x);
  }
  template <class V, class A>
  static TORCHNNX_INLINE void finish(Group<V>& group, const Values<V, kSums>& sums,
                                     [[maybe_unused]] const Constants<A>& constants) {
    V scale = all<V>(1), centre = sums[0];
    if constexpr (kIsNorm) {
      const V high = sums[0], low = sums[1];
      // The sum may have overflowed, and a constant group must lose all of its value.
      centre = maths::at_most(maths::at_least(low, sums[2] / constants.count), high);
      const V spread = constants.centres ? high / 2 - low / 2 : maths::at_least(high, -low);
      const V reach = maths::at_least(spread, all<V>(constants.root_eps));
      scale = spread > 0 ? maths::inverse_power_of_two(reach) : scale;
      if (!constants.centres) centre = V{};
    }
    group[kScale] = scale;
    group[kShift] = -(centre * scale);
  }
};

struct Moments : Pass {
  static constexpr int kSums = 2, kKnown = kGain;

  template <class V, class A>
  static TORCHNNX_INLINE void step(Values<V, kSums>& sums, const Group<V>& group,
                                   Element<V>& element, const Constants<A>&) {
    const V scaled = multiply_add(element.x, group[kScale], group[kShift]);
    sums[0] += scaled;
    sums[1] = multiply_add(scaled, scaled, sums[1]);
  }
  template <class V, class A>
  static TORCHNNX_INLINE void finish(Group<V>& group, const Values<V, kSums>& sums,
                                     const Constants<A>& constants) {
    const V scale = group[kScale], mean = constants.centres ? sums[0] / constants.count : V{};
    const V variance = maths::at_least(multiply_add(-mean, mean, sums[1] / constants.count), V{});
    group[kGain] = 1 / maths::square_root(variance + constants.eps * scale * scale);
    group[kLift] = -mean * group[kGain];
    group[kMean] = (mean - group[kShift]) / scale;
    group[kVariance] = variance / scale / scale;
  }
};

template <bool kWithLogarithm>
struct Exponentials : Pass {
  static constexpr int kSums = 1, kKnown = kGain;
  static constexpr bool kWritesExponential = true;

  template <class V, class A>
  static TORCHNNX_INLINE void step(Values<V, kSums>& sums, const Group<V>& group,
                                   Element<V>& element, const Constants<A>&) {
    element.exponential = exponential_of(group, element.x);
    sums[0] += element.exponential;
  }
  template <class V, class A>
  static TORCHNNX_INLINE void finish(Group<V>& group, const Values<V, kSums>& sums,
                                     const Constants<A>&) {
    group[kGain] = 1 / sums[0];
    group[kLift] = kWithLogarithm ? -maths::logarithm(sums[0]) : V{};
    group[kMean] = group[kVariance] = V{};
  }
};

// With z the standardized value, u = cotangent * weight, v = direction and h = cotangent * weight's
// direction, a norm takes the means of u, u z; v, v z; u v; h, h z. With p the softmax, it takes
// the sums of p u; p v; p u v, and its logarithm those of u; p v. A mode leaves out what it lacks.
template <NormForm F, NormMode M>
struct Projections : Pass {
  static constexpr int kEach = F == kNorm ? 2 : 1, kOfDirection = kPulls<M> ? kEach : 0;
  static constexpr int kSums = M != NormMode::second    ? kEach
                               : F == kNorm             ? 7
                               : F == NormForm::softmax ? 3
                                                        : 2;
  static constexpr bool kReadsParameters = F == kNorm && kPulls<M>, kReadsExponential = F != kNorm;
  static constexpr NormMode kMode = M;

  template <class V, class A>
  static TORCHNNX_INLINE void step(Values<V, kSums>& sums, const Group<V>& group,
                                   Element<V>& element, const Constants<A>&) {
    [[maybe_unused]] const V v = element.direction;
    if constexpr (F == kNorm) {
      [[maybe_unused]] const V u = element.cotangent * element.weight;
      const V z = standardized(group, element.x);
      if constexpr (kPulls<M>) project(sums, 0, u, z);
      if constexpr (kPushes<M>) project(sums, kOfDirection, v, z);
      if constexpr (M == NormMode::second) {
        sums[4] = multiply_add(u, v, sums[4]);
        project(sums, 5, element.cotangent * element.weight_direction, z);
      }
    } else {
      const V p = element.exponential * group[kGain];
      [[maybe_unused]] const V u =
          F == NormForm::softmax ? p * element.cotangent : element.cotangent;
      if constexpr (kPulls<M>) sums[0] += u;
      if constexpr (kPushes<M>) sums[kOfDirection] = multiply_add(p, v, sums[kOfDirection]);
      if constexpr (kSums == 3) sums[2] = multiply_add(u, v, sums[2]);
    }
  }
  template <class V, class A>
  static TORCHNNX_INLINE void finish(Group<V>& group, const Values<V, kSums>& sums,
                                     const Constants<A>& constants) {
    TORCHNNX_UNROLL_ORDERS
    for (int i = 0; i < kSums; ++i) {
      const bool is_dropped = F == kNorm && !constants.centres && (i == 0 || i == 2 || i == 5);
      group[kProjection + i] = is_dropped ? V{} : F == kNorm ? sums[i] / constants.count : sums[i];
    }
  }

 private:
  template <class V>
  static TORCHNNX_INLINE void project(Values<V, kSums>& sums, int first, V a, V z) {
    sums[first] += a;
    sums[first + 1] = multiply_add(a, z, sums[first + 1]);
  }
};

template <NormForm F, NormMode M>
struct Apply : Pass {
  static constexpr int kSums = 2, kOfDirection = Projections<F, M>::kOfDirection;
  static constexpr int kKnown =
      M == NormMode::value ? kMean : kProjection + Projections<F, M>::kSums;
  static constexpr bool kReadsParameters = F == kNorm, kIsLast = true;
  static constexpr bool kReadsExponential =
      F == NormForm::softmax || (F != kNorm && M != NormMode::value);
  static constexpr bool kWritesValue = M != NormMode::pullback, kWritesGradient = kPulls<M>;
  static constexpr NormMode kMode = M;

  template <class V, class A>
  static TORCHNNX_INLINE void step([[maybe_unused]] Values<V, kSums>& sums, const Group<V>& group,
                                   Element<V>& element,
                                   [[maybe_unused]] const Constants<A>& constants) {
    if constexpr (F == kNorm)
      step_norm(sums, group, element, constants.is_fixed);
    else
      step_softmax(group, element);
  }

 private:
  // The derivative of z along `a`, whose projections are `mean[0]` and `mean[1]`.
  template <class V>
  static TORCHNNX_INLINE V moved(V a, const V* mean, V z, V slope) {
    return slope * multiply_add(-mean[1], z, a - mean[0]);
  }

  template <class V>
  static TORCHNNX_INLINE void step_norm([[maybe_unused]] Values<V, kSums>& sums,
                                        const Group<V>& group, Element<V>& e, bool is_fixed) {
    const V z = standardized(group, e.x);
    // Fixed statistics have no projections, and an infinite z must not turn their zeros into NaN.
    [[maybe_unused]] const V moving = is_fixed ? V{} : z, slope = group[kScale] * group[kGain];
    [[maybe_unused]] const V u = e.cotangent * e.weight, *mean = &group[kProjection];
    if constexpr (M == NormMode::value) {
      e.value = multiply_add(z, e.weight, e.bias);
    } else if constexpr (M == NormMode::pullback) {
      e.gradient = moved(u, mean, moving, slope);
      sums[0] = multiply_add(e.cotangent, z, sums[0]);
      sums[1] += e.cotangent;
    } else {
      const V change = moved(e.direction, mean + kOfDirection, moving, slope);
      e.value =
          multiply_add(change, e.weight, multiply_add(z, e.weight_direction, e.bias_direction));
      if constexpr (M == NormMode::second) {
        V bend = moving * (mean[4] - mean[0] * mean[2] - 3 * mean[1] * mean[3]);
        bend =
            multiply_add(mean[3], u - mean[0], multiply_add(mean[1], e.direction - mean[2], bend));
        const V straight = moved(e.cotangent * e.weight_direction, mean + 5, moving, slope);
        e.gradient = multiply_add(-slope, slope * bend, straight);
        sums[0] = multiply_add(e.cotangent, change, sums[0]);
      }
    }
  }

  template <class V>
  static TORCHNNX_INLINE void step_softmax(const Group<V>& group, Element<V>& e) {
    constexpr bool kPlain = F == NormForm::softmax;
    const V p = e.exponential * group[kGain];
    [[maybe_unused]] const V* const sum = &group[kProjection];
    if constexpr (M == NormMode::value) {
      e.value = kPlain ? p : e.x + group[kShift] + group[kLift];
    } else if constexpr (M == NormMode::pullback) {
      e.gradient = kPlain ? p * (e.cotangent - sum[0]) : multiply_add(-sum[0], p, e.cotangent);
    } else {
      const V v = e.direction - sum[kOfDirection];
      e.value = kPlain ? p * v : v;
      if constexpr (M == NormMode::second && kPlain)
        e.gradient = p * multiply_add(e.cotangent - sum[0], v, sum[0] * sum[1] - sum[2]);
      else if constexpr (M == NormMode::second)
        e.gradient = -sum[0] * p * v;
    }
  }
};

// The passes of the slopes. With p the softmax, g the cotangent and v the direction, they take the
// sums of p g; p v, and for its logarithm those of g; p v.
template <NormForm F, NormMode M, bool kLast>
struct Slope : Pass {
  static constexpr bool kPlain = F == NormForm::softmax_slope, kIsLast = kLast;
  static constexpr int kSums = kPushes<M> ? 2 : 1, kKnown = kLast ? kProjection + kSums : 0;
  static constexpr bool kWritesValue = kLast && kPushes<M>, kWritesGradient = kLast;
  static constexpr NormMode kMode = M;

  template <class V, class A>
  static TORCHNNX_INLINE void step([[maybe_unused]] Values<V, kSums>& sums, const Group<V>& group,
                                   Element<V>& e, [[maybe_unused]] const Constants<A>& constants) {
    [[maybe_unused]] const V p = kPlain ? e.x : exponential_of(Group<V>{}, e.x);
    [[maybe_unused]] const V g = e.cotangent, v = e.direction, *sum = &group[kProjection];
    if constexpr (!kLast) {
      sums[0] += kPlain ? p * g : g;
      if constexpr (kPushes<M>) sums[1] = multiply_add(constants.is_moved ? g : p, v, sums[1]);
    } else if constexpr (!kPushes<M>) {
      e.gradient = kPlain ? p * (g - sum[0]) : multiply_add(-sum[0], p, g);
    } else if constexpr (kPlain) {
      e.value = p * (v - sum[1]);
      e.gradient = multiply_add(v, g - sum[0], -(constants.is_moved ? p : g) * sum[1]);
    } else {
      e.value = v - sum[1];
      e.gradient = -sum[0] * p * v;
    }
  }
  template <class V, class A>
  static TORCHNNX_INLINE void finish(Group<V>& group, const Values<V, kSums>& sums,
                                     const Constants<A>&) {
    TORCHNNX_UNROLL_ORDERS
    for (int i = 0; i < kSums; ++i) group[kProjection + i] = sums[i];
  }
};

template <NormMode M>
struct Projections<NormForm::softmax_slope, M> : Slope<NormForm::softmax_slope, M, false> {};
template <NormMode M>
struct Apply<NormForm::softmax_slope, M> : Slope<NormForm::softmax_slope, M, true> {};
template <NormMode M>
struct Projections<NormForm::log_softmax_slope, M> : Slope<NormForm::log_softmax_slope, M, false> {
};
template <NormMode M>
struct Apply<NormForm::log_softmax_slope, M> : Slope<NormForm::log_softmax_slope, M, true> {};

// The second pass of the value. A derivative has one pass before Apply, and fixed statistics none.
template <NormForm F>
using Spread = std::conditional_t<F == kNorm, Moments, Exponentials<F == NormForm::log_softmax>>;

// Calls body(form, mode) with both as constants.
template <class Body>
void with_form_and_mode(const Normalization& op, Body&& body) {
  using M = NormMode;
  const auto pulling = [&](auto form) {
    if (op.mode == M::second) return body(form, std::integral_constant<M, M::second>{});
    return body(form, std::integral_constant<M, M::pullback>{});
  };
  const auto with_mode = [&](auto form) {
    switch (op.mode) {
      case M::value: return body(form, std::integral_constant<M, M::value>{});
      case M::pushforward: return body(form, std::integral_constant<M, M::pushforward>{});
      default: return pulling(form);
    }
  };
  using F = NormForm;
  switch (op.form) {
    case F::softmax: return with_mode(std::integral_constant<F, F::softmax>{});
    case F::log_softmax: return with_mode(std::integral_constant<F, F::log_softmax>{});
    case F::softmax_slope:
    case F::softmax_slope_moved: return pulling(std::integral_constant<F, F::softmax_slope>{});
    case F::log_softmax_slope: return pulling(std::integral_constant<F, F::log_softmax_slope>{});
    default: return with_mode(std::integral_constant<F, kNorm>{});
  }
}

}  // namespace torchnnx::passes
