// The maths of every activation, for scalars, SIMD vectors and device code alike.
//
// derivative(n, x, p) is the n-th derivative for any n up to kMaxOrder. Kernels inline it with a
// constant n, which removes the branches and unrolls the loops.
#pragma once

#include "core/activation/elementary.h"

namespace torchnnx::maths {

template <class V>
struct Parameters {
  V first, second;
};

struct Definition {
  // Whether a zero derivative stops even an infinite or NaN multiplier, as a mask would.
  static constexpr bool kMasks = false;
  // Whether p.first may be a tensor. Then by_parameter(k, n, x, p) is the k-th derivative of
  // derivative(n, x, p) with respect to it, for k >= 1.
  static constexpr bool kLearns = false;
};
struct Masking : Definition {
  static constexpr bool kMasks = true;
};
struct Learning : Definition {
  static constexpr bool kLearns = true;
};

// The n-th derivative of the function x.
template <class V>
TORCHNNX_INLINE V identity(int n, V x) {
  return n == 0 ? x : all<V>(n == 1);
}

// For f(x) = x + g(-x) right of zero and g(x) left of it, given the n-th derivative of g at -|x|.
template <class V>
TORCHNNX_INLINE V reflected(int n, V x, V left) {
  if (n > 1) return n % 2 ? (x > 0 ? -left : left) : left;
  if (n == 1) return x > 0 ? 1 - left : left;
  return x >= 0 ? x + left : left;  // keeps the sign of a zero
}

// The n-th derivative of x g(x), given those of g.
template <class V>
TORCHNNX_INLINE V times_x(int n, V x, const V* g) {
  return n == 0 ? x * g[0] : multiply_add(x, g[n], all<V>(n) * g[n - 1]);
}

struct Relu : Masking {
  static constexpr char kName[] = "relu";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    return n == 0 ? at_least(x, V{}) : x <= 0 ? V{} : identity(n, x);
  }
};

struct LeakyRelu : Learning {
  static constexpr char kName[] = "leaky_relu";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return n > 1 ? V{} : x > 0 ? identity(n, x) : identity(n, x) * p.first;
  }
  template <class V>
  static TORCHNNX_INLINE V by_parameter(int k, int n, V x, Parameters<V>) {
    return k > 1 ? V{} : x > 0 ? V{} : identity(n, x);
  }
};

struct Hardtanh : Masking {
  static constexpr char kName[] = "hardtanh";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    if (n == 0) return at_most(at_least(x, p.first), p.second);
    return ((x <= p.first) | (x >= p.second)) ? V{} : identity(n, x);
  }
};

struct Relu6 : Masking {
  static constexpr char kName[] = "relu6";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    return Hardtanh::derivative(n, x, {V{}, all<V>(6)});
  }
};

struct Softshrink : Masking {
  static constexpr char kName[] = "softshrink";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return magnitude(x) <= p.first ? V{} : identity(n, x - times_sign(p.first, x));
  }
};

struct Trelu : Masking {
  static constexpr char kName[] = "trelu";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return x <= p.first ? V{} : identity(n, x);
  }
};

struct Hardsigmoid : Masking {
  static constexpr char kName[] = "hardsigmoid";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    if (n == 0) return Relu6::derivative(0, x + 3, p) / 6;
    return magnitude(x) < 3 ? identity(n, x) / 6 : V{};
  }
};

struct Hardswish : Masking {
  static constexpr char kName[] = "hardswish";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V inner = n == 0             ? x * ((x + 3) / 6)
                    : n == 1           ? (x + all<V>(1.5)) / 3
                    : magnitude(x) < 3 ? all<V>(n == 2 ? 1.0 / 3 : 0)
                                       : V{};
    return x <= -3 ? V{} : x >= 3 ? identity(n, x) : inner;
  }
};

// At zero itself, stock has the slope of the left piece and the curvature of the right one.
template <class V>
TORCHNNX_INLINE V joined(int n, V x, V left, V right) {
  return n == 1 ? (x > 0 ? right : left) : (x >= 0 ? right : left);
}

