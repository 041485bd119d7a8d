// The contract of resampling: a sparse linear map along each of three axes, or its transpose.
// resampling/taps.h defines the maps.
//
// The input and the result are contiguous (outer, depth, height, width, inner), and neither is
// empty. An output without taps on some axis is `fill`. Each output is summed by one thread, in an
// order that depends on the maps alone.
#pragma once

#include "core/family.h"
#include "core/view.h"

namespace torchnnx {

enum class Sampling {
  // Paddings.
  constant,
  reflect,
  replicate,
  circular,
  // In these, later outputs never read earlier inputs.
  nearest,
  linear,
  cubic,
  mean,
  // So too in these filters, which widen with the step and whose weights are scaled to a sum of 1.
  antialiased_linear,
  antialiased_cubic,
  antialiased_lanczos,
};

// By default, an axis of size 1 that is left as it is.
struct SampledAxis {
  Sampling mode = Sampling::constant;
  int64_t inputs = 1, outputs = 1;  // of the map, even where its transpose is applied
  int64_t low = 0;                  // the padding before the inputs; negative to crop
  // Output o lies at step * (o + centre) - shift, which is at most about twice `inputs`.
  double step = 1, centre = 0, shift = 0;

  TORCHNNX_INLINE bool is_padded() const { return mode < Sampling::nearest; }
  TORCHNNX_INLINE bool is_antialiased() const { return mode >= Sampling::antialiased_linear; }
  TORCHNNX_INLINE bool is_unchanged() const { return is_padded() && low == 0 && inputs == outputs; }
};

struct Resampling {
  DType dtype;
  int64_t outer, inner;
  SampledAxis axis[kAxes];
  bool transposed;
  double fill;
  const void* x;
  void* result;
  int64_t channels = 1;  // of an (N, C, ...) tensor that has them in `outer`

  // The sizes of x and of the result along an axis.
  TORCHNNX_INLINE int64_t read(int i) const {
    return transposed ? axis[i].outputs : axis[i].inputs;
  }
  TORCHNNX_INLINE int64_t written(int i) const {
    return transposed ? axis[i].inputs : axis[i].outputs;
  }
};

#define TORCHNNX_RESAMPLING_KERNELS(KERNEL, CPU_KERNEL) KERNEL(resample, const Resampling&)
TORCHNNX_DECLARE_FAMILY(resampling, TORCHNNX_RESAMPLING_KERNELS)

}  // namespace torchnnx
