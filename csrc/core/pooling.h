// The contract of the pooling kernels.
//
// x is (N, C, *input) and y is (N, C, *output); `winners`, `indices` and `scale` have y's shape.
// The tensors of one call are all contiguous or all channels-last, none is empty, and every element
// of a result is written. A tap is "real" if it reads the input and not padding. A window may have
// no real tap, and an input may lie in no window. Sums are taken in the Accumulator type, in an
// order that depends on the window alone, and are rounded once.
#pragma once

#include <limits>

#include "core/family.h"
#include "core/window.h"

namespace torchnnx {

// A winner is a tap's number, (depth tap * kernel height + height tap) * kernel width + width tap,
// as uint8 for up to 255 taps and as int32 beyond. kNoWinner is stored as 255 in a uint8. Kernels
// that read winners treat every value that is not the number of a real tap like kNoWinner.
constexpr int kNoWinner = -1;
constexpr int64_t kMostTaps = std::numeric_limits<std::int32_t>::max();
constexpr DType winner_dtype(int64_t taps) { return taps <= 255 ? DType::uint8 : DType::int32; }

// Calls body(W{}) with the C++ type of a winners tensor.
template <class Body>
decltype(auto) with_winner_type(DType dtype, Body&& body) {
  return dtype == DType::uint8 ? body(std::uint8_t{}) : body(std::int32_t{});
}

// What a window's sum is divided by: `fixed` unless that is 0, or else the product of `count` over
// the axes. Where that product is 0 the mean is 0.
struct Divisor {
  bool includes_padding = true;
  int64_t fixed = 0;

  TORCHNNX_INLINE int64_t count(const WindowAxis& axis, int64_t o) const {
    return includes_padding ? taps_within(axis, o, -axis.low, axis.input + axis.high).count()
                            : taps_within(axis, o, 0, axis.input).count();
  }
};

// The function r -> |r|^exponent, times sign(r) if `odd`. At r = 0 it is 1 for the even function
// of exponent 0, and 0 for every other, negative exponents included. |exponent| < 2^101.
struct Power {
  double exponent;
  bool odd;
};

#define TORCHNNX_POOLING_KERNELS(KERNEL, CPU_KERNEL)                                               \
  /* Any dtype. The first of equal maxima wins, in the order of the taps' numbers; NaN beats */    \
  /* every number, and the last NaN wins. A window without a real tap gives kNoWinner and -inf, */ \
  /* or the dtype's lowest value. `winners` may be absent. */                                      \
  KERNEL(maxpool, const Window&, const View& x, const View& y, const View& winners)                \
  /* y = x at each window's winner, or 0. Floating-point dtypes, like all that follow. */          \
  KERNEL(maxpool_gather, const Window&, const View& x, const View& winners, const View& y)         \
  /* x = the sum of y over the windows that this element wins. */                                  \
  KERNEL(maxpool_scatter, const Window&, const View& y, const View& winners, const View& x)        \
  /* indices (int64) = (depth * input height + height) * input width + width of each winner, */    \
  /* or -1. */                                                                                     \
  KERNEL(maxpool_indices, const Window&, const View& winners, const View& indices)                 \
  /* y = (the sum of x over the real taps) / divisor. */                                           \
  KERNEL(meanpool, const Window&, const Divisor&, const View& x, const View& y)                    \
  /* x = the sum of y / divisor over the windows that hold this element. */                        \
  KERNEL(meanpool_transpose, const Window&, const Divisor&, const View& y, const View& x)          \
  /* The last three take float32 and float64 only. */                                              \
  /* scale = the largest |x| of the real taps where that is finite and not 0, else 1 (either, */   \
  /* if a tap is NaN). y = scale * (the sum of |x / scale|^p)^(1 / p), for 1 <= p <= 2^100. */     \
  KERNEL(lpnormpool, const Window&, double p, const View& x, const View& y, const View& scale)     \
  /* y = the sum over the real taps of values * power(x / scale). `values` has x's shape. */       \
  /* `values` and `scale` may be absent, which stands for ones. */                                 \
  KERNEL(power_gather, const Window&, const Power&, const View& values, const View& x,             \
         const View& scale, const View& y)                                                         \
  /* result = the sum of values * power(x / scale) over the windows that hold this element. */     \
  /* `values` has y's shape and `result` has x's. `scale` may be absent. */                        \
  KERNEL(power_scatter, const Window&, const Power&, const View& values, const View& x,            \
         const View& scale, const View& result)
TORCHNNX_DECLARE_FAMILY(pooling, TORCHNNX_POOLING_KERNELS)

}  // namespace torchnnx
