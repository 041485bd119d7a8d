// How a correlation is cut into tasks, and its weights into panels.
#pragma once

#include "cpu/convolution/correlation.h"
#include "cpu/convolution/lanes.h"
#include "cpu/convolution/pairs.h"
#include "cpu/convolution/sliding.h"
#include "cpu/convolution/unpadded.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// One phase's chain of multiply-adds over a chunk of input channels.
struct Chain {
  PerAxis phase;
  std::vector<int64_t> taps;   // flat indices in the kernel, in the chain's order
  std::vector<int64_t> depth;  // offsets in the stage of (input channel, tap)
  // For a sliding product: the lengths of the runs that `depth` falls into.
  std::vector<std::uint8_t> runs;
};

struct Task {
  Range outputs, groups;
  Tile tile;
};

// A task is one tile, one block of groups and one block of outputs. It stages a chunk of input
// channels at a time, and multiplies it by each panel of outputs. The bits of a result depend on
// the chunk and the chains alone, and those on the layer's geometry alone.
template <class A>
struct Schedule {
  static constexpr int64_t L = kLanes<A>;

  const Correlation& c;
  const Lanes lanes = choose_lanes(c.algorithm, c.plan, c.groups, c.source, c.result);
  // A depthwise layer with its groups in the lanes counts as one group with many outputs.
  const bool depthwise = lanes == Lanes::depthwise, planar = lanes == Lanes::pixels;
  const int64_t groups = depthwise ? 1 : c.groups, outputs = depthwise ? c.groups : c.outputs();
  const int64_t inputs = c.inputs(), taps = c.weight.pixels();
  const Form form = depthwise                         ? Form::depthwise
                    : planar                          ? Form::vector_by_scalar
                    : holds_pairs(c.source, c.result) ? Form::pairs
                                                      : Form::scalar_by_vector;
  const bool streams_pixels = depthwise && taps <= kMostUnpaddedTaps;
  const bool unpadded = streams_pixels && needs_no_padding<A>(c.plan, c.source);
  const bool copies_planes = unpadded && !needs_no_copy<A>(c.plan, c.source);
  const int64_t column = planar ? 1 : L;  // outputs to a column of the product
  const int64_t panel = panel_size();
  const int64_t chunk = chain_inputs(inputs, ceil_div(taps, c.phase_count()));
  const int64_t chunks = std::max<int64_t>(ceil_div(inputs, chunk), 1);
  // Very few channels would be picked from their pixels one by one, so several chunks are staged.
  const int64_t staged_inputs = planar && runs_along_channels(c.source)
                                    ? chunk * std::min(chunks, ceil_div(tuned::kWideInputs, chunk))
                                    : chunk;
  const int64_t group_block = group_block_size();
  int64_t output_block =
      depthwise
          ? panel
          : even_part(outputs, planar ? tuned::kPlanarOutputBlock : tuned::kOutputBlock, panel);
  const int64_t staged_channels = unpadded    ? 0
                                  : depthwise ? output_block
                                              : group_block * staged_inputs;
  const double cycles;
  const int threads;
  const Tiling tiling = make_tiling();
  const StageLayout layout{c.plan, c.source, tiling.size, staged_channels, arrangement()};
  const bool waits_for_memory = looks_ahead(lanes, c.source);
  std::vector<Chain> chains;
  bool slides = false;
  bool natural_order;  // one chain with every tap, in the order of the weight

  Schedule(const Context& context, const Correlation& correlation)
      : c(correlation),
        cycles(c.result.numel() * (1.0 * inputs * taps / c.phase_count() + 8) / L +
               c.weight.numel()),
        threads(cpu::useful_threads(context, c.result.numel(), cycles)) {
    // A task with several groups has all their outputs, which are then one range of channels.
    while (threads > 1 && tasks() < tuned::kTasksPerThread * threads && output_block > 2 * panel &&
           !depthwise && group_block == 1)
      output_block = round_up(ceil_div<int64_t>(output_block, 2), panel);
    for (int64_t i = 0; i < c.phase_count(); ++i) chains.push_back(make_chain(c.phase(i)));
    const std::vector<int64_t>& order = chains[0].taps;
    natural_order =
        static_cast<int64_t>(order.size()) == taps && std::is_sorted(order.begin(), order.end());
  }

  int64_t tasks() const {
    return tiling.count() * ceil_div(groups, group_block) * ceil_div(outputs, output_block);
  }
  Task task(int64_t index) const {
    return {take_block(index, outputs, output_block), take_block(index, groups, group_block),
            tiling[index]};
  }
  Range source_channels(const Task& task, int64_t input) const {
    if (depthwise) return task.outputs;
    return {task.groups.first * inputs + input,
            (task.groups.count - 1) * inputs + std::min(staged_inputs, inputs - input)};
  }
  Range result_channels(const Task& task) const {
    return {task.groups.first * outputs + task.outputs.first,
            (task.groups.count - 1) * outputs + task.outputs.count};
  }
  int64_t panels() const { return ceil_div(outputs, panel); }
  int64_t panel_width(int64_t output) const {
    return round_up(std::min(panel, outputs - output), column);
  }
  int64_t chunk_width(int64_t input) const { return std::min(chunk, inputs - input); }
  int64_t packed_offset(int64_t group, int64_t output, int64_t input) const {
    const int64_t before = group * round_up(outputs, column) + output;
    return (before * inputs + panel_width(output) * input) * taps;
  }

