#include "cpu/pooling/sweep.h"

#include <algorithm>

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

int64_t most_taps(const AxisPlan& plan) {
  int64_t most = 0;
  for (const Run& run : plan.runs) most = std::max(most, run.taps);
  return most;
}

// Moves the innermost loop that is long enough to the end; failing that, the longest.
void order_loops(Loop (&loops)[kAxes + 1], int64_t enough) {
  int line = kAxes;
  for (int i = kAxes - 1; i >= 0 && loops[line].count < enough; --i)
    if (loops[i].count > loops[line].count) line = i;
  const Loop chosen = loops[line];
  for (int i = line; i < kAxes; ++i) loops[i] = loops[i + 1];
  loops[kAxes] = chosen;
}

}  // namespace

void for_each_cell(Tile& tile, const Pass& pass, Visit adjacent, Visit spaced, const void* rule) {
  if (pass.target_pixels == 0) return;
  const AxisPlan &depth = *pass.plan[0], &height = *pass.plan[1], &width = *pass.plan[2];
  const cpu::Scratch<Tap> taps(most_taps(depth) * most_taps(height) * most_taps(width));
  const int64_t rows = tile.window().axis[1].kernel, columns = tile.window().axis[2].kernel;
  const int64_t lanes = kVectorBytes / tile.value_bytes();
  const bool is_spaced =
      tile.is_spaced() && (tile.lanes() < lanes || pass.source.lane != 1 || pass.target.lane != 1);
  const Loop vectors = is_spaced ? Loop{tile.lanes(), pass.source.lane, pass.target.lane}
                                 : Loop{tile.width() / lanes, lanes, lanes};
  const void* const streamed = tile.take_rows_to_fetch();
  const auto loop = [&](int a, const Run& run) {
    const AxisPlan& plan = *pass.plan[a];
    // A step that is never taken may be too large to compute.
    const int64_t source_step = run.count > 1 && run.taps > 0 ? plan.source_step : 0;
    const int64_t target_step = run.count > 1 ? plan.target_step : 0;
    return Loop{run.count, source_step * pass.source.along[a], target_step * pass.target.along[a]};
  };
  const auto visit = [&](Cell cell) {
    order_loops(cell.loops, is_spaced ? kLanes<float> : kUnroll);
    (is_spaced ? spaced : adjacent)(rule, cell);
  };
  for (const Run& d : depth.runs)
    for (const Run& h : height.runs)
      for (const Run& w : width.runs) {
        Tap* tap = taps.data();
        for (int64_t i = 0; i < d.taps; ++i)
          for (int64_t j = 0; j < h.taps; ++j) {
            const int64_t offset =
                pass.source.offset(i * depth.tap_source_step, j * height.tap_source_step, 0);
            const int64_t row =
                (d.first_tap + i * depth.number_step) * rows + h.first_tap + j * height.number_step;
            for (int64_t k = 0; k < w.taps; ++k)
              *tap++ = {offset + k * width.tap_source_step * pass.source.along[2],
                        row * columns + w.first_tap + k * width.number_step};
          }
        const Cell whole{pass.source.offset(d.source, h.source, w.source),
                         pass.target.offset(d.target, h.target, w.target),
                         {loop(0, d), loop(1, h), loop(2, w), vectors},
                         {taps.data(), tap},
                         tile.lookahead().is_idle() ? nullptr : &tile.lookahead(),
                         streamed};
        visit(whole);
        // An odd number of channels ends on a vector that overlaps the one before it.
        if (!is_spaced && tile.width() % lanes != 0) {
          Cell last = whole;
          last.source += tile.width() - lanes, last.target += tile.width() - lanes;
          last.loops[kAxes].count = 1;
          visit(last);
        }
      }
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
