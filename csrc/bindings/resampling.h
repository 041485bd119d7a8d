// Python's entry to resampling.
#pragma once

#include <tuple>

#include "bindings/activation.h"

namespace torchnnx::bindings {

// The starts, sources and weights, then the first plain output, how many, and the first's source.
using MapList = std::vector<std::tuple<Tensor, Tensor, Tensor, int64_t, int64_t, int64_t>>;

// The maps are those of the axes from `first` on. The kernels keep the listed indices in range.
template <class Kernel>
void resample(const Tensor& result, const Tensor& x, const MapList& maps, int first, double fill) {
  const Call call(Kernel::name(), x);
  call.require_floating();
  call.check(x, "x", x.dtype);
  call.check(result, "the result", x.dtype);
  require_contiguous(call, x, "x");
  require_contiguous(call, result, "the result");
  const int count = static_cast<int>(maps.size());
  call.require(result.rank == x.rank && count <= kAxes && first >= 0 && first <= x.rank - count,
               "the maps", "do not fit the axes");
  if (result.numel() == 0) return;

  Resampling op{x.dtype, 1, 1, {}, fill, x.data, result.data};
  for (int axis = 0; axis < x.rank; ++axis) {
    if (axis < first || axis >= first + count) {
      call.require(result.sizes[axis] == x.sizes[axis], "the result", "has the wrong shape");
      (axis < first ? op.outer : op.inner) *= x.sizes[axis];
      continue;
    }
    const auto& [starts, sources, weights, first_plain, plain, source] = maps[axis - first];
    const int64_t inputs = x.sizes[axis], outputs = result.sizes[axis];
    call.check(starts, "the starts", DType::int64);
    call.check(sources, "the sources", DType::int64);
    call.check(weights, "the weights", x.dtype == DType::float64 ? x.dtype : DType::float32);
    for (const Tensor* list : {&starts, &sources, &weights})
      require_contiguous(call, *list, "a map");
    call.require(std::min({first_plain, plain, source}) >= 0 && plain <= outputs - first_plain &&
                     plain <= inputs - source && starts.numel() == outputs - plain + 1 &&
                     weights.numel() == sources.numel(),
                 "a map", "does not fit its axis");
    op.axis[kAxes - count + axis - first] = {inputs,
                                             outputs,
                                             first_plain,
                                             plain,
                                             source,
                                             inputs > 0 ? sources.numel() : 0,
                                             static_cast<const int64_t*>(starts.data),
                                             static_cast<const int64_t*>(sources.data),
                                             weights.data};
  }
  call.run(result, Kernel::function(), op);
}

}  // namespace torchnnx::bindings