struct Elu : Learning {
  static constexpr char kName[] = "elu";
  template <class V>
  static TORCHNNX_INLINE V left(int n, V x, V alpha) {
    const Exponential<V> exp = exponential(left_of_zero(x));
    return alpha * (n == 0 ? exp.minus_one() : exp.value());
  }
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return joined(n, x, left(n, x, p.first), identity(n, x));
  }
  template <class V>
  static TORCHNNX_INLINE V by_parameter(int k, int n, V x, Parameters<V>) {
    return k > 1 ? V{} : joined(n, x, left(n, x, all<V>(1)), V{});
  }
};

struct Selu : Definition {
  static constexpr char kName[] = "selu";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    constexpr double kScale = 1.0507009873554805, kScaledAlpha = 1.7580993408473768;
    const V right = all<V>(kScale) * identity(n, x);
    return joined(n, x, Elu::left(n, x, all<V>(kScaledAlpha)), right);
  }
};

struct Celu : Learning {
  static constexpr char kName[] = "celu";
  // Of alpha (e^y - 1), where y = x / alpha is positive for a negative alpha.
  template <class V>
  static TORCHNNX_INLINE V left(int k, int n, V x, V alpha) {
    const V y = at_most(at_least(x / alpha, all<V>(-kFar<V>)), all<V>(kFar<V>));
    const Exponential<V> exp = exponential<true>(y);
    if (n == 0 && k == 0) return alpha * (y > 64 ? exp.value() : exp.minus_one());
    if (n == 0 && k == 1) return y > 64 ? exp.times(1 - y) : exp.minus_one() - exp.times(y);
    V previous{}, laguerre = all<V>(1);
    for (int j = 0; j < k; ++j) {
      const V next = -(y + all<V>(2 * j + n - 1)) * laguerre - all<V>(j * (j + n - 2)) * previous;
      previous = laguerre;
      laguerre = next;
    }
    V result = exp.times(laguerre);
    TORCHNNX_UNROLL_ORDERS
    for (int j = 1; j < n + k; ++j) result = result / alpha;
    return result;
  }
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return joined(n, x, left(0, n, x, p.first), identity(n, x));
  }
  template <class V>
  static TORCHNNX_INLINE V by_parameter(int k, int n, V x, Parameters<V> p) {
    return joined(n, x, left(k, n, x, p.first), V{});
  }
};

struct Sigmoid : Definition {
  static constexpr char kName[] = "sigmoid";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    return logistic(n, x);
  }
};

struct Logsigmoid : Definition {
  static constexpr char kName[] = "logsigmoid";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    if (n > 0) return n == 1 ? logistic(0, -x) : -logistic(n - 1, x);
    return at_most(x, V{}) - softplus_excess(x);
  }
};

// The parameters are beta, and the value of beta x beyond which the function is x.
struct Softplus : Definition {
  static constexpr char kName[] = "softplus";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    const V z = x * p.first;
    const V smooth = n > 0 ? logistic(n - 1, z) * power(p.first, n - 1)
                           : (z > 0 ? x : V{}) + softplus_excess(z) / p.first;
    return z > p.second ? identity(n, x) : smooth;
  }
};

struct Tanh : Definition {
  static constexpr char kName[] = "tanh";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    return hyperbolic_tangent(n, x);
  }
};

struct Tanhshrink : Definition {
  static constexpr char kName[] = "tanhshrink";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    if (n > 0) return n == 1 ? power(hyperbolic_tangent(0, x), 2) : -hyperbolic_tangent(n, x);
    const V a = magnitude(x);
    return a < 1 ? x * tanh_shortfall_ratio(x) : times_sign(a - 1 + tanh_complement(x), x);
  }
};

struct Lisht : Definition {
  static constexpr char kName[] = "lisht";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V a = magnitude(x), finite = -left_of_zero(x);
    if (n == 0)
      return a < 1 ? multiply_add(-a * a, tanh_shortfall_ratio(a), a * a)
                   : multiply_add(-finite, tanh_complement(a), a);
    if (n == 1)
      return times_sign(multiply_add(finite, hyperbolic_tangent(1, a), hyperbolic_tangent(0, a)),
                        x);
    const V twice = left_of_zero(x + x);
    const Exponential<V> exp = exponential(twice);
    const V left = exp.times(times_x(n, twice, Logistic<V>(n, exp, 1 << n).over_exp));
    return n % 2 ? times_sign(-left, x) : left;
  }
};

