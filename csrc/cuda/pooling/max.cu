// Max pooling: each window's largest value, and the tap that holds it.
#include "cuda/pooling/pooling.h"

namespace torchnnx::cuda {
namespace {

template <class A>
constexpr A kLowest = std::numeric_limits<A>::has_infinity ? -std::numeric_limits<A>::infinity()
                                                           : std::numeric_limits<A>::lowest();

template <class A>
TORCHNNX_DEVICE bool is_nan([[maybe_unused]] A value) {
  if constexpr (std::is_floating_point_v<A>)
    return value != value;
  else
    return false;
}

template <class I>
TORCHNNX_DEVICE int first_real_tap(const Geometry<I>& geometry, I d, I h, I w) {
  const Taps<I> depth = geometry.depth.taps_of(d), height = geometry.height.taps_of(h);
  const Taps<I> width = geometry.width.taps_of(w);
  if (depth.first >= depth.end || height.first >= height.end || width.first >= width.end)
    return kNoWinner;
  return static_cast<int>(geometry.row_tap(depth.first, height.first) + width.first);
}

template <class P, class T, class W>
TORCHNNX_KERNEL void find_maxima(P plan, typename P::template SourceRows<T> x,
                                 typename P::template ResultRows<T> y,
                                 typename P::template ResultRows<W> winners) {
  using A = Accumulator<T>;
  using I = typename P::Index;
  constexpr int V = P::kChannels;
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const auto plane = P::at(x, site);
    typename P::template Results<A> best;
    typename P::template Results<int> winner;
    TORCHNNX_UNROLL
    for (int slot = 0; slot < P::kResults; ++slot) {
      best[slot] = filled<V>(kLowest<A>);
      winner[slot] = filled<V>(kNoWinner);
    }
    plan.walk(site)([&](const Run<I>& run) { return P::read(plane, run, kLowest<A>); },
                    [&](I tap, int slot, const auto& values, int i) {
                      TORCHNNX_UNROLL
                      for (int c = 0; c < V; ++c) {
                        const A value = values[i][c];
                        const bool wins = value > best[slot][c] || is_nan(value);
                        best[slot][c] = wins ? value : best[slot][c];
                        winner[slot][c] = wins ? static_cast<int>(tap) : winner[slot][c];
                      }
                    });
    const Run<I> results = plan.results(site);
    P::at(y, site).write(results, best);
    if (!winners.exists()) continue;

    // Padding reads as the lowest value, which never wins. So nor does a real one.
    TORCHNNX_UNROLL
    for (int slot = 0; slot < P::kResults; ++slot) {
      int any = 0;
      TORCHNNX_UNROLL
      for (int c = 0; c < V; ++c) any |= winner[slot][c];
      if (any >= 0) continue;
      const int first = first_real_tap(plan.geometry, site.d, site.h, results.first + slot);
      TORCHNNX_UNROLL
      for (int c = 0; c < V; ++c) winner[slot][c] = winner[slot][c] < 0 ? first : winner[slot][c];
    }
    P::at(winners, site).write(results, winner);
  }
}

}  // namespace

void pooling::maxpool(const Context& context, const Window& window, const View& x, const View& y,
                      const View& winners) {
  const Planner planner(window, {y, x, winners});
  with_any_type(x.dtype, [&](auto element) {
    with_winner_type(winners.data ? winners.dtype : DType::uint8, [&](auto winner) {
      using T = decltype(element);
      using W = decltype(winner);
      with_output_plan<T, (is_tuned<T> && sizeof(W) == 1)>(planner, [&](auto plan) {
        launch(context, find_maxima<decltype(plan), T, W>, plan.grid(), plan,
               plan.template source<T>(x), plan.template result<T>(y),
               plan.template result<W>(winners));
      });
    });
  });
}

}  // namespace torchnnx::cuda
