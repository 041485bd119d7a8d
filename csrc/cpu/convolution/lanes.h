// What the lanes of a vector run over, which is the whole difference between our algorithms.
#pragma once

#include "core/convolution.h"
#include "cpu/convolution/stage.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// Algorithm::im2col allows only the first, and Algorithm::direct only the others.
enum class Lanes {
  channels,   // a GEMM whose columns are one group's result channels
  pixels,     // neighbours along the width, for few channels to a group
  depthwise,  // the channels of a depthwise layer
};

inline bool runs_along_channels(const View& view) {
  return view.channels() > 1 && view.stride[1] == 1;
}

// The cheapest choice that `algorithm` allows, by a count of multiply-adds, idle lanes and
// transposed elements. `result` is the tensor that the plan's positions index.
Lanes choose_lanes(Algorithm algorithm, const Plan& plan, int64_t groups, const View& source,
                   const View& result, bool is_filter_gradient = false);

// Whether a tile's products should fetch the source of the next. Planes are staged in bursts too
// short for the processor's prefetcher; for the rest, it pays only beyond the caches.
inline bool looks_ahead(Lanes lanes, const View& source) {
  const int64_t bytes = source.numel() * size_of(source.dtype);
  return lanes == Lanes::pixels ? bytes > tuned::cached_planar_bytes()
                                : lanes == Lanes::channels && bytes > tuned::cached_gemm_bytes();
}

// How to stage `channels` channels of the source at a time.
Arrangement arrangement_for(Lanes lanes, const View& source, int64_t channels);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
