// The kernels that stand beside `normalize`.
#pragma once

#include "core/context.h"
#include "core/normalization.h"

namespace torchnnx::cuda {

// The parameters' gradients, from operands that are aligned to packs. A second derivative needs the
// (sum, group) projections, unless the statistics are fixed.
void sum_parameters(const Context&, const Normalization&, const void* projections);

// running = running * (1 - momentum) + momentum * the blocks' average, for both moments.
struct RunningStatistics {
  DType dtype;  // of the running ones, which are contiguous
  int64_t blocks, groups;
  double momentum, correction;  // the variance is multiplied by the latter
  const void* statistics;
  void *mean, *variance;
};
void update_running(const Context&, const RunningStatistics&);

}  // namespace torchnnx::cuda
