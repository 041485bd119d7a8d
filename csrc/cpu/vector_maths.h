// Lets the definitions in core/activation run on this variant's vectors.
#pragma once

#include "core/activation/lanes.h"
#include "cpu/simd.h"

namespace torchnnx::maths {

template <class V>
struct Lanes<V, std::enable_if_t<!std::is_floating_point_v<V>>> {
  using Scalar = TORCHNNX_ISA::Lane<V>;
  static constexpr int kWidth = TORCHNNX_ISA::kWidth<V>;
  using Bits = TORCHNNX_ISA::Vec<typename Lanes<Scalar>::Bits, kWidth>;
#if defined(__FMA__) || defined(__aarch64__)
  static constexpr bool kFusesMultiplyAdd = true;
#else
  static constexpr bool kFusesMultiplyAdd = false;
#endif

  static TORCHNNX_INLINE V multiply_add(V a, V b, V c) { return TORCHNNX_ISA::fma(a, b, c); }

  // Against a constant, GCC would compare and then blend.
  static TORCHNNX_INLINE V at_least(V x, V low) {
#ifdef __AVX2__
    if constexpr (std::is_same_v<V, TORCHNNX_ISA::Vec<float, 8>>) return _mm256_max_ps(low, x);
    if constexpr (std::is_same_v<V, TORCHNNX_ISA::Vec<double, 4>>) return _mm256_max_pd(low, x);
#endif
    return low > x ? low : x;
  }

  template <class Function>
  static TORCHNNX_INLINE V by_lane(V x, Function function) {
    TORCHNNX_UNROLL
    for (int i = 0; i < kWidth; ++i) x[i] = function(x[i]);
    return x;
  }

  template <class Rare>
  static TORCHNNX_INLINE V unless_beyond(V x, Scalar limit, V usual, Rare rare) {
    const auto beyond = (x > limit) | (x < -limit);
    const auto words = bit_cast<TORCHNNX_ISA::Vec<std::uint64_t, sizeof(V) / 8>>(beyond);
    std::uint64_t any = 0;
    TORCHNNX_UNROLL
    for (std::size_t i = 0; i < sizeof(V) / 8; ++i) any |= words[i];
    if (__builtin_expect(any == 0, 1)) return usual;
    Scalar inputs[kWidth], results[kWidth];
    TORCHNNX_ISA::store(inputs, x);
    for (int i = 0; i < kWidth; ++i) results[i] = rare(inputs[i]);
    return beyond ? TORCHNNX_ISA::load<Scalar, kWidth>(results) : usual;
  }
};

}  // namespace torchnnx::maths
