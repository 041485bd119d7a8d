#include "cpu/convolution/unstaged.h"

#include <numeric>

#include "cpu/convolution/product.h"
#include "cpu/convolution/slabs.h"
#include "cpu/streaming.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

constexpr int kMostPositions = 8;

// What each tap reads along some positions of a row. Padding is zeros, with a step of 0.
template <class A>
struct Stretch {
  const A* from[kMostUnstagedTaps];
  int64_t step[kMostUnstagedTaps];
  int64_t ahead[kMostUnstagedTaps];  // bytes to the next row's pixel, if no other tap fetches it
  int taps;
};

// The processor's prefetcher does not follow a walk down the pixels, one vector at a time.
template <int N, class A>
TORCHNNX_INLINE void fetch(const A* from, int64_t step, int64_t ahead, int64_t channel) {
  if (ahead == 0 || channel * sizeof(A) % 64 != 0) return;
  TORCHNNX_UNROLL
  for (int i = 0; i < N; ++i) prefetch<Cache::second>(from + i * step, ahead);
}

template <int N, class A>
__attribute__((noinline)) void multiply_block(const Stretch<A>& stretch, int64_t first,
                                              int64_t channels, const A* weights, int64_t pitch,
                                              const A* start, A* result, int64_t result_step,
                                              int64_t ahead) {
  for (int64_t c = 0; c < channels; c += kLanes<A>) {
    Vec<A> sums[N] = {};
    for (int tap = 0; tap < stretch.taps; ++tap) {
      const int64_t step = stretch.step[tap];
      const A* from = stretch.from[tap] + first * step + c;
      fetch<N>(from, step, stretch.ahead[tap], c);
      const Vec<A> weight = load(weights + tap * pitch + c);
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) sums[i] = fma(load(from + i * step), weight, sums[i]);
    }
    fetch<N>(result + first * result_step + c, result_step, ahead, c);
    const Vec<A> addend = load(start + c);
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) store(result + (first + i) * result_step + c, sums[i] + addend);
  }
}

template <int N, class A>
__attribute__((noinline)) void sum_block(const Stretch<A>& stretch, int64_t first, int64_t channels,
                                         const A* y, int64_t y_step, A* sums, int64_t pitch,
                                         int64_t ahead) {
  for (int64_t c = 0; c < channels; c += kLanes<A>) {
    fetch<N>(y + first * y_step + c, y_step, ahead, c);
    Vec<A> held[N];
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) held[i] = in_register(load(y + (first + i) * y_step + c));
    for (int tap = 0; tap < stretch.taps; ++tap) {
      const int64_t step = stretch.step[tap];
      const A* from = stretch.from[tap] + first * step + c;
      fetch<N>(from, step, stretch.ahead[tap], c);
      Vec<A> sum{};
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) sum = fma(load(from + i * step), held[i], sum);
      store(sums + tap * pitch + c, load(sums + tap * pitch + c) + sum);
    }
  }
}

}  // namespace

template <class A>
Unstaged<A>::Unstaged(const Plan& plan, const View& source, const View& weight, int64_t channels)
    : plan_(plan), source_(source), taps_(weight.pixels()), offsets_{}, zeros_(channels) {
  std::fill_n(zeros_.data(), channels, A{});
  for (const Tap& d : plan[0].taps)
    for (const Tap& h : plan[1].taps)
      for (const Tap& w : plan[2].taps)
        offsets_[(d.index * weight.size[3] + h.index) * weight.size[4] + w.index] = {
            d.offset, h.offset, w.offset};
}