struct Logcosh : Definition {
  static constexpr char kName[] = "logcosh";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    if (n > 0) return hyperbolic_tangent(n - 1, x);
    const V a = magnitude(x), square = x * x;
    const V far = a - all<V>(kLn2) + softplus_excess(x + x);
    return a < 1 ? multiply_add(square * square, logcosh_rest(square), square / 2) : far;
  }
};

struct Silu : Definition {
  static constexpr char kName[] = "silu";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V a = left_of_zero(x);
    const Exponential<V> exp = exponential(a);
    if (n == 0) return (x >= 0 ? x : exp.times(a)) / (exp.value() + 1);
    return reflected(n, x, exp.times(times_x(n, a, Logistic<V>(n, exp).over_exp)));
  }
};

struct Mish : Definition {
  static constexpr char kName[] = "mish";
  // With t = e^-|x|, the gate tanh(softplus(x)) is t (2 + t) / (2 + 2 t + t^2) left of zero, and
  // falls short of 1 by 2 t^2 / (1 + 2 t + 2 t^2) right of it.
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V a = left_of_zero(x), one = all<V>(1), two = all<V>(2);
    const Exponential<V> exp = exponential(a);
    const V t = exp.value(), linear = x > 0 ? t + t : t, constant = x > 0 ? V{} : two;
    const V denominator = multiply_add(linear + 2, t, x > 0 ? one : two);
    if (n == 0) {
      const V whole = x > 0 ? a : exp.times(a);
      const V lost = whole * (multiply_add(linear, t, x > 0 ? V{} : t) / denominator);
      return x >= 0 ? x + lost : whole - lost;
    }
    const V reciprocal = 1 / denominator;
    V gate[kMaxOrder + 1];  // its derivatives over t, by Leibniz's rule on gate * denominator
    TORCHNNX_UNROLL_ORDERS
    for (int m = 0; m <= n; ++m) {
      V rest = linear * all<V>(1 << m);
      int binomial = 1;
      TORCHNNX_UNROLL_ORDERS
      for (int j = 1; j <= m; ++j) {
        binomial = binomial * (m - j + 1) / j;
        const V slope = multiply_add(linear, all<V>(1 << j), two) * t;
        rest = multiply_add(slope * all<V>(-binomial), gate[m - j], rest);
      }
      gate[m] = (rest + constant) * reciprocal;
    }
    return reflected(n, x, exp.times(times_x(n, a, gate)));
  }
};

struct Gelu : Definition {
  static constexpr char kName[] = "gelu";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V a = left_of_zero(x, is_single<V> ? 16 : 42), half = a * all<V>(-0.5);
    const V exponent = a * half, density = all<V>(0.3989422804014327);
    const Exponential<V> exp = exponential(exponent, product_error(a, half, exponent));
    if (n < 2) {
      const V exp_over_cdf = multiply_add(-a, inverse_mills_slope((a + 3) / (a - 3)), all<V>(2));
      const V left = n == 0 ? exp.times(a) / exp_over_cdf
                            : exp.times(multiply_add(a, density, 1 / exp_over_cdf));
      return reflected(n, x, left);
    }
    V before{}, previous{}, hermite = all<V>(1);  // the Gaussian's derivatives over itself
    TORCHNNX_UNROLL_ORDERS
    for (int m = 0; m < n; ++m) {
      const V next = m == 0 ? -a : multiply_add(-a, hermite, all<V>(-m) * previous);
      before = previous;
      previous = hermite;
      hermite = next;
    }
    return reflected(n, x, exp.times((before - hermite) * density));
  }
};

// x times the logistic function of u = c1 x + c3 x^3.
struct GeluTanh : Definition {
  static constexpr char kName[] = "gelu_tanh";
  // c1 = sqrt(8 / pi) and c3 = 0.044715 c1, each with what a double loses of it.
  static constexpr double kC1 = 0x1.9884533d43651p0, kC1Low = -0x1.cbc0d30ebfd15p-54;
  static constexpr double kC3 = 0x1.2444f2a4d8b4bp-4, kC3Low = -0x1.6c843a29d1c7p-61;

