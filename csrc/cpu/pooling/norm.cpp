// Lp-norm pooling, and the sums of powers that make up its derivatives.
#include <cmath>

#include "core/activation/elementary.h"
#include "core/pooling.h"
#include "cpu/pooling/sweep.h"
#include "cpu/vector_maths.h"

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

using maths::magnitude;

// e^(exponent * log(base)), for a base that is not 0.
template <class V>
TORCHNNX_INLINE V general_power(V base, Lane<V> exponent) {
  using Bits = maths::Bits<V>;
  using Limits = std::numeric_limits<Lane<V>>;
  constexpr int kShift = maths::kFractionBits<V>;
  const auto all = maths::all<V>;
  // base = fraction * 2^doublings, with the fraction within a factor of sqrt(2) of 1.
  const auto subnormal = base < Limits::min();
  const Bits bits = bit_cast<Bits>(subnormal ? base * all(0x1p64) : base);
  const Bits one = bit_cast<Bits>(all(1)), rounder = bit_cast<Bits>(all(maths::kRounder<V>));
  const Bits biased = (bits + one - bit_cast<Bits>(all(M_SQRT1_2))) >> kShift;
  const V fraction = bit_cast<V>(bits + one - (biased << kShift));
  const V doublings = bit_cast<V>(rounder + biased - (one >> kShift)) - bit_cast<V>(rounder) -
                      (subnormal ? all(64) : V{});
  const V u = (fraction - 1) / (fraction + 1);
  const V logarithm =
      fma(doublings, all(maths::kLn2), fma(u * u * u, maths::atanh_rest(u * u), u + u));
  const V far = all(maths::kFar<V>),
          product = (base <= Limits::max() ? logarithm : base) * exponent;
  const V result =
      maths::exponential<true>(maths::at_most(maths::at_least(product, -far), far)).value();
  return base == base ? result : base;
}

// A Power on vectors. Small multiples of one half, which are all that an integer p needs of the
// inputs, take a few products and a square root.
template <class A>
class Raise {
 public:
  explicit Raise(Power power) : exponent_(static_cast<A>(power.exponent)), odd_(power.odd) {
    const double halves = 2 * std::abs(power.exponent);
    halves_ = halves <= 16 && halves == std::floor(halves) ? static_cast<int>(halves) : -1;
    factors_ = power.exponent > 0 && halves_ % 2 == 0 ? halves_ / 2 : 0;
  }

  // In place. The vectors share the branches.
  template <int N>
  TORCHNNX_INLINE void operator()(Vec<A> (&ratios)[N]) const {
    if (factors_ == 0)
      return unroll<N>([&](int i) TORCHNNX_INLINED { ratios[i] = unusual(ratios[i]); });
    Vec<A> bases[N];
    unroll<N>([&](int i) TORCHNNX_INLINED { bases[i] = magnitude(ratios[i]); });
    if (!odd_) unroll<N>([&](int i) TORCHNNX_INLINED { ratios[i] = bases[i]; });
    for (int left = factors_; left > 1; --left)
      unroll<N>([&](int i) TORCHNNX_INLINED { ratios[i] *= bases[i]; });
  }

 private:
  __attribute__((noinline)) Vec<A> unusual(Vec<A> ratio) const {
    const Vec<A> base = magnitude(ratio);
    Vec<A> result = splat<Vec<A>>(1);
    if (halves_ == 0 && !odd_) return result;
    if (halves_ < 0) {
      result = general_power(base, exponent_);
    } else {
      if (halves_ % 2) result = maths::square_root(base);
      for (int i = halves_ / 2; i > 0; --i) result *= base;
      if (exponent_ < 0) result = 1 / result;
    }
    if (odd_) result = ratio < 0 ? -result : result;
    return ratio == 0 ? Vec<A>{} : result;
  }

  A exponent_;
  bool odd_;
  int halves_, factors_;  // the latter of a small positive integer, and else 0
};

template <class A, class Place>
TORCHNNX_INLINE Vec<A> load_or_ones(const A* data, Place place) {
  return data ? place.read(data) : splat<Vec<A>>(1);
}

template <class A>
struct Norm {
  const A* x;
  A *y, *scale;
  Raise<A> power, root;