  // Whether the product can store straight into the result, for a tile of this width.
  bool writes_in_place(int64_t width) const {
    if (size_of(c.result.dtype) != sizeof(A)) return false;
    if (c.epilogue.activation && (planar || depthwise)) return false;  // their rows are short
    if (!planar)
      return c.result.stride[1] == 1 && (outputs % L == 0 || (unpadded && !copies_planes));
    return c.result.stride[4] == 1 && c.plan[2].phases == 1 && chunks == 1 && width >= L;
  }

  // One chunk of one panel of the weight, as [chain][input][tap][output].
  void pack(int64_t group, int64_t output, int64_t input, A* packed, A* spare) const {
    const int64_t width = panel_width(output), count = chunk_width(input);
    const Span span{std::min(panel, outputs - output),
                    depthwise ? c.group_stride : c.weight.stride[0], 1};
    c.read_weights(group * c.group_stride + output * span.in_tensor + input * c.weight.stride[1],
                   count, span, width, natural_order ? packed : spare);
    if (natural_order) return;
    for (const Chain& chain : chains)
      for (int64_t i = 0; i < count; ++i)
        for (int64_t tap : chain.taps) {
          const A* row = spare + (i * taps + tap) * width;
          if (planar)
            for (int64_t j = 0; j < width; ++j) packed[j] = row[j];
          else
            for (int64_t j = 0; j < width; j += L) store(packed + j, load(row + j));
          packed += width;
        }
  }
  int64_t spare_elements() const { return natural_order ? 0 : chunk * taps * panel; }

 private:
  int64_t panel_size() const {
    const int64_t columns = ceil_div(outputs, column);
    if (!depthwise) return column * panel_columns(form, columns);
    if (unpadded) return round_up(unpadded_channels<A>(c.plan, outputs, copies_planes), L);
    // A small window waits for memory, and streams whole pixels; a large one stays in the L1 cache.
    return column *
           even_part(columns,
                     (streams_pixels ? tuned::kStreamedChannels : tuned::kSlidingChannels) / L);
  }

  // Enough groups that a transposing copy uses whole cache lines, or a small plane is worth a task.
  int64_t group_block_size() const {
    if (chunks > 1 || groups == 1) return 1;
    const int64_t narrowest = std::max<int64_t>(std::min(inputs, outputs), 1);
    const bool interleaved = runs_along_channels(c.source) || runs_along_channels(c.result);
    const int64_t channels = interleaved ? tuned::kGroupedChannels
                                         : std::min(tuned::kPlanarTilePositions / c.result.pixels(),
                                                    tuned::kGroupedChannels);
    return even_part(groups, std::max<int64_t>(
                                 std::min(channels / narrowest, tuned::kOutputBlock / outputs), 1));
  }

  Tiling make_tiling() const {
    const bool is_buffered = !unpadded || !writes_in_place(1);
    const int64_t fits =
        is_buffered ? tuned::tile_bytes() / sizeof(A) / (group_block * output_block) : INT64_MAX;
    const int64_t room =
        std::min<int64_t>(fits, planar ? tuned::kPlanarTilePositions : tuned::kTilePositions);
    const int64_t splits =
        ceil_div(groups, group_block) * ceil_div(outputs, depthwise ? output_block : 2 * panel);
    // A tile holds every phase of its positions.
    const int64_t least =
        std::min(tuned::kFewestPositions, tuned::kMostTilePixels / c.phase_count());
    for (int64_t positions = std::max(room / c.phase_count(), least);; positions /= 2) {
      const Tiling candidate =
          unpadded ? unpadded_tiling(c.source.batch(), c.plan, positions, copies_planes)
                   : bounded_tiling(c.plan, c.source, positions, planar ? L : 1, staged_channels,
                                    tuned::tile_bytes());
      if (threads == 1 || candidate.count() * splits >= tuned::kTasksPerThread * threads ||
          positions < 2 * tuned::kFewestPositions)
        return candidate;
    }
  }

  Arrangement arrangement() const {
    // Planes are far apart, which only a few panels can afford to read again.
    const bool stays_cached = runs_along_channels(c.source) || outputs <= 2 * panel;
    if (lanes == Lanes::channels && stays_cached && is_readable_in_place(c.plan, c.source))
      return Arrangement::in_place;
    return arrangement_for(lanes, c.source, staged_channels);
  }

  // With one output to a group there is no panel to reuse a load across, so the taps run down the
  // columns of the kernel, where a sliding product can reuse it across rows.
  Chain make_chain(const PerAxis& phase) {
    Chain chain{phase, {}, {}, {}};
    std::vector<StagedTap> order;
    std::vector<std::uint8_t> runs;
    if (c.outputs() == 1 && c.plan[1].taps.size() > 1) {
      order = layout.taps_down_columns(phase, c.weight, kLongestRun, runs);
      slides |= lanes != Lanes::channels && runs.size() < order.size();
    } else {
      order = layout.taps(phase, c.weight);
    }
    for (const StagedTap& tap : order) chain.taps.push_back(tap.index);
    chain.depth.reserve(chunk * order.size());
    for (int64_t input = 0; input < chunk; ++input) {
      for (const StagedTap& tap : order)
        chain.depth.push_back(input * layout.channel_stride + tap.offset);
      chain.runs.insert(chain.runs.end(), runs.begin(), runs.end());
    }
    return chain;
  }
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
