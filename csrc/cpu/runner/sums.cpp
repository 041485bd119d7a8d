// Sums of products, which stay in registers from their first term to their last.
#include "cpu/runner/loops.h"

namespace torchnnx::TORCHNNX_ISA::runner {
namespace {

enum class Way { unfused, fused, absorbing };

template <int N, class V>
TORCHNNX_INLINE V total_of(const V* terms) {
  if constexpr (N == 1)
    return *terms;
  else
    return total_of<N / 2>(terms) + total_of<N / 2>(terms + N / 2);
}

// N vectors, from element `at` on. Returns their total, which is a NaN if one of them is.
template <Way kWay, class A, int N>
TORCHNNX_INLINE Vec<A> add_terms(A* to, const Term* terms, int term_count, void* const* values,
                                 int64_t at) {
  using V = Vec<A>;
  constexpr int L = kLanes<A>;
  const auto plus_product = [](V sum, V a, V b) TORCHNNX_INLINED {
    return kWay == Way::unfused ? sum + a * b : fma(a, b, sum);
  };
  V sums[N];
  // Only a negative zero leaves the sign of a zero as it is.
  unroll<N>([&](int j) { sums[j] = splat<V>(kWay == Way::unfused ? -0.0 : 0.0); });
  for (const Term* term = terms; term != terms + term_count; ++term) {
    const V weight = splat<V>(sizeof(A) == 4 ? static_cast<A>(term->single) : term->weight);
    const A* lefts = static_cast<const A*>(values[term->left]) + at;
    asm("" : "+r"(lefts));  // an indexed address would cost a step more per load
    if (term->right == kNoValue) {
      unroll<N>([&](int j) { sums[j] = plus_product(sums[j], weight, load(lefts + j * L)); });
      continue;
    }
    const A* rights = static_cast<const A*>(values[term->right]) + at;
    asm("" : "+r"(rights));
    unroll<N>([&](int j) {
      V left = weight * load(lefts + j * L), right = load(rights + j * L);
      if constexpr (kWay == Way::absorbing) absorb(term->absorbs, left, right);
      sums[j] = plus_product(sums[j], left, right);
    });
  }
  unroll<N>([&](int j) { store(to + at + j * L, sums[j]); });
  // By halves: most sums have a few terms, and one chain of additions would take longer than they.
  return total_of<N>(sums);
}

// The last vectors overlap those before them.
template <Way kWay, class A>
void loop(void* result, const Term* terms, int term_count, void* const* values, int64_t count) {
  constexpr int N = kSumVectors, L = kLanes<A>;
  A* const to = static_cast<A*>(result);
  Vec<A> total{};
  int64_t i = 0;
  if constexpr (kWay != Way::absorbing) {
    for (; i + N * L <= count; i += N * L)
      total += add_terms<kWay, A, N>(to, terms, term_count, values, i);
    for (; count >= N / 2 * L && count - i > L; i += N / 2 * L)
      total +=
          add_terms<kWay, A, N / 2>(to, terms, term_count, values, std::min(i, count - N / 2 * L));
  }
  for (; i < count; i += L)
    total += add_terms<kWay, A, 1>(to, terms, term_count, values, std::min(i, count - L));
  // Absorbing changes nothing but NaNs, so it can wait until there is one.
  if constexpr (kWay == Way::fused)
    if (any(total != total)) loop<Way::absorbing, A>(to, terms, term_count, values, count);
}

}  // namespace

SumLoop sum_loop(DType type, bool is_of_jets) {
  if (type == DType::float64)
    return is_of_jets ? loop<Way::fused, double> : loop<Way::unfused, double>;
  return is_of_jets ? loop<Way::fused, float> : loop<Way::unfused, float>;
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
