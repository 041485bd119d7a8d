#include "cpu/convolution/filter_grad.h"
#include "cpu/convolution/slabs.h"
#include "cpu/convolution/sliding.h"
#include "cpu/convolution/stage.h"
#include "cpu/convolution/unpadded.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

template <class A>
struct Worker {
  const Unpadded<A>& product;
  const WeightBlocks& blocks;
  const Tiling& tiling;
  const bool copies;
  const Planes<A> x, y;
  const cpu::Scratch<A> tile_sums{blocks.elements()};

  void sum_slab(const Slab& slab, const Slab&, A* sums) const {
    const Range channels = slab.block.outputs;
    const int64_t whole = round_up<int64_t>(channels.count, kLanes<A>),
                  count = copies ? whole : channels.count;
    std::fill_n(sums, blocks.elements(), A{});
    for (int64_t i = 0; i < slab.tiles.count; ++i) {
      const Tile tile = tiling[slab.tiles.first + i];
      const Point corner = {0, tile.origin[1], tile.origin[2], tile.origin[3]};
      std::fill_n(tile_sums.data(), blocks.elements(), A{});
      product.add_products(tile, count, x.read(tile, channels), y.read(tile, channels).from(corner),
                           tile_sums.data(), blocks.pitch);
      add_to(sums, tile_sums.data(), blocks.elements());
    }
    if (count == whole) return;
    // Drops the lanes in which the last vector repeats the one before it.
    for (int64_t end = whole; end <= blocks.elements(); end += blocks.pitch)
      std::copy(sums + end - count % kLanes<A>, sums + end, sums + end - kLanes<A>);
  }
};

}  // namespace

template <class A>
void unpadded_filter_gradient(const Context& context, const Plan& plan, const View& x,
                              const View& y, const View& weight) {
  const bool copies = !needs_no_copy<A>(plan, x) || !needs_no_copy<A>(plan, y);
  // Beside a copy, a tensor is read in place only if no vector would overlap.
  const auto is_copied = [&](const View& tensor) {
    return !needs_no_copy<A>(plan, tensor) || (copies && tensor.channels() % kLanes<A>);
  };
  const int64_t channels = unpadded_channels<A>(plan, x.channels(), copies);
  const WeightBlocks blocks{weight, 1, 1, 1, channels, round_up<int64_t>(channels, kLanes<A>)};
  const Tiling tiling = unpadded_tiling(x.batch(), plan, tuned::kTilePositions, copies);
  const StageLayout layout{
      plan, x, {1, 1, 1, 1}, 1, Arrangement::channels_last};  // orders the taps
  std::vector<std::uint8_t> runs;
  std::vector<int64_t> taps;
  for (const StagedTap& tap : layout.taps_down_columns({}, weight, kLongestRun, runs))
    taps.push_back(tap.index);
  const Unpadded<A> product{plan, x, weight, taps};
  sum_in_slabs<A>(context, blocks, tiling, [&] {
    return Worker<A>{product,
                     blocks,
                     tiling,
                     copies,
                     {x, tiling, channels, is_copied(x)},
                     {y, tiling, channels, is_copied(y)}};
  });
}

template void unpadded_filter_gradient<float>(const Context&, const Plan&, const View&, const View&,
                                              const View&);
template void unpadded_filter_gradient<double>(const Context&, const Plan&, const View&,
                                               const View&, const View&);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
