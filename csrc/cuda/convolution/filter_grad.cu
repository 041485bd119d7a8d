// The direct filter gradient. A thread keeps a patch of taps for a block of output channels in
// registers while it goes through its strips of the output; its block then adds the patches up.
#include "cuda/chunks.h"
#include "cuda/convolution/depthwise.h"
#include "cuda/convolution/direct.h"

namespace torchnnx::cuda {
namespace {

// Whole square kernels where they fit in registers, so that both tensors are read once.
template <class C>
struct Patch {
  static constexpr int kMostSums = 49;
  static constexpr int kWidth = C::Walk::Strip::kTaps, kChannels = C::L::kResults;
  static constexpr int kHeight = kWidth * kWidth * kChannels <= kMostSums ? kWidth : 1;
  static constexpr int kSums = kHeight * kWidth * kChannels;
};

// Numbers a filter's patches, and the strips of the output.
template <class I>
struct Layout {
  Divider<I> patch_columns, patch_rows, patch_planes;
  Divider<I> strips, rows, planes;
  I weight_stride[2 + kAxes];
  bool y_packs_channels;
};

template <class C, class T, class P = typename C::P, class I = typename C::Index>
TORCHNNX_KERNEL void correlate(Chunks chunks, Geometry<I> geometry, Layout<I> layout,
                               ChannelBlocks<typename C::L, I> blocks,
                               typename P::template SourceRows<T> x,
                               typename P::template ResultRows<const T> y, Totals<T> totals) {
  using A = Accumulator<T>;
  using L = typename C::L;
  using Walk = typename C::Walk;
  constexpr int kWidth = Patch<C>::kWidth, kHeight = Patch<C>::kHeight, kChannels = L::kResults;
  const Axis<I>& depth = geometry.depth;
  const Axis<I>& height = geometry.height;
  const Axis<I>& width = geometry.width;
  chunks.for_each_job<I>([&](const Chunks::Job<I>& job) {
    I source = job.pass;
    const I kw = layout.patch_columns.split_off(source) * kWidth;
    const I kh = layout.patch_rows.split_off(source) * kHeight;
    const I kd = layout.patch_planes.split_off(source);
    const auto block = blocks[job.output];
    Array<A, Patch<C>::kSums> sums{};

    TORCHNNX_NO_UNROLL
    for (I position = job.first; position < job.end; position += chunks.rows()) {
      Site<I> site{position, 0, 0, 0, 0};
      site.w = layout.strips.split_off(site.n);
      site.h = layout.rows.split_off(site.n);
      site.d = layout.planes.split_off(site.n);
      const I d = site.d * depth.stride + kd * depth.dilation - depth.low;
      if (d < 0 || d >= depth.input) continue;
      const Run<I> strip = Walk::results(geometry, site);
      const auto cotangent =
          y.at(site.n, block.result)
              .template read_channels<kChannels>(
                  strip, block.valid, L::kSources == kChannels || layout.y_packs_channels);
      const auto plane = x.at(site.n, block.source + source);
      TORCHNNX_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const I h = site.h * height.stride + (kh + row) * height.dilation - height.low;
        if (kh + row >= height.kernel || h < 0 || h >= height.input) continue;
        const auto values = P::read(plane, Walk::sources(width, site.w, d, h, kw));
        TORCHNNX_UNROLL
        for (int slot = 0; slot < P::kResults; ++slot) {
          // Past the row's end the cotangent reads as 0, which would not cancel an infinite x.
          if (slot > 0 && strip.first + slot >= strip.limit) continue;
          TORCHNNX_UNROLL
          for (int i = 0; i < kWidth * kChannels; ++i) {
            const int tap = i / kChannels, o = i % kChannels;
            A& sum = sums[row * kWidth * kChannels + i];
            sum = multiply_add(values[slot * Walk::Strip::kStride + tap][L::source_of(o)],
                               cotangent[slot][o], sum);
          }
        }
      }
    }

    chunks.sum(job, sums, [&](I output, int i, A total) {
      const auto owner = blocks[output];
      const I o = i % kChannels, w = kw + i / kChannels % kWidth, h = kh + i / (kChannels * kWidth);
      if (o >= owner.valid || w >= width.kernel || h >= height.kernel) return;
      const I* const stride = layout.weight_stride;
      totals.write(job.chunk,
                   (owner.result + o) * stride[0] + source * stride[1] + kd * stride[2] +
                       h * stride[3] + w * stride[4],
                   total);
    });
  });
}

template <class C, class T>
void run(const Context& context, const Window& window, const Groups& groups, const View& x,
         const View& y, const View& weight) {
  using I = typename C::Index;
  const ChannelBlocks<typename C::L, I> blocks(groups);
  const typename C::P plan(window, y, 1);
  const int64_t patch_columns = ceil_div<int64_t>(window.axis[2].kernel, Patch<C>::kWidth);
  const int64_t patch_rows = ceil_div<int64_t>(window.axis[1].kernel, Patch<C>::kHeight);
  Layout<I> layout{Divider<I>(patch_columns),
                   Divider<I>(patch_rows),
                   Divider<I>(window.axis[0].kernel),
                   Divider<I>(C::Walk::strips(window.axis[2])),
                   Divider<I>(y.size[3]),
                   Divider<I>(y.size[2]),
                   {},
                   blocks.are_whole() && packs_channels(y, C::L::kResults)};
  std::copy_n(weight.stride, 2 + kAxes, layout.weight_stride);
  const int64_t passes = groups.sources * window.axis[0].kernel * patch_rows * patch_columns;
  const Chunks chunks(blocks.count, passes, plan.sites.count,
                      has_channels_innermost(groups.count > 1 ? x : y));
  const Totals<T> totals(context, chunks, weight.data, weight.numel());
  launch(context, correlate<C, T>, chunks.grid<Accumulator<T>, Patch<C>::kSums>(), chunks,
         plan.geometry, layout, blocks, plan.template source<T>(x),
         plan.template result<const T>(y), totals);
  totals.finish(context, weight.dtype);
}

}  // namespace

void convolution::conv_filter_grad(const Context& context, const Convolution& convolution,
                                   const View& x, const View& y, const View& weight) {
  const Window& window = convolution.window;
  const Groups groups{convolution.groups, weight.size[1], weight.size[0] / convolution.groups};
  if (depthwise_filter_grad(context, window, groups, x, y, weight)) return;
  Planner planner(window, {y, x});
  planner.include_reach(weight.numel());
  with_float_type(weight.dtype, [&](auto element) {
    using T = decltype(element);
    choose<T>(OutputWalks{}, planner, window.axis[2], groups, [&](auto choice) {
      run<decltype(choice), T>(context, window, groups, x, y, weight);
    });
  });
}

}  // namespace torchnnx::cuda
