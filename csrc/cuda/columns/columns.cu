#include "core/columns.h"
#include "cuda/columns/columns.h"
#include "cuda/window/output.h"

namespace torchnnx::cuda {
namespace {

constexpr int kPack = 4;

template <class P, class T>
TORCHNNX_KERNEL void copy_taps(P plan, typename P::template SourceRows<T> x,
                               typename P::template ResultRows<T> columns,
                               typename P::Index tap_stride) {
  using I = typename P::Index;
  const Axis<I>& depth = plan.geometry.depth;
  const Axis<I>& height = plan.geometry.height;
  const Axis<I>& width = plan.geometry.width;
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const Run<I> results = plan.results(site);
    const auto plane = P::at(x, site);
    auto column = P::at(columns, site);
    for (I kd = 0, d = site.d * depth.stride - depth.low; kd < depth.kernel;
         ++kd, d += depth.dilation) {
      for (I kh = 0, h = site.h * height.stride - height.low; kh < height.kernel;
           ++kh, h += height.dilation) {
        const bool is_real = d >= 0 && d < depth.input && h >= 0 && h < height.input;
        Run<I> run = P::Walk::sources(width, site.w, is_real ? d : 0, is_real ? h : 0, I(0));
        if (!is_real) run.limit = 0;
        TORCHNNX_NO_UNROLL
        for (I kw = 0; kw < width.kernel; ++kw, run.first += width.dilation) {
          column.write(results, P::read(plane, run));
          column = column.moved(tap_stride);
        }
      }
    }
  }
}

template <class P, class T, class Stored>
TORCHNNX_KERNEL void sum_taps(P plan, typename P::template SourceRows<Stored> columns,
                              typename P::Index tap_stride, Output<P, T, false> x) {
  using I = typename P::Index;
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const auto plane = P::at(columns, site);
    typename P::template Results<Accumulator<T>> sum{};
    plan.walk(site)([](const Run<I>& run) { return run; },
                    [&](I tap, int, const Run<I>& run, int) {
                      const auto values = P::read(plane.moved(tap * tap_stride), run);
                      TORCHNNX_UNROLL
                      for (int c = 0; c < P::kChannels; ++c) sum[0][c] += values[0][c];
                    });
    x.write(site.n, site.c * P::kChannels, P::kChannels, plan.results(site), sum);
  }
}

template <class P, class T>
TORCHNNX_KERNEL void finish_sums(P plan, typename P::template ResultRows<const Accumulator<T>> sums,
                                 Output<P, T, true> y) {
  using I = typename P::Index;
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const Run<I> run = plan.results(site);
    y.write(site.n, site.c * P::kChannels, P::kChannels, run,
            P::at(sums, site).template read<P::kResults, P::kChannels>(run));
  }
}

Planner planner_for(const Window& window, const Columns& columns, const View& result,
                    const View& other) {
  Planner planner(window, {result, other});
  planner.include_reach(reach_of(columns.first_tap) + window.taps() * columns.tap_stride);
  return planner;
}

// Whether packs stay aligned from one tap to the next.
bool keeps_packs(const Window& window, const Columns& columns) {
  return window.taps() == 1 || columns.tap_stride % kPack == 0;
}

// Merges the spatial axes of both views if each allows it, which makes rows that pack more often.
void merge_rows(View& a, View& b) {
  for (int axis : {3, 2}) {
    const auto follows = [axis](const View& view) {
      return view.size[axis] == 1 || view.stride[axis] == view.size[4] * view.stride[4];
    };
    if (!follows(a) || !follows(b)) return;
    for (View* view : {&a, &b}) {
      view->size[4] *= view->size[axis];
      view->size[axis] = 1;
    }
  }
}

// (N, C * taps, *output), with the tap as the faster part of the channel.
Columns split_channels(const Window& window, View columns) {
  const int64_t tap_stride = columns.stride[1];
  columns.size[1] /= window.taps();
  columns.stride[1] *= window.taps();
  return {columns, tap_stride};
}

}  // namespace

void columns::im2col(const Context& context, const Window& window, const View& x,
                     const View& columns) {
  unfold(context, window, x, split_channels(window, columns));
}

void columns::col2im(const Context& context, const Window& window, const View& columns,
                     const View& x) {
  fold(context, window, split_channels(window, columns), {}, x);
}

void unfold(const Context& context, const Window& window, const View& x, const Columns& columns) {
  const Planner planner = planner_for(window, columns, columns.first_tap, x);
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto plan) {
      using P = decltype(plan);
      launch(context, copy_taps<P, T>, plan.grid(), plan, plan.template source<T>(x),
             plan.template result<T>(columns.first_tap),
             static_cast<typename P::Index>(columns.tap_stride));
    };
    keeps_packs(window, columns) ? planner.with_any_packs<kPack>(run)
                                 : planner.with_scalars<OneOutput>(run);
  });
}

void fold(const Context& context, const Window& window, const Columns& columns, const View& bias,
          const View& x) {
  const Planner planner = planner_for(window, columns, x, columns.first_tap);
  const auto from = [&](auto element, auto stored) {
    using T = decltype(element);
    using Stored = decltype(stored);
    const auto run = [&](auto plan) {
      using P = decltype(plan);
      launch(context, sum_taps<P, T, Stored>, plan.grid(), plan,
             plan.template source<Stored>(columns.first_tap),
             static_cast<typename P::Index>(columns.tap_stride),
             Output<P, T, false>(plan, x, bias, {}, true));
    };
    keeps_packs(window, columns) ? planner.with_channel_packs<OneInput, kPack>(run)
                                 : planner.with_scalars<OneInput>(run);
  };
  with_float_type(x.dtype, [&](auto element) {
    columns.first_tap.dtype == x.dtype ? from(element, element)
                                       : from(element, Accumulator<decltype(element)>{});
  });
}

void finish(const Context& context, const Epilogue& epilogue, const View& sums_view,
            const View& bias, const View& y_view) {
  View sums = sums_view, y = y_view;
  merge_rows(sums, y);
  Window pixels;
  for (int axis = 0; axis < kAxes; ++axis)
    pixels.axis[axis].input = pixels.axis[axis].output = y.size[2 + axis];
  const Planner planner(pixels, {y, sums, pre_activation_of(epilogue, y)});
  with_float_type(y.dtype, [&](auto element) {
    planner.with_any_packs<kPack>([&](auto plan) {
      using P = decltype(plan);
      using T = decltype(element);
      launch(context, finish_sums<P, T>, plan.grid(), plan,
             plan.template result<const Accumulator<T>>(sums),
             Output<P, T, true>(plan, y, bias, epilogue, true));
    });
  });
}

}  // namespace torchnnx::cuda
