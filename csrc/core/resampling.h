// The contract of resampling: a sparse linear map along each of three axes.
//
// The input and the result are contiguous (outer, depth, height, width, inner), and the result is
// not empty. An output without taps on some axis is `fill`. Each output is gathered by one thread,
// in an order that depends on the maps alone.
#pragma once

#include "core/family.h"
#include "core/view.h"

namespace torchnnx {

struct AxisMap {
  int64_t inputs = 1, outputs = 1;
  // These outputs are copies of consecutive inputs, like the middle of a padded axis.
  int64_t first_plain = 0, plain = 1, plain_source = 0;
  // The others are listed: row i has the taps from starts[i] to starts[i + 1].
  int64_t taps = 0;
  const int64_t *starts = nullptr, *sources = nullptr;
  const void* weights = nullptr;  // of the Accumulator type

  TORCHNNX_INLINE bool is_plain(int64_t output) const {
    return output >= first_plain && output < first_plain + plain;
  }
  TORCHNNX_INLINE int64_t source_of_plain(int64_t output) const {
    return output - first_plain + plain_source;
  }
  TORCHNNX_INLINE int64_t row_of(int64_t output) const {
    return output < first_plain ? output : output - plain;
  }
};

struct Resampling {
  DType dtype;
  int64_t outer, inner;
  AxisMap axis[kAxes];
  double fill;
  const void* x;
  void* result;
};

#define TORCHNNX_RESAMPLING_KERNELS(KERNEL, CPU_KERNEL) KERNEL(resample, const Resampling&)
TORCHNNX_DECLARE_FAMILY(resampling, TORCHNNX_RESAMPLING_KERNELS)

}  // namespace torchnnx
