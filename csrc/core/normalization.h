// The contract of the norms and softmax.
//
// The data are contiguous (blocks, rows, columns). A group, which shares its statistics, is `width`
// neighbouring columns in all the rows of one block. A parameter serves `repeat` neighbouring
// columns everywhere. Parameters and statistics have the Accumulator type. Nothing is empty.
//
// The order of a group's sums depends on the rows, columns, width and repeat alone.
#pragma once

#include "core/dtype.h"
#include "core/family.h"

namespace torchnnx {

// `fixed` standardizes by a mean and a variance that it finds in the statistics.
//
// The slopes are the pullbacks of softmax and its logarithm as functions of the result, which takes
// the place of x. They need a cotangent and no statistics. With a direction, they give the
// gradients of <direction, pullback>: `value` is that by the cotangent, and `gradient` that by the
// result. But softmax_slope_moved gives only the pullback's own derivative along the result, as
// `gradient`.
enum class NormForm {
  standardize,
  rms,
  fixed,
  softmax,
  log_softmax,
  softmax_slope,
  softmax_slope_moved,
  log_softmax_slope,
};

enum class NormMode {
  value,        // value = f(x), and the statistics
  pullback,     // the gradients of <cotangent, f>
  pushforward,  // value = f', along the directions
  second,       // that, and the gradients of <cotangent, f'>
};

// The statistics are (kStatistics, blocks, groups). An element's standardized value is
// (x * scale + shift) * gain + lift, where the first step is a power of two that keeps squares in
// range and a centre that keeps them from cancelling. Softmax is exp(x + shift) * gain, and its
// logarithm x + shift + lift.
enum Statistic { kScale, kShift, kGain, kLift, kMean, kVariance, kStatistics };

// Any pointer but `x` and needed statistics may be null: a weight is then 1, another operand 0, and
// a result unwanted. Softmax has no parameters.
struct Normalization {
  NormForm form;
  NormMode mode;
  DType dtype;
  double eps;
  int64_t blocks, rows, columns, width, repeat;

  void* statistics;
  const void *x, *weight, *bias;
  const void* cotangent;
  const void *direction, *weight_direction, *bias_direction;
  void *value, *gradient, *weight_gradient, *bias_gradient;

  TORCHNNX_INLINE int64_t groups() const { return columns / width; }
  TORCHNNX_INLINE int64_t parameters() const { return columns / repeat; }
  TORCHNNX_INLINE bool sums_parameters() const { return weight_gradient || bias_gradient; }
};

#define TORCHNNX_NORMALIZATION_KERNELS(KERNEL, CPU_KERNEL) KERNEL(normalize, const Normalization&)
TORCHNNX_DECLARE_FAMILY(normalization, TORCHNNX_NORMALIZATION_KERNELS)

}  // namespace torchnnx
