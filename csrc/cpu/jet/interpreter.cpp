#include "cpu/jet/interpreter.h"

#include <algorithm>

namespace torchnnx::TORCHNNX_ISA {

template <class A>
Interpreter<A>::Interpreter(const JetProgram& program)
    : rows_(program.rows * kRowElements<A>), derivatives_(program.derivatives) {
  const auto place = [](int row) { return static_cast<std::uint32_t>(row * kRowElements<A>); };
  terms_.reserve(program.terms.size());
  for (const JetTerm& term : program.terms)
    terms_.push_back({static_cast<A>(term.weight), place(term.left), place(term.right),
                      place(std::max(term.target, 0)), term.absorbs});
  std::fill_n(rows_.data(), kRowElements<A>, A{1});
}

// Returns whether every sum was a number.
template <class A>
template <bool kAbsorbs>
bool Interpreter<A>::add_terms() const {
  using V = Vec<A>;
  A* const rows = rows_.data();
  V sums[kRowVectors] = {}, everything{};
  for (const Term *term = terms_.data(), *const end = term + terms_.size(); term != end; ++term) {
    const V weight = splat<V>(term->weight);
    const A *lefts = rows + term->left, *rights = rows + term->right;
    asm("" : "+r"(lefts), "+r"(rights));  // an indexed address would cost a step more per load
    for_each_row_vector([&](int j) __attribute__((always_inline)) {
      V left = weight * load(lefts + j * kLanes<A>), right = load(rights + j * kLanes<A>);
      if constexpr (kAbsorbs) absorb(term->absorbs, left, right);
      sums[j] = fma(left, right, sums[j]);
    });
    if (term->target == 0) continue;
    A* const target = rows + term->target;
    everything += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for_each_row_vector([&](int j) __attribute__((always_inline)) {
      store(target + j * kLanes<A>, std::exchange(sums[j], V{}));
    });
  }
  static_assert(kRowVectors == 4);
  const auto nans = bit_cast<Vec<std::uint64_t>>(everything != everything);
  std::uint64_t any = 0;
  TORCHNNX_UNROLL
  for (int i = 0; i < kLanes<std::uint64_t>; ++i) any |= nans[i];
  return any == 0;
}

template <class A>
void Interpreter<A>::run() const {
  if (fill_derivatives_) fill_derivatives_(activation_, rows_.data());
  // Absorbing changes nothing but NaNs, so it can wait until there is one.
  if (!add_terms<false>()) add_terms<true>();
}

template class Interpreter<float>;
template class Interpreter<double>;

}  // namespace torchnnx::TORCHNNX_ISA
