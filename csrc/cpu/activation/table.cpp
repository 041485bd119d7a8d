#include "core/activation.h"

namespace torchnnx::TORCHNNX_ISA {

void pointwise(const Context&, const Pointwise&);
void channel_sum(const Context&, const ChannelSum&);
void signed_scale(const Context&, const SignedScale&);

ActivationKernels activation_kernels() { return {pointwise, channel_sum, signed_scale}; }

}  // namespace torchnnx::TORCHNNX_ISA
