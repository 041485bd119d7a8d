// The two halves of the `activation` kernel.
#pragma once

#include "core/activation.h"

namespace torchnnx::cuda {

// By the precision of their arithmetic. Each has a file of its own, so that they compile side by
// side.
void pointwise_single(const Context&, const Pointwise&);
void pointwise_double(const Context&, const Pointwise&);

}  // namespace torchnnx::cuda
