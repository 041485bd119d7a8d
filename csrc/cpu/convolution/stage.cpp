#include "cpu/convolution/stage.h"

#include <algorithm>
#include <numeric>

#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

// The taps ordered by their offset modulo `step`, and then by offset.
std::vector<std::size_t> by_residue(const std::vector<Tap>& taps, int64_t step) {
  std::vector<std::size_t> order(taps.size());
  std::iota(order.begin(), order.end(), 0);
  const auto key = [&](std::size_t i) {
    return std::pair((taps[i].offset - taps[0].offset) % step, i);
  };
  if (step > 1)
    std::sort(order.begin(), order.end(), [&](auto a, auto b) { return key(a) < key(b); });
  return order;
}

// Taps a whole number of skips apart share a run, unless that would keep more unread elements than
// a run of their own. Returns the axis's length in the stage.
int64_t lay_out(StageLayout::Axis& axis, const AxisPlan& plan, int64_t positions, bool split) {
  const int64_t count = plan.taps.size();
  const bool reads_all =
      count >= plan.step && plan.taps.back().offset - plan.taps[0].offset == count - 1;
  (reads_all && !split ? axis.spread : axis.skip) = plan.step;
  axis.places.resize(count);
  std::vector<StageLayout::Run>& runs = axis.runs;
  const int64_t reach = axis.reach(positions);
  int64_t length = 0;
  for (std::size_t tap : by_residue(plan.taps, axis.skip)) {
    const int64_t offset = plan.taps[tap].offset;
    const int64_t distance = runs.empty() ? -1 : offset - runs.back().offset;
    if (distance < 0 || distance % axis.skip || distance / axis.skip > runs.back().extra + reach)
      runs.push_back({offset, 0, length});
    else
      runs.back().extra = distance / axis.skip;
    axis.places[tap] = runs.back().start + runs.back().extra;
    length = axis.places[tap] + reach;
  }
  return length;
}

// The part of a run that lies inside the source.
struct Piece {
  int64_t in_source, in_stage, count;
  bool is_whole;
};

Piece inside(const StageLayout& layout, int along, const StageLayout::Run& run, const Tile& tile) {
  const StageLayout::Axis& axis = layout.axes[along];
  const int64_t size = layout.plan[along].source,
                length = axis.reach(tile.size[1 + along]) + run.extra;
  const int64_t first = tile.origin[1 + along] * layout.plan[along].step + run.offset;
  const int64_t begin = first < 0 ? ceil_div(-first, axis.skip) : 0;
  const int64_t end =
      first + (length - 1) * axis.skip < size ? length : ceil_div(size - first, axis.skip);
  return {first + begin * axis.skip, run.start + begin, end - begin, end - begin == length};
}

}  // namespace

bool is_readable_in_place(const Plan& plan, const View& source) {
  if (size_of(source.dtype) < 4) return false;
  return std::all_of(plan.begin(), plan.end(), [](const AxisPlan& axis) {
    return axis.taps.empty() ||
           (axis.taps.front().offset >= 0 &&
            (axis.positions() - 1) * axis.step + axis.taps.back().offset < axis.source);
  });
}

StageLayout::StageLayout(const Plan& plan, const View& source, const Point& tile_size,
                         int64_t channels, Arrangement arrangement)
    : plan(plan), source(source), arrangement(arrangement) {
  if (arrangement == Arrangement::in_place) {
    strides = strides_of(source);
    channel_stride = source.stride[1];
    elements = 0;
    for (int i = 0; i < kAxes; ++i) {
      axes[i].stride = strides[1 + i];
      for (const Tap& tap : plan[i].taps) axes[i].places.push_back(tap.offset);
      strides[1 + i] *= plan[i].step;
    }
    return;
  }
  const auto pitch = source.dtype == DType::float64 ? pitch_for<double> : pitch_for<float>;
  const bool planar = arrangement != Arrangement::channels_last;
  int64_t stride = planar ? 1 : pitch(channels);
  for (int i = kAxes - 1; i >= 0; --i) {
    if (!planar && plan[i].taps.size() > 1) stride = pitch(stride);
    const bool split = i == kAxes - 1 && arrangement == Arrangement::planar_vectors;
    const int64_t length = lay_out(axes[i], plan[i], tile_size[1 + i], split);
    axes[i].stride = stride;
    strides[1 + i] = stride * axes[i].spread;
    stride *= length;
  }
  strides[0] = stride;
  channel_stride = planar ? pitch(stride * tile_size[0]) : 1;
  elements = (planar ? channels * channel_stride : stride * tile_size[0]) + kLanes<float>;
}

std::vector<StagedTap> StageLayout::taps(int axis, int64_t phase) const {
  const std::vector<Tap>& all = plan[axis].taps;
  std::vector<StagedTap> list;
  list.reserve(all.size());
  for (std::size_t i = 0; i < all.size(); ++i)
    if (all[i].phase == phase)
      list.push_back({axes[axis].places[i] * axes[axis].stride, all[i].index});
  if (!list.empty() && list.front().index > list.back().index)
    std::reverse(list.begin(), list.end());
  return list;
}

