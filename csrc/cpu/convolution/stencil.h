// Depthwise 3×3 layers that keep the size of contiguous planes. They are bound by memory, so they
// are read in place, with neighbouring pixels in the lanes.
#pragma once

#include "cpu/convolution/correlation.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// Each returns whether it took the layer. The first adds in the order of `correlate`.
bool correlate_stencil(const Context& context, const Correlation& correlation);
bool stencil_filter_gradient(const Context& context, const Plan& plan, int64_t groups,
                             const View& x, const View& y, const View& weight);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
