// Depthwise layers with square filters at stride 1, on images whose rows are dense. They do so
// little arithmetic per element that the general kernels spend nine tenths of theirs on addresses
// and loops. Here a thread takes a square tile of one plane, with every loop unrolled.
#pragma once

#include "cuda/convolution/filtering.h"

namespace torchnnx::cuda {

// Each returns false, having done nothing, unless the layer is of that kind.
bool filter_depthwise(const Context&, const Filtering&);
bool depthwise_filter_grad(const Context&, const Window&, const Groups&, const View& x,
                           const View& y, const View& weight);

}  // namespace torchnnx::cuda