  // e^u magnifies the error of u, which is therefore carried in two parts.
  template <class V>
  static TORCHNNX_INLINE Exponential<V> exp_of_cubic(V a) {
    const V c1 = all<V>(kC1), c3 = all<V>(kC3);
    const V square = a * a, term = c3 * square, slope = c1 + term, u = a * slope;
    V low = sum_error(c1, term, slope) + product_error(c3, square, term);
    low = multiply_add(c3, product_error(a, a, square), low);
    low = multiply_add(rounding_loss<V>(kC3) + all<V>(kC3Low), square, low);
    low = low + (rounding_loss<V>(kC1) + all<V>(kC1Low));
    return exponential(u, multiply_add(a, low, product_error(a, slope, u)));
  }

  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V a = left_of_zero(x, is_single<V> ? 11.5 : 22.75);
    const Exponential<V> exp = exp_of_cubic(a);
    if (n == 0) return (x >= 0 ? x : exp.times(a)) / (exp.value() + 1);
    const Logistic<V> outer(n, exp);
    const V u1 = multiply_add(a * a, all<V>(3 * kC3), all<V>(kC1)), u2 = a * all<V>(6 * kC3);
    V gate[kMaxOrder + 1];  // the derivatives of outer's k-th, from those of its (k + 1)-th
    TORCHNNX_UNROLL_ORDERS
    for (int k = n; k >= 0; --k) {
      TORCHNNX_UNROLL_ORDERS
      for (int m = n - k; m > 0; --m) {
        V sum = u1 * gate[m - 1];
        if (m > 1) sum = multiply_add(u2 * all<V>(m - 1), gate[m - 2], sum);
        if (m > 2) sum = multiply_add(all<V>(3 * kC3 * (m - 1) * (m - 2)), gate[m - 3], sum);
        gate[m] = sum;
      }
      gate[0] = outer.over_exp[k];
    }
    return reflected(n, x, exp.times(times_x(n, a, gate)));
  }
};

struct Softsign : Definition {
  static constexpr char kName[] = "softsign";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    const V a = magnitude(x), finite = at_most(a, all<V>(0x1p60));
    if (n == 0) return times_sign(finite / (finite + 1), x);
    const V reciprocal = 1 / (a + 1), step = x == 0 ? V{} : times_sign(-reciprocal, x);
    V result = reciprocal;
    TORCHNNX_UNROLL_ORDERS
    for (int m = 2; m <= n; ++m) result = result * all<V>(m) * step;
    return result * reciprocal;
  }
};

struct Sin : Definition {
  static constexpr char kName[] = "sin";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V>) {
    return sine(n, x);
  }
};

// The slopes of tanh and sigmoid are quadratic in their result y. These are the derivatives of such
// a slope by y, from the first one on, taken from x: near y = 1/2, sigmoid's 1 - 2 y would cancel.
struct QuadraticBend : Definition {
  static constexpr char kName[] = "quadratic_bend";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return n == 0 ? p.first * hyperbolic_tangent(0, p.second * x) : all<V>(n == 1 ? -2 : 0);
  }
};

// The same for elu and its kin, whose slope is linear in the result left of zero.
struct LinearBend : Definition {
  static constexpr char kName[] = "linear_bend";
  template <class V>
  static TORCHNNX_INLINE V derivative(int n, V x, Parameters<V> p) {
    return n > 0 ? V{} : x < 0 ? p.first : V{};
  }
};

template <class... Definitions>
struct List {};

// A position in this list is an Activation::index.
using Activations =
    List<Relu, LeakyRelu, Hardtanh, Relu6, Softshrink, Trelu, Hardsigmoid, Hardswish, Elu, Selu,
         Celu, Sigmoid, Logsigmoid, Softplus, Tanh, Tanhshrink, Lisht, Logcosh, Silu, Mish, Gelu,
         GeluTanh, Softsign, Sin, QuadraticBend, LinearBend>;

}  // namespace torchnnx::maths
