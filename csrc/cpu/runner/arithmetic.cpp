// A loop for each of the interpreter's opcodes.
#include <limits>

#include "core/activation/elementary.h"
#include "cpu/runner/loops.h"
#include "cpu/vector_maths.h"

namespace torchnnx::TORCHNNX_ISA::runner {
namespace {

using maths::all;

// From this on, every number is whole.
template <class V>
constexpr double kWhole = maths::is_single<V> ? 0x1p23 : 0x1p52;

template <class V>
TORCHNNX_INLINE maths::Exponential<V> exponential(V x) {
  const V far = all<V>(maths::kFar<V>);
  return maths::exponential<true>(maths::at_most(maths::at_least(x, -far), far));
}

// x is 2^e (1 + t) with 1 + t between sqrt(1/2) and sqrt(2), and log(1 + t) is 2 atanh(u).
template <class V>
TORCHNNX_INLINE V logarithm(V x) {
  using Bits = maths::Bits<V>;
  using Limits = std::numeric_limits<Lane<V>>;
  constexpr int kFraction = maths::kFractionBits<V>;
  const auto is_subnormal = x < Limits::min();
  const Bits lowest = bit_cast<Bits>(all<V>(0.7071067811865476)), one = bit_cast<Bits>(all<V>(1));
  const Bits bits = bit_cast<Bits>(is_subnormal ? x * all<V>(kWhole<V>) : x) + (one - lowest);
  const Bits field = bits >> kFraction;
  const V bias = all<V>(kWhole<V> + Limits::max_exponent - 1);
  const V e = bit_cast<V>(field | bit_cast<Bits>(all<V>(kWhole<V>))) - bias -
              (is_subnormal ? all<V>(kFraction) : V{});
  const V t = bit_cast<V>(bits - (field << kFraction) + lowest) - 1, u = t / (t + 2);
  const V rest = fma(u, fma(u * u, maths::atanh_rest(u * u), -t), t);
  const V usual = fma(e, all<V>(maths::kLn2), rest), infinity = splat<V>(Limits::infinity());
  const V unusual = x == 0 ? -infinity : x < 0 ? splat<V>(Limits::quiet_NaN()) : x;
  return ((x > 0) & (x < infinity)) ? usual : unusual;
}

// Near zero by its Taylor series, and elsewhere as 1 - 2 Phi(-a) with a = sqrt(2) |x|.
template <class V>
TORCHNNX_INLINE V error_function(V x) {
  const V size = maths::at_most(maths::magnitude(x), all<V>(7)), square = size * size;
  V series{};
  TORCHNNX_UNROLL
  for (int n = maths::is_single<V> ? 9 : 16; n > 0; --n)
    series = (series + all<V>(1.0 / (2 * n + 1))) * (square * all<V>(-1.0 / n));
  const V a = size * all<V>(1.4142135623730951), slope = all<V>(1.1283791670955126);
  const V ratio = fma(a, maths::inverse_mills_slope((a - 3) / (a + 3)), all<V>(2));
  const V far = maths::times_sign(1 - 2 * exponential(-square).value() / ratio, x);
  return maths::magnitude(x) >= all<V>(0.75) ? far : x * fma(series, slope, slope);
}

template <Opcode kOpcode, class V>
TORCHNNX_INLINE V compute(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
  [[maybe_unused]] const V one = splat<V>(1), zero{};
  if constexpr (kOpcode == Opcode::add) return a + b;
  if constexpr (kOpcode == Opcode::subtract) return a - b;
  if constexpr (kOpcode == Opcode::multiply) return a * b;
  if constexpr (kOpcode == Opcode::negate) return -a;
  if constexpr (kOpcode == Opcode::maximum) return ((a >= b) | (a != a)) ? a : b;
  if constexpr (kOpcode == Opcode::minimum) return ((a <= b) | (a != a)) ? a : b;
  if constexpr (kOpcode == Opcode::less) return a < b ? one : zero;
  if constexpr (kOpcode == Opcode::less_equal) return a <= b ? one : zero;
  if constexpr (kOpcode == Opcode::equal) return a == b ? one : zero;
  if constexpr (kOpcode == Opcode::not_equal) return a != b ? one : zero;
  if constexpr (kOpcode == Opcode::select) return a != 0 ? b : c;
  if constexpr (kOpcode == Opcode::bit_and) return a & b;
  if constexpr (kOpcode == Opcode::bit_or) return a | b;
  if constexpr (kOpcode == Opcode::bit_xor) return a ^ b;
  if constexpr (kOpcode == Opcode::divide) return a / b;
  if constexpr (kOpcode == Opcode::sqrt) return maths::square_root(a);
  if constexpr (kOpcode == Opcode::exp) return exponential(a).value();
  if constexpr (kOpcode == Opcode::erf) return error_function(a);
  if constexpr (kOpcode == Opcode::log) return logarithm(a);
  if constexpr (kOpcode == Opcode::floor_divide) {
    const V sign = a >> 63;  // the complement of a negative number is not negative
    return ((a ^ sign) / (b > 0 ? b : one)) ^ sign;
  }
  if constexpr (kOpcode == Opcode::abs) {
    if constexpr (std::is_integral_v<Lane<V>>)
      return a >> 63 ? -a : a;
    else
      return maths::magnitude(a);
  }
  if constexpr (kOpcode == Opcode::expm1) {
    const maths::Exponential<V> exp = exponential(a);
    return a > 64 ? exp.value() : a == 0 ? a : exp.minus_one();
  }
  if constexpr (kOpcode == Opcode::log1p) {
    const V sum = a + 1, lost = (a - (sum - 1)) / sum;  // NaN at -1 and at infinity
    return sum == 1 ? a : logarithm(sum) + (lost == lost ? lost : zero);
  }
  if constexpr (kOpcode == Opcode::round) {
    const V size = maths::magnitude(a), whole = all<V>(kWhole<V>);
    return size < whole ? maths::times_sign(size + whole - whole, a) : a;
  }
}

// The last vector overlaps the one before it.
template <Opcode kOpcode, class A>
void loop(void* to, const void* a, const void* b, const void* c, int64_t count) {
  const auto step = [&](int64_t i) TORCHNNX_INLINED {
    const auto at = [i](const void* row) { return load(static_cast<const A*>(row) + i); };
    store(static_cast<A*>(to) + i, compute<kOpcode>(at(a), at(b), at(c)));
  };
  constexpr int64_t L = kLanes<A>;
  int64_t i = 0;
  if constexpr (kOpcode < Opcode::sqrt && std::is_floating_point_v<A>)
    for (; i + 4 * L <= count; i += 4 * L) step(i), step(i + L), step(i + 2 * L), step(i + 3 * L);
  for (; i < count; i += L) step(std::min(i, count - L));
}

template <Opcode kOpcode>
Loop loop_of(DType type) {
  constexpr bool kOnBits = kOpcode >= Opcode::bit_and && kOpcode <= Opcode::bit_xor;
  constexpr bool kIsSigned = (kOpcode >= Opcode::maximum && kOpcode <= Opcode::less_equal) ||
                             kOpcode == Opcode::floor_divide;
  if constexpr (kOpcode >= Opcode::add && kOpcode < Opcode::jet_sum) {
    if constexpr (!kOnBits) {
      if (type == DType::float32) return loop<kOpcode, float>;
      if (type == DType::float64) return loop<kOpcode, double>;
    }
    // Unsigned arithmetic wraps around.
    using Integer = std::conditional_t<kIsSigned, int64_t, std::uint64_t>;
    if constexpr (kOpcode < Opcode::divide)
      if (type == DType::int64) return loop<kOpcode, Integer>;
  }
  throw std::invalid_argument("an instruction has no loop for its dtype");
}

}  // namespace

Loop arithmetic_loop(Opcode opcode, DType type) {
#define TORCHNNX_LOOP_OF(name, sources) loop_of<Opcode::name>,
  static constexpr Loop (*kByOpcode[])(DType) = {TORCHNNX_OPCODES(TORCHNNX_LOOP_OF)};
  return kByOpcode[static_cast<int>(opcode)](type);
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
