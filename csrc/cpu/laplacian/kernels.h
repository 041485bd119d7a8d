// The members of the family, which core/laplacian.h describes.
#pragma once

#include "core/laplacian.h"

namespace torchnnx::TORCHNNX_ISA::jets {

void activation(const Context&, const JetActivation&);
void activation_grad(const Context&, const JetActivation&, const void* cotangent);
void stack(const Context&, const JetStack&, void* result);
void stack_grad(const Context&, const JetStack&, const void* cotangent, void* jet_gradient);

}  // namespace torchnnx::TORCHNNX_ISA::jets
