// What reads max pooling's winners: gather, its transpose, and the indices that stock returns.
#include "cuda/pooling/pooling.h"

namespace torchnnx::cuda {
namespace {

// Calls found(d, h, w) with the input position of a winner, if it is a real tap.
template <class I>
class Locator {
 public:
  explicit Locator(const Window& window)
      : by_height_(window.axis[1].kernel), by_width_(window.axis[2].kernel) {}

  template <class Found>
  TORCHNNX_DEVICE void operator()(const Geometry<I>& geometry, I winner, I d, I h, I w,
                                  Found&& found) const {
    if (winner < 0) return;
    const I width_tap = by_width_.split_off(winner), height_tap = by_height_.split_off(winner);
    if (winner < geometry.depth.kernel && step(geometry.depth, d, winner) &&
        step(geometry.height, h, height_tap) && step(geometry.width, w, width_tap))
      found(d, h, w);
  }

 private:
  TORCHNNX_DEVICE static bool step(const Axis<I>& axis, I& position, I tap) {
    position = position * axis.stride + tap * axis.dilation - axis.low;
    return position >= 0 && position < axis.input;
  }

  Divider<I> by_height_, by_width_;
};

// Fills the site's results with value(c, d, h, w) at each winner, or with `otherwise`.
template <class P, class Winners, class Result, class A, class Value, class I = typename P::Index>
TORCHNNX_DEVICE void look_up(const P& plan, const Locator<I>& locate, const Site<I>& site,
                             const Winners& winners, const Result& result, A otherwise,
                             Value&& value) {
  const Run<I> run = plan.results(site);
  const auto winner = P::at(winners, site).template read<P::kResults, P::kChannels>(run);
  typename P::template Results<A> found;
  TORCHNNX_UNROLL
  for (int slot = 0; slot < P::kResults; ++slot) {
    TORCHNNX_UNROLL
    for (int c = 0; c < P::kChannels; ++c) {
      found[slot][c] = otherwise;
      locate(plan.geometry, winner[slot][c], site.d, site.h, run.first + slot,
             [&](I d, I h, I w) { found[slot][c] = value(c, d, h, w); });
    }
  }
  P::at(result, site).write(run, found);
}

template <class P, class T, class W>
TORCHNNX_KERNEL void gather_winners(P plan, Locator<typename P::Index> locate,
                                    typename P::template SourceRows<T> x,
                                    typename P::template ResultRows<const W> winners,
                                    typename P::template ResultRows<T> y) {
  using I = typename P::Index;
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const auto plane = P::at(x, site);
    look_up(plan, locate, site, winners, y, Accumulator<T>(0),
            [&](int c, I d, I h, I w) { return plane.at(0, c).element(d, h, w); });
  }
}

template <class P, class W>
TORCHNNX_KERNEL void index_winners(P plan, Locator<typename P::Index> locate,
                                   typename P::template ResultRows<const W> winners,
                                   typename P::template ResultRows<int64_t> indices) {
  using I = typename P::Index;
  const int64_t height = plan.geometry.height.input, width = plan.geometry.width.input;
  for (I item : plan.items()) {
    look_up(plan, locate, plan.sites[item], winners, indices, int64_t{-1},
            [&](int, I d, I h, I w) { return (d * height + h) * width + w; });
  }
}

template <class P, class T, class W>
TORCHNNX_KERNEL void scatter_to_winners(P plan, typename P::template SourceRows<T> y,
                                        typename P::template SourceRows<W> winners,
                                        typename P::template ResultRows<T> x) {
  using A = Accumulator<T>;
  using I = typename P::Index;
  struct Windows {
    Tile<A, P::Walk::kRun, P::kChannels> value;
    Tile<W, P::Walk::kRun, P::kChannels> winner;
  };
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const auto y_plane = P::at(y, site);
    const auto winners_plane = P::at(winners, site);
    typename P::template Results<A> sum{};
    plan.walk(site)(
        [&](const Run<I>& run) {
          return Windows{P::read(y_plane, run), P::read(winners_plane, run)};
        },
        [&](I tap, int slot, const Windows& windows, int i) {
          TORCHNNX_UNROLL
          for (int c = 0; c < P::kChannels; ++c)
            if (windows.winner[i][c] == tap) sum[slot][c] += windows.value[i][c];
        });
    P::at(x, site).write(plan.results(site), sum);
  }
}

// Calls body(T{}, W{}) with the types of the values and of the winners.
template <class Body>
void with_types(const View& values, const View& winners, Body&& body) {
  with_float_type(values.dtype, [&](auto element) {
    with_winner_type(winners.dtype, [&](auto winner) { body(element, winner); });
  });
}

}  // namespace

void pooling::maxpool_gather(const Context& context, const Window& window, const View& x,
                             const View& winners, const View& y) {
  const Planner planner(window, {y, winners, x});
  with_types(x, winners, [&](auto element, auto winner) {
    using T = decltype(element);
    using W = decltype(winner);
    const auto run = [&](auto plan) {
      using P = decltype(plan);
      launch(context, gather_winners<P, T, W>, plan.grid(), plan,
             Locator<typename P::Index>(window), plan.template source<T>(x),
             plan.template result<const W>(winners), plan.template result<T>(y));
    };
    if constexpr (is_tuned<T> && sizeof(W) == 1)
      planner.with_any_packs<4>(run);
    else
      planner.with_scalars<OneOutput>(run);
  });
}

void pooling::maxpool_indices(const Context& context, const Window& window, const View& winners,
                              const View& indices) {
  with_winner_type(winners.dtype, [&](auto winner) {
    Planner(window, {indices, winners}).with_any_packs<2>([&](auto plan) {
      using P = decltype(plan);
      using W = decltype(winner);
      launch(context, index_winners<P, W>, plan.grid(), plan, Locator<typename P::Index>(window),
             plan.template result<const W>(winners), plan.template result<int64_t>(indices));
    });
  });
}

void pooling::maxpool_scatter(const Context& context, const Window& window, const View& y,
                              const View& winners, const View& x) {
  const Planner planner(window, {x, y, winners});
  with_types(y, winners, [&](auto element, auto winner) {
    using T = decltype(element);
    using W = decltype(winner);
    with_input_plan<T, (is_tuned<T> && sizeof(W) == 1)>(planner, [&](auto plan) {
      launch(context, scatter_to_winners<decltype(plan), T, W>, plan.grid(), plan,
             plan.template source<T>(y), plan.template source<W>(winners),
             plan.template result<T>(x));
    });
  });
}

}  // namespace torchnnx::cuda
