// Mean pooling and its transpose.
#include "cuda/pooling/pooling.h"

namespace torchnnx::cuda {
namespace {

// A Divisor on the device. Counting padding is counting the real taps of a padded input.
template <class A, class I>
class Divisors {
 public:
  Divisors(const Window& window, const Divisor& divisor)
      : counted_(divisor.includes_padding ? padded(window) : window),
        fixed_(static_cast<A>(divisor.fixed ? divisor.fixed : common_count(window, divisor))) {}

  // Divides each output of a run by its own count.
  template <int Count, int V>
  TORCHNNX_DEVICE Tile<A, Count, V> divide(Tile<A, Count, V> values, const Run<I>& run) const {
    const I rows = fixed_ != 0 ? 0 : count(counted_.depth, run.d) * count(counted_.height, run.h);
    TORCHNNX_UNROLL
    for (int i = 0; i < Count; ++i) {
      const A divisor =
          fixed_ != 0 ? fixed_ : static_cast<A>(rows * count(counted_.width, run.first + i));
      TORCHNNX_UNROLL
      for (int c = 0; c < V; ++c) values[i][c] /= divisor;
    }
    return values;
  }

 private:
  static Window padded(Window window) {
    for (WindowAxis& axis : window.axis) {
      axis.input += axis.low + axis.high;
      axis.low = 0;
    }
    return window;
  }

  // The whole window's, if the windows at both ends have it, or else 0.
  static int64_t common_count(const Window& window, const Divisor& divisor) {
    for (const WindowAxis& axis : window.axis)
      for (int64_t o : {int64_t{0}, axis.output - 1})
        if (divisor.count(axis, o) != axis.kernel) return 0;
    return window.taps();
  }

  // A window with nothing to count has a sum of 0, which any divisor keeps.
  TORCHNNX_DEVICE static I count(const Axis<I>& axis, I o) {
    const Taps<I> taps = axis.taps_of(o);
    return taps.end > taps.first ? taps.end - taps.first : 1;
  }

  Geometry<I> counted_;
  A fixed_;
};

// Either way, it is the outputs' side that is divided.
template <class P, class T, bool kTransposed>
TORCHNNX_KERNEL void average(P plan, Divisors<Accumulator<T>, typename P::Index> divisors,
                             typename P::template SourceRows<T> source,
                             typename P::template ResultRows<T> result) {
  using I = typename P::Index;
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const auto plane = P::at(source, site);
    typename P::template Results<Accumulator<T>> sum{};
    plan.walk(site)(
        [&](const Run<I>& run) {
          return kTransposed ? divisors.divide(P::read(plane, run), run) : P::read(plane, run);
        },
        [&](I, int slot, const auto& values, int i) {
          TORCHNNX_UNROLL
          for (int c = 0; c < P::kChannels; ++c) sum[slot][c] += values[i][c];
        });
    const Run<I> run = plan.results(site);
    P::at(result, site).write(run, kTransposed ? sum : divisors.divide(sum, run));
  }
}

template <bool kTransposed>
void run_average(const Context& context, const Window& window, const Divisor& divisor,
                 const View& source, const View& result) {
  const Planner planner(window, {result, source});
  with_float_type(source.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto plan) {
      using P = decltype(plan);
      launch(context, average<P, T, kTransposed>, plan.grid(), plan,
             Divisors<Accumulator<T>, typename P::Index>(window, divisor),
             plan.template source<T>(source), plan.template result<T>(result));
    };
    if constexpr (kTransposed)
      with_input_plan<T>(planner, run);
    else
      with_output_plan<T>(planner, run);
  });
}

}  // namespace

void pooling::meanpool(const Context& context, const Window& window, const Divisor& divisor,
                       const View& x, const View& y) {
  run_average<false>(context, window, divisor, x, y);
}

void pooling::meanpool_transpose(const Context& context, const Window& window,
                                 const Divisor& divisor, const View& y, const View& x) {
  run_average<true>(context, window, divisor, y, x);
}

}  // namespace torchnnx::cuda