// Calls body(stretch, its first position within the tile, its length) wherever the same taps meet
// padding.
template <class A>
template <class Body>
void Unstaged<A>::for_each_stretch(const Tile& positions, int64_t channel, const int64_t* taps,
                                   int count, Body body) const {
  const AxisPlan& across = plan_[2];
  const Point &origin = positions.origin, &size = positions.size;
  int64_t begin[kMostUnstagedTaps], end[kMostUnstagedTaps];  // of the positions that each tap has
  for (int i = 0; i < count; ++i) {
    begin[i] = ceil_div(-offsets_[taps[i]][2], across.step) - origin[3];
    end[i] = ceil_div(across.source - offsets_[taps[i]][2], across.step) - origin[3];
  }
  Stretch<A> stretch;
  stretch.taps = count;
  for (int64_t n = 0; n < size[0]; ++n)
    for (int64_t d = 0; d < size[1]; ++d)
      for (int64_t h = 0; h < size[2]; ++h)
        for (int64_t w = 0, stop; w < size[3]; w = stop) {
          stop = size[3];
          for (int i = 0; i < count; ++i) {
            const PerAxis& offset = offsets_[taps[i]];
            const Point at = {origin[0] + n, (origin[1] + d) * plan_[0].step + offset[0],
                              (origin[2] + h) * plan_[1].step + offset[1],
                              (origin[3] + w) * across.step + offset[2]};
            const bool is_real = at[1] >= 0 && at[1] < plan_[0].source && at[2] >= 0 &&
                                 at[2] < plan_[1].source && w >= begin[i] && w < end[i];
            stretch.from[i] =
                is_real ? source_.as<A>() + offset_of(source_, at, channel) : zeros_.data();
            stretch.step[i] = is_real && end[i] - w > 1 ? across.step * source_.stride[4] : 0;
            const bool is_newest = offset[1] + plan_[1].step > plan_[1].taps.back().offset &&
                                   offset[2] + across.step > across.taps.back().offset;
            stretch.ahead[i] =
                is_real && is_newest ? sizeof(A) * plan_[1].step * source_.stride[3] : 0;
            if (w < end[i]) stop = std::min(stop, w < begin[i] ? begin[i] : end[i]);
          }
          body(stretch, Point{n, d, h, w}, stop - w);
        }
}

template <class A>
void Unstaged<A>::multiply(const Tile& positions, Range channels, const std::vector<int64_t>& taps,
                           const A* weights, int64_t pitch, const A* start,
                           Pixels<A> result) const {
  for_each_stretch(positions, channels.first, taps.data(), taps.size(),
                   [&](const Stretch<A>& stretch, const Point& at, int64_t length) {
                     A* const to = result.data + dot(at, result.strides);
                     for_each_block<kMostPositions>(length, [&](auto size, int64_t first) {
                       multiply_block<size>(stretch, first, channels.count, weights, pitch, start,
                                            to, result.strides[3], result.strides[2] * sizeof(A));
                     });
                   });
}

template <class A>
void Unstaged<A>::add_products(const Tile& positions, Range channels, Pixels<const A> y, A* sums,
                               int64_t pitch) const {
  int64_t taps[kMostUnstagedTaps];
  std::iota(taps, taps + taps_, 0);
  for_each_stretch(positions, channels.first, taps, taps_,
                   [&](const Stretch<A>& stretch, const Point& at, int64_t length) {
                     const A* const from = y.data + dot(at, y.strides);
                     for_each_block<kMostPositions>(length, [&](auto size, int64_t first) {
                       sum_block<size>(stretch, first, channels.count, from, y.strides[3], sums,
                                       pitch, y.strides[2] * sizeof(A));
                     });
                   });
}

template <class A>
void unstaged_filter_gradient(const Context& context, const Plan& plan, const View& x,
                              const View& y, const View& weight) {
  const int64_t channels = even_part(x.channels(), 256, kLanes<A>);
  const WeightBlocks blocks{weight, 1, 1, 1, channels, channels};
  const Tiling tiling(x.batch(), plan, 512, {1, 1, 1, 1});
  struct Worker {
    const Unstaged<A> source;
    const View& y;
    const WeightBlocks& blocks;
    const Tiling& tiling;
    const cpu::Scratch<A> tile_sums{blocks.elements()};

    void sum_slab(const Slab& slab, const Slab&, A* sums) const {
      const Range channels = slab.block.outputs;
      std::fill_n(sums, blocks.elements(), A{});
      for (int64_t i = 0; i < slab.tiles.count; ++i) {
        const Tile tile = tiling[slab.tiles.first + i];
        const A* const corner = y.as<A>() + offset_of(y, tile.origin, channels.first);
        std::fill_n(tile_sums.data(), blocks.elements(), A{});
        source.add_products(tile, channels, {corner, strides_of(y)}, tile_sums.data(),
                            blocks.pitch);
        add_to(sums, tile_sums.data(), blocks.elements());
      }
    }
  };
  sum_in_slabs<A>(context, blocks, tiling,
                  [&] { return Worker{{plan, x, weight, channels}, y, blocks, tiling}; });
}

template void unstaged_filter_gradient<float>(const Context&, const Plan&, const View&, const View&,
                                              const View&);
template void unstaged_filter_gradient<double>(const Context&, const Plan&, const View&,
                                               const View&, const View&);
template class Unstaged<float>;
template class Unstaged<double>;

}  // namespace torchnnx::TORCHNNX_ISA::convolution
