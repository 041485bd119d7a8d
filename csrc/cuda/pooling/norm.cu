// Lp-norm pooling, and the sums of powers that make up its derivatives. The powers cost more than
// the memory accesses, so a thread takes one element. These walks visit real taps only.
#include <cmath>

#include "cuda/pooling/pooling.h"

namespace torchnnx::cuda {
namespace {

template <class T>
TORCHNNX_OUTLINED T any_power(T base, T exponent) {
  return std::pow(base, exponent);
}

template <class T>
struct PowerOf {
  T exponent;
  bool odd;

  explicit PowerOf(const Power& power) : exponent(static_cast<T>(power.exponent)), odd(power.odd) {}

  TORCHNNX_DEVICE T operator()(T r) const {
    if (r == 0) return exponent == 0 && !odd;
    const T a = std::fabs(r);
    const T magnitude = exponent == 1      ? a
                        : exponent == 2    ? a * a
                        : exponent == 0.5f ? std::sqrt(a)
                                           : any_power(a, exponent);
    return odd && r < 0 ? -magnitude : magnitude;
  }
};

// The first element of a run, in a tensor for which absence stands for ones.
template <class AnyRows, class I>
TORCHNNX_DEVICE auto or_one(const AnyRows& rows, const Run<I>& run) {
  return rows.exists() ? rows.element(run.d, run.h, run.first) : 1;
}

// The sum of term(run) over the site's walk, whose runs are single elements.
template <class T, class P, class I, class Term>
TORCHNNX_DEVICE T sum_over_walk(const P& plan, const Site<I>& site, Term&& term) {
  T sum = 0;
  plan.walk(site)(term, [&](I, int, T value, int) { sum += value; });
  return sum;
}

template <class AnyRows, class I, class T>
TORCHNNX_DEVICE void write_one(const AnyRows& rows, const Run<I>& run, T value) {
  rows.write(run, Tile<T, 1, 1>{{filled<1>(value)}});
}

template <class P, class T, class I = typename P::Index>
TORCHNNX_KERNEL void scaled_norm(P plan, PowerOf<T> power, PowerOf<T> root, Rows<const T, I, 1> x,
                                 Rows<T, I, 1> y, Rows<T, I, 1> scales) {
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const auto plane = P::at(x, site);
    const auto read = [&](const Run<I>& run) { return plane.element(run.d, run.h, run.first); };
    T largest = 0;
    plan.walk(site)(read, [&](I, int, T value, int) {
      largest = std::fabs(value) > largest ? std::fabs(value) : largest;
    });
    const T scale = largest > 0 && largest <= std::numeric_limits<T>::max() ? largest : 1;
    const T sum =
        sum_over_walk<T>(plan, site, [&](const Run<I>& run) { return power(read(run) / scale); });
    write_one(P::at(scales, site), plan.results(site), scale);
    write_one(P::at(y, site), plan.results(site), scale * root(sum));
  }
}

// `x` is on the inputs' side and `scale` on the outputs'; `values` is on the side that is summed.
template <class P, class T, bool kScatters, class I = typename P::Index>
TORCHNNX_KERNEL void sum_powers(P plan, PowerOf<T> power, Rows<const T, I, 1> values,
                                Rows<const T, I, 1> x, Rows<const T, I, 1> scale,
                                Rows<T, I, 1> result) {
  for (I item : plan.items()) {
    const Site<I> site = plan.sites[item];
    const Run<I> here = plan.results(site);
    const T own = or_one(P::at(kScatters ? x : scale, site), here);
    const auto others = P::at(kScatters ? scale : x, site), weights = P::at(values, site);
    const T sum = sum_over_walk<T>(plan, site, [&](const Run<I>& run) {
      const T other = or_one(others, run);
      return or_one(weights, run) * power(kScatters ? own / other : other / own);
    });
    write_one(P::at(result, site), here, sum);
  }
}

// Calls body(plan, T{}).
template <class Walk, class Body>
void with_plan(const Planner& planner, DType dtype, Body&& body) {
  planner.with_scalars<Walk>(
      [&](auto plan) { dtype == DType::float64 ? body(plan, double{}) : body(plan, float{}); });
}

template <class Walk>
void run_sum_powers(const Context& context, const Window& window, const Power& power,
                    const View& values, const View& x, const View& scale, const View& result) {
  with_plan<Walk>(
      Planner(window, {result, values, x, scale}), x.dtype, [&](auto plan, auto element) {
        using T = decltype(element);
        launch(context, sum_powers<decltype(plan), T, std::is_same_v<Walk, OneInput>>, plan.grid(),
               plan, PowerOf<T>(power), plan.template source<T>(values), plan.template source<T>(x),
               plan.template source<T>(scale), plan.template result<T>(result));
      });
}

}  // namespace

void pooling::lpnormpool(const Context& context, const Window& window, double p, const View& x,
                         const View& y, const View& scale) {
  with_plan<OneOutput>(Planner(window, {y, x, scale}), x.dtype, [&](auto plan, auto element) {
    using T = decltype(element);
    launch(context, scaled_norm<decltype(plan), T>, plan.grid(), plan, PowerOf<T>(Power{p, false}),
           PowerOf<T>(Power{1 / p, false}), plan.template source<T>(x), plan.template result<T>(y),
           plan.template result<T>(scale));
  });
}

void pooling::power_gather(const Context& context, const Window& window, const Power& power,
                           const View& values, const View& x, const View& scale, const View& y) {
  run_sum_powers<OneOutput>(context, window, power, values, x, scale, y);
}

void pooling::power_scatter(const Context& context, const Window& window, const Power& power,
                            const View& values, const View& x, const View& scale,
                            const View& result) {
  run_sum_powers<OneInput>(context, window, power, values, x, scale, result);
}

}  // namespace torchnnx::cuda
