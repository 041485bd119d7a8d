// The order of the filter gradient's sum, a fixed tree whatever the threads: a chain within a tile
// of positions, tiles in order within a slab, and slabs in order.
#pragma once

#include "cpu/common/sums.h"
#include "cpu/convolution/boxes.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// Some groups, and some inputs and outputs of each.
struct Block {
  Range inputs, outputs, groups;
};

// A block over some tiles of positions.
struct Slab {
  Block block;
  Range tiles;
};

// The weight cut into blocks. A block's sums are [group][input][tap][output], `pitch` to a tap.
struct WeightBlocks {
  const View& weight;
  int64_t groups, group_block, input_block, output_block, pitch;

  int64_t inputs() const { return weight.size[1]; }
  int64_t outputs() const { return weight.size[0] / groups; }
  int64_t elements() const { return group_block * input_block * weight.pixels() * pitch; }
  int64_t count() const {
    return ceil_div(groups, group_block) * ceil_div(inputs(), input_block) *
           ceil_div(outputs(), output_block);
  }
  Block operator[](int64_t index) const {
    return {take_block(index, inputs(), input_block), take_block(index, outputs(), output_block),
            take_block(index, groups, group_block)};
  }

  template <class A>
  void write(const Block& b, const A* sums) const {
    const Box box =
        box_of_weights(weight, b.inputs.count, {b.outputs.count, weight.stride[0], 1}, pitch);
    for (int64_t g = 0; g < b.groups.count; ++g) {
      const int64_t output = (b.groups.first + g) * outputs() + b.outputs.first;
      write_box(weight, output * weight.stride[0] + b.inputs.first * weight.stride[1],
                sums + g * input_block * weight.pixels() * pitch, box);
    }
  }
};

// Enough tasks for many cores, while a slab's own sums stay cheap next to its products.
inline int64_t slab_count(const WeightBlocks& blocks, const Tiling& tiling, int64_t element_bytes) {
  const int64_t positions =
      blocks.elements() > tuned::kSmallBlock ? tuned::kSlabPositions : tuned::kSmallSlabPositions;
  const int64_t most = std::min(
      {tuned::kEnoughSlabTasks / blocks.count(), tiling.count(), volume(tiling.total) / positions,
       tuned::kMostSlabBytes / element_bytes / (blocks.count() * blocks.elements())});
  int64_t count = 1;
  while (2 * count <= most) count *= 2;
  return count;
}

// Each thread makes a worker, whose sum_slab(slab, next, sums) sets all of a block's sums. `next`
// is the slab that will probably follow; it may have no tiles.
template <class A, class MakeWorker>
void sum_in_slabs(const Context& context, const WeightBlocks& blocks, const Tiling& tiling,
                  MakeWorker make_worker) {
  constexpr int64_t L = kLanes<A>;
  const int64_t slabs = slab_count(blocks, tiling, sizeof(A)), count = blocks.count();
  const int64_t elements = blocks.elements();
  const View& weight = blocks.weight;
  const double cycles =
      volume(tiling.total) * (weight.numel() + 8.0 * weight.size[0]) / L + weight.numel();
  const SlabSums<A> partial(slabs, slabs == 1 ? 0 : count * elements);
  const auto slab_of = [&](int64_t task) {
    return Slab{blocks[task % count], part_of(tiling.count(), slabs, task / count)};
  };

  cpu::parallel(context, slabs * count, cycles, [&](cpu::TaskQueue& queue) {
    auto worker = make_worker();
    const cpu::Scratch<A> own(slabs == 1 ? elements : 0);
    queue.for_each([&](int64_t task) {
      const Slab slab = slab_of(task);
      A* const sums = slabs == 1 ? own.data() : partial[task / count] + task % count * elements;
      worker.sum_slab(slab, task + 1 < slabs * count ? slab_of(task + 1) : Slab{}, sums);
      if (slabs == 1) blocks.write(slab.block, sums);
    });
  });
  if (slabs == 1) return;

  const A* const totals = partial.add_up(context);
  cpu::parallel_for(context, count, count * elements, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) blocks.write(blocks[i], totals + i * elements);
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
