// Winograd's minimal filtering, for 2x2 results at a time: 16 products in place of 36 for a 3x3
// window, and 9 in place of 16 for each 2x2 window that a 4x4 one with stride 2 splits into.
//
// The transforms subtract inputs from each other, which would turn an infinity into NaN, so what
// comes out not finite is computed again without them. They also magnify rounding errors, which
// the product's short chains make up for. winograd_zeros.h keeps exact zeros exact.
#pragma once

#include "cpu/convolution/correlation.h"

namespace torchnnx::TORCHNNX_ISA::convolution::winograd {

using namespace tuning::winograd;

// How far apart the positions of a square are: as far as the taps, where there is no stride.
inline int64_t spacing(const AxisPlan& axis) {
  const bool plain = axis.step == 1 && axis.phases == 1 && axis.taps.size() > 1;
  return plain ? axis.taps[1].offset - axis.taps[0].offset : 1;
}

// The side of the windows that the plan splits into, 2 or 3, or 0 where the transforms would not
// pay. It depends on the layer's geometry alone.
int window_side(Algorithm algorithm, const Plan& plan, int64_t inputs, int64_t outputs);

// Whether so many of some group's filters have a zero that a direct sum of all of them is faster.
// It only affects speed and rounding, so a fixed sample of the filters decides.
bool is_sparse(const Correlation& correlation);

template <class A>
void correlate(const Context& context, const Correlation& correlation, int side);

// Returns false if the gradient is not finite.
template <class A>
bool filter_gradient(const Context& context, const Plan& plan, int64_t groups, const View& x,
                     const View& y, const View& weight, int side);

}  // namespace torchnnx::TORCHNNX_ISA::convolution::winograd
