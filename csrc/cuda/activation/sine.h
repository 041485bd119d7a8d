// The sine on the device. CUDA's own reduces large arguments in an array, which would give a stack
// frame to every kernel that can apply an activation.
#pragma once

#include "core/activation/definitions.h"
#include "cuda/runtime.h"

namespace torchnnx::cuda {

using Turns = unsigned __int128;  // an angle, in units of 2^-128 of a full turn

// For a finite |x| >= 1. With x = significand * 2^exponent, the bits of 1 / (2 pi) down to
// 2^-exponent add only whole turns, and the next 192 are enough (Payne and Hanek's method).
TORCHNNX_DEVICE Turns turns_of(double x) {
  // floor(2^1216 / (2 pi)), highest word first.
  static constexpr std::uint64_t kTurnsPerRadian[] = {
      0x0000000000000000, 0x28be60db9391054a, 0x7f09d5f47d4d3770, 0x36d8a5664f10e410,
      0x7f9458eaf7aef158, 0x6dc91b8e909374b8, 0x01924bba82746487, 0x3f877ac72c4a69cf,
      0xba208d7d4baed121, 0x3a671c09ad17df90, 0x4e64758e60d4ce7d, 0x272117e2ef7e4a0e,
      0xc7fe25fff7816603, 0xfbcbc462d6829b47, 0xdb4d9fb3c9f2c26d, 0xd3d18fd9a797fa8b,
      0x5d49eeb1faf97c5e, 0xcf41ce7de294a4ba, 0x9afed7ec47e35742, 0x1580cc11bf1edaea};
  constexpr std::uint64_t kLeadingOne = std::uint64_t{1} << 52;
  const auto bits = bit_cast<std::uint64_t>(maths::magnitude(x));
  const std::uint64_t significand = bits % kLeadingOne + kLeadingOne;
  const int exponent = static_cast<int>(bits >> 52) - 1075;
  const unsigned skipped = 64 + exponent, shift = skipped % 64;
  const auto word = [&](int i) -> std::uint64_t {
    const std::uint64_t* const from = kTurnsPerRadian + skipped / 64 + i;
    return from[0] << shift | from[1] >> 1 >> (63 - shift);
  };
  const Turns turns = (Turns{significand * word(0)} << 64) + Turns{significand} * word(1) +
                      multiply_high(significand, word(2));
  return x < 0 ? -turns : turns;
}

// The n-th derivative of sin, for |x| >= 1.
inline TORCHNNX_OUTLINED double far_sine(int n, double x) {
  if (x - x != 0) return x - x;
  constexpr double kPi = 0x1.921fb54442d18p1, kPiLow = 0x1.1a62633145c07p-53;
  const Turns turns = turns_of(x) + (Turns(n) << 126);
  // How far the nearest zero is, in units of 2^-128 pi.
  const Turns past_zero = turns << 1, distance = past_zero >> 127 ? -past_zero : past_zero;
  const double high = static_cast<std::uint64_t>(distance >> 75) * 0x1p-53;
  const double low = static_cast<std::uint64_t>(distance >> 11) * 0x1p-117;
  const double angle = multiply_add(high, kPi, multiply_add(low, kPi, high * kPiLow));
  const double square = angle * angle;
  const double size =
      maths::at_most(multiply_add(angle * square, maths::sin_rest(square), angle), 1.0);
  return turns >> 127 ? -size : size;
}

struct DeviceSin : maths::Sin {
  // The limits are maths::sine's, so that the compiler drops its call to the library.
  template <class A>
  TORCHNNX_DEVICE static A derivative(int n, A x, maths::Parameters<A> p) {
    constexpr A kLimit = maths::is_single<A> ? 0x1p13 : 0x1p20;
    if (x > kLimit || x < -kLimit) return static_cast<A>(far_sine(n, x));
    return Sin::derivative(n, x, p);
  }
};

}  // namespace torchnnx::cuda
