// Max pooling of contiguous planes under windows that adjoin, as they do by default, and are 2 or 4
// wide. Shuffles sort a row into its taps, so no box has to be transposed.
#pragma once

#include "core/pooling.h"

namespace torchnnx::TORCHNNX_ISA::pooling::adjoining {

// Each returns whether it took the call, and gives the bits of its namesake in core/pooling.h.
bool maxpool(const Context&, const Window&, const View& x, const View& y, const View& winners);
bool gather(const Context&, const Window&, const View& x, const View& winners, const View& y);
bool scatter(const Context&, const Window&, const View& y, const View& winners, const View& x);

}  // namespace torchnnx::TORCHNNX_ISA::pooling::adjoining
