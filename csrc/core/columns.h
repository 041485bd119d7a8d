// The contract of im2col and col2im.
//
// x is (N, C, *input) and columns is (N, C * taps, *output), where channel c * taps + t holds what
// tap t of each window reads from channel c. Both are contiguous, of one floating-point dtype and
// not empty, and every element of a result is written.
#pragma once

#include "core/family.h"
#include "core/window.h"

namespace torchnnx {

#define TORCHNNX_COLUMN_KERNELS(KERNEL, CPU_KERNEL)                                                \
  /* Padding reads as 0. */                                                                        \
  KERNEL(im2col, const Window&, const View& x, const View& columns)                                \
  /* The transpose: sums in the Accumulator type, in an order that depends on the window alone. */ \
  KERNEL(col2im, const Window&, const View& columns, const View& x)
TORCHNNX_DECLARE_FAMILY(columns, TORCHNNX_COLUMN_KERNELS)

}  // namespace torchnnx
