// Python's entry to the CUDA kernel that updates a norm's running statistics.
#pragma once

#include "bindings/activation.h"
#include "cuda/normalization/normalization.h"

namespace torchnnx::bindings {

inline void update_running(const Tensor& mean, const Tensor& variance, const Tensor& statistics,
                           double momentum, double correction) {
  const Call call("update_running", mean);
  call.require_floating();
  call.check(statistics, "the statistics", accumulator_of(mean.dtype));
  require_contiguous(call, statistics, "the statistics");
  call.require(
      statistics.rank == 3 && statistics.sizes[0] == kStatistics && statistics.sizes[1] > 0,
      "the statistics", "have the wrong shape");
  for (const Tensor* running : {&mean, &variance}) {
    call.per_channel(*running, "a running statistic", statistics.sizes[2]);
    require_contiguous(call, *running, "a running statistic");
  }
  call.launch_now(
      cuda::update_running,
      cuda::RunningStatistics{mean.dtype, statistics.sizes[1], statistics.sizes[2], momentum,
                              correction, statistics.data, mean.data, variance.data});
}

}  // namespace torchnnx::bindings
