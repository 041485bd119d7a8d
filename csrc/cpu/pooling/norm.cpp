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
__attribute__((noinline)) V general_power(V base, Lane<V> exponent) {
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
  }

  TORCHNNX_INLINE Vec<A> operator()(Vec<A> ratio) const {
    const Vec<A> base = magnitude(ratio);
    Vec<A> result = splat<Vec<A>>(1);
    if (halves_ == 0 && !odd_) return result;
    if (halves_ < 0) {
      result = general_power(base, exponent_);
    } else {
      if (halves_ % 2) {
        TORCHNNX_UNROLL
        for (int i = 0; i < kLanes<A>; ++i) result[i] = std::sqrt(base[i]);
      }
      for (int i = halves_ / 2; i > 0; --i) result *= base;
      if (exponent_ < 0) result = 1 / result;
    }
    if (odd_) result = ratio < 0 ? -result : result;
    return ratio == 0 ? Vec<A>{} : result;
  }

 private:
  A exponent_;
  bool odd_;
  int halves_;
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

  template <class G>
  TORCHNNX_INLINE void operator()(const G& group) const {
    Vec<A> largest{}, total{};
    for (const Tap& tap : group.taps) {
      const Vec<A> value = magnitude(group.source(0, tap).read(x));
      largest = value > largest ? value : largest;
    }
    const auto usable = (largest > 0) & (largest <= std::numeric_limits<A>::max());
    const Vec<A> unit = blend(usable, largest, splat<Vec<A>>(1));
    for (const Tap& tap : group.taps) total += power(group.source(0, tap).read(x) / unit);
    group.target(0).write(scale, unit);
    group.target(0).write(y, unit * root(total));
  }
};

// Gathering, x belongs to the sources and scale to the target; scattering, the reverse.
template <class A, bool kGathers>
struct PowerSum {
  const A *values, *x, *scale;
  A* result;
  Raise<A> power;

  template <class G>
  TORCHNNX_INLINE void operator()(const G& group) const {
    const auto target = group.target(0);
    Vec<A> total{};
    for (const Tap& tap : group.taps) {
      const auto source = group.source(0, tap);
      const Vec<A> ratio =
          (kGathers ? source : target).read(x) / load_or_ones(scale, kGathers ? target : source);
      total += load_or_ones(values, source) * power(ratio);
    }
    target.write(result, total);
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
      sweep<A, 1>(tile, tile.whole_pass(), rule);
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
      sweep<A, 1>(tile, tile.whole_pass(), rule);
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
