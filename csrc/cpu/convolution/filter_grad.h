// The filter gradient is the forward product with rows and depth exchanged: its rows are (input
// channel, tap), and it sums over the positions of the forward plan.
#pragma once

#include "core/convolution.h"
#include "cpu/convolution/plan.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

template <class A>
void filter_gradient(const Context& context, const Plan& plan, int64_t groups, const View& x,
                     const View& y, const View& weight, Algorithm algorithm);

// For a depthwise layer in which neither tensor needs padding.
template <class A>
void unpadded_filter_gradient(const Context& context, const Plan& plan, const View& x,
                              const View& y, const View& weight);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
