#include "core/activation/select.h"
#include "cpu/jet/interpreter.h"
#include "cpu/vector_maths.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

template <class F, class A, int... kOrders>
__attribute__((flatten)) void fill(const Activation& activation, A* rows) {
  using V = Vec<A>;
  const maths::Parameters<V> p{splat<V>(activation.first), splat<V>(activation.second)};
#pragma GCC unroll 1
  for (A* at = rows; at < rows + kRowElements<A>; at += kLanes<A>) {
    const V z = load(at + kFirstOperandRow * kRowElements<A>);
    (store(at + (1 + kOrders) * kRowElements<A>, F::derivative(kOrders, z, p)), ...);
  }
}

}  // namespace

template <class A>
FillDerivatives<A> derivatives_of(const Activation& activation, int count) {
  static_assert(kJetDerivatives == 6);
  FillDerivatives<A> chosen = nullptr;
  maths::with_definition(activation, [&](auto definition) {
    using F = decltype(definition);
    chosen = count <= 4 ? fill<F, A, 0, 1, 2, 3> : fill<F, A, 0, 1, 2, 3, 4, 5>;
  });
  return chosen;
}

template FillDerivatives<float> derivatives_of(const Activation&, int);
template FillDerivatives<double> derivatives_of(const Activation&, int);

}  // namespace torchnnx::TORCHNNX_ISA