  template <class G, int N = G::kSize>
  TORCHNNX_INLINE void operator()(const G& group) const {
    Vec<A> units[N] = {}, totals[N] = {}, terms[N];
    for (const Tap& tap : group.taps)
      unroll<N>([&](int i) TORCHNNX_INLINED {
        units[i] = maths::at_least(units[i], magnitude(group.source(i, tap).read(x)));
      });
    unroll<N>([&](int i) TORCHNNX_INLINED {
      const auto usable = (units[i] > 0) & (units[i] <= std::numeric_limits<A>::max());
      units[i] = blend(usable, units[i], splat<Vec<A>>(1));
    });
    for (const Tap& tap : group.taps) {
      unroll<N>([&](int i)
                    TORCHNNX_INLINED { terms[i] = group.source(i, tap).read(x) / units[i]; });
      power(terms);
      unroll<N>([&](int i) TORCHNNX_INLINED { totals[i] += terms[i]; });
    }
    root(totals);
    unroll<N>([&](int i) TORCHNNX_INLINED { totals[i] *= units[i]; });
    group.put(scale, units, false);
    group.put(y, totals, false);
  }
};

// Gathering, x belongs to the sources and scale to the target; scattering, the reverse.
template <class A, bool kGathers>
struct PowerSum {
  const A *values, *x, *scale;
  A* result;
  Raise<A> power;

  template <class G, int N = G::kSize>
  TORCHNNX_INLINE void operator()(const G& group) const {
    Vec<A> own[N], totals[N] = {}, terms[N];
    unroll<N>([&](int i) TORCHNNX_INLINED {
      own[i] = load_or_ones(kGathers ? scale : x, group.target(i));
    });
    for (const Tap& tap : group.taps) {
      unroll<N>([&](int i) TORCHNNX_INLINED {
        const auto source = group.source(i, tap);
        terms[i] = kGathers ? source.read(x) / own[i] : own[i] / load_or_ones(scale, source);
      });
      power(terms);
      if (values)
        unroll<N>([&](int i) TORCHNNX_INLINED { terms[i] *= group.source(i, tap).read(values); });
      unroll<N>([&](int i) TORCHNNX_INLINED { totals[i] += terms[i]; });
    }
    group.put(result, totals, false);
  }
};

template <class Body>
void with_wide_float(DType dtype, Body&& body) {
  dtype == DType::float64 ? body(double{}) : body(float{});
}

template <bool kGathers>
void sum_powers(const Context& context, const Window& window, const Power& power,
                const View& values, const View& x, const View& scale, const View& result) {
  constexpr Side kSource = kGathers ? kInput : kOutput, kTarget = kGathers ? kOutput : kInput;
  constexpr Direction kDirection = kGathers ? Direction::forward : Direction::spread;
  with_wide_float(x.dtype, [&](auto element) {
    using A = decltype(element);
    for_each_tile(context, window, x, kGathers ? result : values, kDirection, [&](Tile& tile) {
      const PowerSum<A, kGathers> rule{tile.read<A>(values, kSource), tile.read<A>(x, kInput),
                                       tile.read<A>(scale, kOutput), tile.write<A>(result, kTarget),
                                       Raise<A>(power)};
      sweep<A>(tile, tile.whole_pass(), rule);
    });
  });
}

}  // namespace

void lpnormpool(const Context& context, const Window& window, double p, const View& x,
                const View& y, const View& scale) {
  with_wide_float(x.dtype, [&](auto element) {
    using A = decltype(element);
    for_each_tile(context, window, x, y, Direction::forward, [&](Tile& tile) {
      const Norm<A> rule{tile.read<A>(x, kInput), tile.write<A>(y, kOutput),
                         tile.write<A>(scale, kOutput), Raise<A>({p, false}),
                         Raise<A>({1 / p, false})};
      sweep<A>(tile, tile.whole_pass(), rule);
    });
  });
}

void power_gather(const Context& context, const Window& window, const Power& power,
                  const View& values, const View& x, const View& scale, const View& y) {
  sum_powers<true>(context, window, power, values, x, scale, y);
}

void power_scatter(const Context& context, const Window& window, const Power& power,
                   const View& values, const View& x, const View& scale, const View& result) {
  sum_powers<false>(context, window, power, values, x, scale, result);
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
