// The data gradient as a product followed by col2im: each window adds its filter, weighted by its
// cotangent, into x. A correlation would mostly multiply padding where windows are few and large.
#pragma once

#include "core/convolution.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// From the layer's geometry alone, since the two ways sum in different orders.
bool scattering_pays(const Window& window, int64_t outputs_of_a_group);

template <class A>
void scatter(const Context& context, const Convolution& convolution, const View& y,
             const View& weight, const View& bias, const View& x);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