std::vector<StagedTap> StageLayout::taps(const PerAxis& phase, const View& weight) const {
  const std::vector<StagedTap> rows = taps(1, phase[1]), columns = taps(2, phase[2]);
  std::vector<StagedTap> list;
  for (const StagedTap& d : taps(0, phase[0]))
    for (const StagedTap& h : rows)
      for (const StagedTap& w : columns) list.push_back(combine(d, h, w, weight));
  return list;
}

std::vector<Series> StageLayout::series(int axis, int64_t phase, int64_t longest,
                                        int64_t spacing) const {
  const std::vector<Tap>& all = plan[axis].taps;
  std::vector<Series> whole, cut;
  int64_t expected = 0;
  for (std::size_t i : by_residue(all, plan[axis].step)) {
    if (all[i].phase != phase) continue;
    if (whole.empty() || all[i].offset != expected) whole.emplace_back();
    whole.back().push_back({axes[axis].places[i] * axes[axis].stride, all[i].index});
    expected = all[i].offset + plan[axis].step * spacing;
  }
  for (const Series& series : whole) {
    const int64_t length = series.size(), part = even_part(length, longest);
    for (int64_t first = 0; first < length; first += part)
      cut.emplace_back(series.begin() + first, series.begin() + std::min(first + part, length));
  }
  return cut;
}

std::vector<StagedTap> StageLayout::taps_down_columns(const PerAxis& phase, const View& weight,
                                                      int64_t longest,
                                                      std::vector<std::uint8_t>& runs) const {
  const std::vector<Series> columns = series(1, phase[1], longest);
  const std::vector<StagedTap> across = taps(2, phase[2]);
  std::vector<StagedTap> list;
  list.reserve(weight.pixels());
  for (const StagedTap& d : taps(0, phase[0]))
    for (const StagedTap& w : across)
      for (const Series& column : columns) {
        runs.push_back(static_cast<std::uint8_t>(column.size()));
        for (const StagedTap& h : column) list.push_back(combine(d, h, w, weight));
      }
  return list;
}

Tiling bounded_tiling(const Plan& plan, const View& source, int64_t positions, int64_t lanes,
                      int64_t channels, int64_t stage_bytes) {
  const int64_t element_bytes = std::max<int64_t>(size_of(source.dtype), sizeof(float));
  for (;; positions /= 2) {
    const Tiling tiling(source.batch(), plan, positions, {1, 1, 1, lanes});
    double bytes = 1.0 * element_bytes * channels * tiling.size[0];
    for (int axis = 0; axis < kAxes; ++axis) {
      const std::vector<Tap>& taps = plan[axis].taps;
      const int64_t size = tiling.size[1 + axis];
      const double reach = taps.empty() ? 0 : taps.back().offset - taps.front().offset;
      bytes *= std::min(1.0 * size * taps.size(), 1.0 * size * plan[axis].step + reach);
    }
    if (bytes <= (positions > tuned::kFewPositions ? stage_bytes : tuned::kMostStageBytes) ||
        positions <= tuned::kFewestPositions)
      return tiling;
  }
}

template <class A>
const A* Stage<A>::load(const Tile& tile, Range channels) {
  const StageLayout& layout = layout_;
  const View& source = layout.source;
  if (layout.arrangement == Arrangement::in_place)
    return source.as<A>() + channels.first * source.stride[1] + dot(tile.origin, layout.strides);

  bool needs_zeros = is_fresh_;
  for (int axis = 0; axis < kAxes; ++axis)
    if (tile.origin[1 + axis] != padded_for_[1 + axis])
      for (const StageLayout::Run& run : layout.axes[axis].runs)
        needs_zeros |= !inside(layout, axis, run, tile).is_whole;
  if (needs_zeros) memset(buffer_.data(), 0, layout.elements * sizeof(A));
  is_fresh_ = false;
  padded_for_ = tile.origin;

  const auto& [depth, height, width] = layout.axes;
  const Point strides = {layout.strides[0], depth.stride, height.stride, width.stride};
  View kept = source;
  for (int axis = 0; axis < kAxes; ++axis) kept.stride[2 + axis] *= layout.axes[axis].skip;
  for (const StageLayout::Run& depth_run : depth.runs)
    for (const StageLayout::Run& height_run : height.runs)
      for (const StageLayout::Run& width_run : width.runs) {
        const Piece d = inside(layout, 0, depth_run, tile), h = inside(layout, 1, height_run, tile),
                    w = inside(layout, 2, width_run, tile);
        if (d.count <= 0 || h.count <= 0 || w.count <= 0) continue;
        read_box(source,
                 offset_of(source, {tile.origin[0], d.in_source, h.in_source, w.in_source},
                           channels.first),
                 buffer_.data() + dot({0, d.in_stage, h.in_stage, w.in_stage}, strides),
                 box_of(kept, {tile.size[0], d.count, h.count, w.count}, channels.count, strides,
                        layout.channel_stride));
      }
  return buffer_.data();
}

template class Stage<float>;
template class Stage<double>;

}  // namespace torchnnx::TORCHNNX_ISA::convolution
