// The arithmetic that lets one definition serve a scalar and a SIMD vector, both called V.
// Comparisons and `mask ? a : b` already work on both.
#pragma once

#include <math.h>

#include <type_traits>

#include "core/portable.h"

// Loops over the order of a derivative must unroll where the order is a constant.
#ifdef __CUDA_ARCH__
#define TORCHNNX_UNROLL_ORDERS _Pragma("unroll")
#elif defined(__CUDACC__) || defined(__clang__)
#define TORCHNNX_UNROLL_ORDERS
#else
#define TORCHNNX_UNROLL_ORDERS _Pragma("GCC unroll 6")
#endif

namespace torchnnx::maths {

// For float and double. cpu/vector_maths.h adds the vectors.
template <class V, class = void>
struct Lanes {
  using Scalar = V;
  using Bits = std::conditional_t<sizeof(V) == 4, std::uint32_t, std::uint64_t>;
  static constexpr bool kFusesMultiplyAdd = true;

  static TORCHNNX_INLINE V multiply_add(V a, V b, V c) {
    if constexpr (sizeof(V) == 4)
      return fmaf(a, b, c);
    else
      return ::fma(a, b, c);
  }
  static TORCHNNX_INLINE V at_least(V x, V low) { return low > x ? low : x; }
  template <class Function>
  static TORCHNNX_INLINE V by_lane(V x, Function function) {
    return function(x);
  }
  // `usual` where |x| <= limit, and rare(x) elsewhere.
  template <class Rare>
  static TORCHNNX_INLINE V unless_beyond(V x, Scalar limit, V usual, Rare rare) {
    return x > limit || x < -limit ? rare(x) : usual;
  }
};

template <class V>
using Scalar = typename Lanes<V>::Scalar;
template <class V>
using Bits = typename Lanes<V>::Bits;
template <class V>
constexpr bool is_single = sizeof(Scalar<V>) == 4;
template <class V>
constexpr int kFractionBits = is_single<V> ? 23 : 52;

// The number in every lane.
template <class V>
TORCHNNX_INLINE V all(double number) {
  return static_cast<Scalar<V>>(number) - V{};
}

// What `number` loses when it is rounded to a float; 0 for a double.
template <class V>
TORCHNNX_INLINE V rounding_loss(double number) {
  return all<V>(number - static_cast<Scalar<V>>(number));
}

template <class V>
TORCHNNX_INLINE V multiply_add(V a, V b, V c) {
  return Lanes<V>::multiply_add(a, b, c);
}

template <class V>
TORCHNNX_INLINE Bits<V> sign_bit(V x) {
  return bit_cast<Bits<V>>(x) & bit_cast<Bits<V>>(all<V>(-0.0));
}

// `value`, negated where `x` is negative.
template <class V>
TORCHNNX_INLINE V times_sign(V value, V x) {
  return bit_cast<V>(bit_cast<Bits<V>>(value) ^ sign_bit(x));
}

template <class V>
TORCHNNX_INLINE V magnitude(V x) {
  return bit_cast<V>(bit_cast<Bits<V>>(x) & ~bit_cast<Bits<V>>(all<V>(-0.0)));
}

// Both keep a NaN in x.
template <class V>
TORCHNNX_INLINE V at_least(V x, V low) {
  return Lanes<V>::at_least(x, low);
}
template <class V>
TORCHNNX_INLINE V at_most(V x, V high) {
  return high < x ? high : x;
}

template <class V>
TORCHNNX_INLINE V square_root(V x) {
  return Lanes<V>::by_lane(x, [](Scalar<V> lane) { return sqrt(lane); });
}
template <class V>
TORCHNNX_INLINE V logarithm(V x) {
  return Lanes<V>::by_lane(x, [](Scalar<V> lane) { return log(lane); });
}

// A normal power of two that brings a positive x close to 1.
template <class V>
TORCHNNX_INLINE V inverse_power_of_two(V x) {
  constexpr double kLimit = is_single<V> ? 0x1p126 : 0x1p1022;
  const Bits<V> bits = bit_cast<Bits<V>>(at_most(at_least(x, all<V>(1 / kLimit)), all<V>(kLimit)));
  const Bits<V> one = bit_cast<Bits<V>>(all<V>(1));
  return bit_cast<V>(one + one - (bits >> kFractionBits<V> << kFractionBits<V>));
}

// a * b - product exactly, where `product` is a * b rounded.
template <class V>
TORCHNNX_INLINE V product_error(V a, V b, V product) {
  if constexpr (Lanes<V>::kFusesMultiplyAdd) {
    return multiply_add(a, b, -product);
  } else {
    constexpr int kDropped = kFractionBits<V> / 2 + 1;
    const V a_high = bit_cast<V>(bit_cast<Bits<V>>(a) >> kDropped << kDropped), a_low = a - a_high;
    const V b_high = bit_cast<V>(bit_cast<Bits<V>>(b) >> kDropped << kDropped), b_low = b - b_high;
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
  }
}

// a + b - sum exactly, where `sum` is a + b rounded.
template <class V>
TORCHNNX_INLINE V sum_error(V a, V b, V sum) {
  const V b_part = sum - a;
  return (a - (sum - b_part)) + (b - b_part);
}

template <class V>
TORCHNNX_INLINE V power(V base, int exponent) {
  V result = all<V>(1);
  TORCHNNX_UNROLL_ORDERS
  for (int i = 0; i < exponent; ++i) result = result * base;
  return result;
}

// c[0] + c[1] x + c[2] x^2 + ...
template <class V, class... Rest>
TORCHNNX_INLINE V polynomial([[maybe_unused]] V x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return all<V>(first);
  else
    return multiply_add(polynomial(x, rest...), x, all<V>(first));
}

}  // namespace torchnnx::maths
