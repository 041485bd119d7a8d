#include "cpu/convolution/plan.h"

#include <algorithm>

namespace torchnnx::TORCHNNX_ISA::convolution {

Plan forward_plan(const Window& window) {
  Plan plan;
  for (int i = 0; i < kAxes; ++i) {
    const WindowAxis& axis = window.axis[i];
    plan[i] = {axis.input, axis.output, axis.stride, 1, std::vector<Tap>(axis.kernel)};
    for (int64_t tap = 0; tap < axis.kernel; ++tap)
      plan[i].taps[tap] = {tap, axis.source(0, tap), 0};
  }
  return plan;
}

AxisPlan backward_plan(const WindowAxis& axis) {
  AxisPlan plan{axis.output, axis.input, 1, axis.stride, {}};
  plan.taps.reserve(axis.kernel);
  for (int64_t tap = axis.kernel - 1; tap >= 0; --tap) {
    const int64_t reach = axis.source(0, tap), steps = floor_div(reach, axis.stride);
    plan.taps.push_back({tap, -steps, reach - steps * axis.stride});
  }
  return plan;
}

AxisPlan backward_plan(const WindowAxis& axis, int64_t phase) {
  AxisPlan plan{axis.output, ceil_div(axis.input - phase, axis.stride), 1, 1, {}};
  for (const Tap& tap : backward_plan(axis).taps)
    if (tap.phase == phase) plan.taps.push_back({tap.index, tap.offset, 0});
  return plan;
}

void merge_pointwise_axes(Window& window, View& x, View& y) {
  for (const WindowAxis& axis : window.axis)
    if (axis.kernel != 1 || axis.stride != 1 || axis.low != 0 || axis.input != axis.output) return;
  for (int outer : {3, 2, 0}) {
    const auto continues = [&](const View& view) {
      return view.size[4] == 1 || view.stride[outer] == view.stride[4] * view.size[4];
    };
    if (x.size[outer] == 1) continue;
    if (!continues(x) || !continues(y)) break;
    for (View* view : {&x, &y}) {
      if (view->size[4] == 1) view->stride[4] = view->stride[outer];
      view->size[4] *= view->size[outer];
      view->size[outer] = 1;
    }
  }
  for (int axis = 0; axis < kAxes; ++axis)
    window.axis[axis].input = window.axis[axis].output = x.size[2 + axis];
}

Tile source_of(const Plan& plan, Tile tile) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const AxisPlan& along = plan[axis];
    if (along.taps.empty()) return {};
    int64_t &origin = tile.origin[1 + axis], &size = tile.size[1 + axis];
    const int64_t end = (origin + size - 1) * along.step + along.taps.back().offset + 1;
    origin = std::clamp<int64_t>(origin * along.step + along.taps.front().offset, 0, along.source);
    const int64_t read = size * along.taps.size();
    size = std::min(end, along.source) - origin;
    if (size > 2 * read) return {};
  }
  return tile;
}

Tiling::Tiling(int64_t batch, const Plan& plan, int64_t positions, const Point& multiples)
    : total{batch, plan[0].positions(), plan[1].positions(), plan[2].positions()} {
  int64_t room = std::max<int64_t>(positions, 1);
  for (int axis = kAxes; axis >= 0; --axis) {
    int64_t limit = room;
    // A tile several rows high reads fewer rows twice than a long, flat one.
    if (axis == kAxes && plan[1].taps.size() > 1)
      limit = std::min(
          room / multiples[2],
          std::max<int64_t>(tuned::kNarrowestTile, room / std::min(total[2], tuned::kTileRows)));
    size[axis] = even_part(total[axis], limit, multiples[axis]);
    counts[axis] = ceil_div(total[axis], size[axis]);
    room = std::max<int64_t>(room / size[axis], 1);
  }
}

Tile Tiling::operator[](int64_t index) const {
  Tile tile;
  for (int axis = kAxes; axis >= 0; --axis) {
    const Range range = take_block(index, total[axis], size[axis]);
    tile.origin[axis] = range.first;
    tile.size[axis] = range.count;
  }
  return tile;
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
