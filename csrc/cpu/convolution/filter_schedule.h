// How a filter gradient is cut into blocks of the weight and tiles of positions.
#pragma once

#include "cpu/convolution/lanes.h"
#include "cpu/convolution/pairs.h"
#include "cpu/convolution/slabs.h"
#include "cpu/convolution/sliding.h"
#include "cpu/convolution/unpadded.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// Whether some tap reads what another reads one position later.
inline bool has_series(const AxisPlan& axis) {
  const int64_t count = axis.taps.size();
  return count > 1 && axis.step % (axis.taps[1].offset - axis.taps[0].offset) == 0 &&
         axis.taps.back().offset - axis.taps[0].offset >= axis.step;
}

template <class A>
struct FilterSchedule {
  static constexpr int64_t L = kLanes<A>;
  const Plan& plan;
  const int64_t layer_groups;
  const View &x, &y, &weight;
  const Lanes lanes;
  // A depthwise layer with its groups in the lanes counts as one group with many outputs.
  const bool depthwise = lanes == Lanes::depthwise, planar = lanes == Lanes::pixels;
  const int64_t groups = depthwise ? 1 : layer_groups;
  const int64_t inputs = weight.size[1], outputs = y.channels() / groups, taps = weight.pixels();
  const Form form = depthwise                ? Form::depthwise
                    : planar                 ? Form::vector_by_vector
                    : holds_pairs(x, weight) ? Form::pairs
                                             : Form::scalar_by_vector;
  const int64_t column = planar ? 1 : L;  // outputs to a column of the product
  const bool slides = ((depthwise && taps > kMostUnpaddedTaps) || (planar && outputs == 1)) &&
                      y.size[3] >= 3 && has_series(plan[1]);
  const int64_t panel = column * (slides ? ceil_div(outputs, column)
                                         : panel_columns(form, ceil_div(outputs, column)));
  const bool waits_for_memory = looks_ahead(lanes, x);

  const int64_t input_block =
      even_part(inputs,
                std::max<int64_t>(
                    std::min<int64_t>(planar ? tuned::kPlanarBlockChannels : tuned::kBlockInputs,
                                      tuned::kBlockRows / taps),
                    1),
                16 * taps <= tuned::kBlockRows  ? 16
                : 4 * taps <= tuned::kBlockRows ? 4
                                                : 1);
  const int64_t output_block = even_part(outputs, most_outputs(), slides ? column : panel);
  const int64_t group_block = group_block_size();
  const int64_t staged_channels = depthwise ? output_block : group_block * input_block;
  const int64_t y_block = (group_block - 1) * outputs + round_up(output_block, column);
  const Tiling tiling = bounded_tiling(plan, x, tile_positions(), planar ? L : 1, staged_channels,
                                       tuned::kFilterTileBytes);
  const StageLayout layout{plan, x, tiling.size, staged_channels, arrangement()};

  const WeightBlocks blocks{weight,      groups,       group_block,
                            input_block, output_block, round_up(output_block, column)};

  // Under a large window, few channels to a block leave room for a tile that is many rows high.
  int64_t most_outputs() const {
    if (planar) return tuned::kPlanarBlockChannels;
    return taps > tuned::kBlockRows                ? 1
           : depthwise && taps > kMostUnpaddedTaps ? tuned::kSlidingChannels
                                                   : tuned::kOutputBlock;
  }

  int64_t group_block_size() const {
    if (input_block < inputs || output_block < outputs || taps > tuned::kBlockRows) return 1;
    const bool interleaved = runs_along_channels(x) || runs_along_channels(y);
    const int64_t channels =
        interleaved ? tuned::kGroupedChannels
                    : std::min(tuned::kSlabPositions / std::max<int64_t>(y.batch() * y.pixels(), 1),
                               tuned::kGroupedChannels);
    return even_part(groups, std::max<int64_t>(std::min(channels / std::min(inputs, outputs),
                                                        tuned::kPlanarOutputBlock / outputs),
                                               1));
  }

  // In a planar stage the sum runs along memory, which is worth a transposition unless the GEMM
  // reads each element only once.
  Arrangement arrangement() const {
    // A copy gains nothing for long rows, or for elements that one panel reads once.
    const bool streams =
        (x.stride[4] == 1 && x.size[4] >= tuned::kLongRow) || (taps == 1 && outputs <= panel);
    if (lanes == Lanes::channels && streams && is_readable_in_place(plan, x))
      return Arrangement::in_place;
    const bool planar_is_better =
        !runs_along_channels(x) || (taps > 1 && inputs >= tuned::kWideInputs);
    if (lanes == Lanes::channels && planar_is_better && x.size[4] >= 4) return Arrangement::planar;
    return arrangement_for(lanes, x, staged_channels);
  }

  // The tile's part of a panel, and of a block of rows, share the L1 cache.
  int64_t tile_positions() const {
    if (planar) return std::min(tuned::kPlanarTilePositions, tuned::kPlanarTileElements / y_block);
    if (slides) return tuned::kSlidingTilePositions;
    return lanes == Lanes::channels && runs_along_channels(x) &&
                   arrangement() != Arrangement::planar
               ? tuned::kFilterTilePositions / 2
               : tuned::kFilterTilePositions;
  }

  Range x_channels(const Block& b) const {
    if (depthwise) return b.outputs;
    return {b.groups.first * inputs + b.inputs.first,
            (b.groups.count - 1) * inputs + b.inputs.count};
  }
  Range y_channels(const Block& b) const {
    return {b.groups.first * outputs + b.outputs.first,
            (b.groups.count - 1) * outputs + b.outputs.count};
  }
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
