// The geometry that the forward pass and the data gradient share, and its division into tiles.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/window.h"
#include "cpu/common/blocks.h"
#include "cpu/common/offsets.h"
#include "cpu/common/tuning.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

namespace tuned = tuning::convolution;

// Position q of a phase adds weight[index] * source[q * step + offset] for each of its taps, and
// is element q * phases + phase of the result. The forward pass has one phase. A strided data
// gradient has one per residue of the stride, so that it never multiplies by inserted zeros.
struct Tap {
  int64_t index, offset, phase;
};

struct AxisPlan {
  int64_t source = 1, result = 1, step = 1, phases = 1;
  std::vector<Tap> taps;  // by offset

  int64_t positions() const { return ceil_div(result, phases); }
};
using Plan = std::array<AxisPlan, kAxes>;
using PerAxis = std::array<int64_t, kAxes>;

// A lone window has no stride to speak of; this one gives each tap a phase to itself.
inline int64_t stride_of_phases(const WindowAxis& axis) {
  if (axis.output != 1) return axis.stride;
  return axis.dilation == 1 ? axis.kernel : 1;
}

// The input channels whose terms make one chain, with so many taps to a phase.
inline int64_t chain_inputs(int64_t inputs, int64_t taps) {
  const int64_t limit = std::max<int64_t>(tuned::kChainLength / taps, 1);
  return even_part(inputs, limit, limit >= 32 ? 16 : limit >= 16 ? 8 : limit >= 4 ? 4 : 1);
}

Plan forward_plan(const Window& window);
// All phases, or only the given one as a plan of its own.
AxisPlan backward_plan(const WindowAxis& axis);
AxisPlan backward_plan(const WindowAxis& axis, int64_t phase);

// Where the window is a single element, merges the batch and the spatial axes of x and y into one
// long row as far as their strides allow.
void merge_pointwise_axes(Window& window, View& x, View& y);

inline Point strides_of(const View& view) {
  return {view.stride[0], view.stride[2], view.stride[3], view.stride[4]};
}
inline int64_t offset_of(const View& view, const Point& point, int64_t channel) {
  return dot(point, strides_of(view)) + channel * view.stride[1];
}
struct Tile {
  Point origin, size;
};

// The smallest box of the source that holds all that a tile of positions reads; empty if
// strides or dilations skip most of it.
Tile source_of(const Plan& plan, Tile tile);

// A grid of tiles over the positions of a plan.
struct Tiling {
  Point total, size, counts;

  // About `positions` to a tile. Along an axis that is cut, its size is a multiple of `multiples`.
  Tiling(int64_t batch, const Plan& plan, int64_t positions, const Point& multiples);

  int64_t count() const { return volume(counts); }
  Tile operator[](int64_t index) const;
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
