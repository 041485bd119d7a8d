// The activations on the device. The choice among them is a branch that the whole grid takes
// alike, so one kernel serves them all.
#pragma once

#include "core/activation/select.h"
#include "cuda/activation/sine.h"
#include "cuda/pack.h"

namespace torchnnx::cuda {

// An Activation in the precision of the arithmetic.
template <class A>
struct Function {
  int index;
  A first, second;

  explicit Function(const Activation& activation)
      : index(activation.index),
        first(static_cast<A>(activation.first)),
        second(static_cast<A>(activation.second)) {}
};

template <class F>
using OnDevice = std::conditional_t<std::is_same_v<F, maths::Sin>, DeviceSin, F>;

template <class... F, class Body>
TORCHNNX_DEVICE void visit_definition(maths::List<F...>, int index, Body& body) {
  int position = 0;
  static_cast<void>(((position++ == index && (body(OnDevice<F>{}), true)) || ...));
}

// maths::with_definition for device code.
template <class Body>
TORCHNNX_DEVICE void with_definition(int index, Body&& body) {
  visit_definition(maths::Activations{}, index, body);
}

// The function's value. Out of line, so that a kernel holds one copy however often it calls it.
template <class A>
TORCHNNX_OUTLINED A activate(int index, A x, A first, A second) {
  with_definition(index,
                  [&](auto f) { x = f.derivative(0, x, maths::Parameters<A>{first, second}); });
  return x;
}

}  // namespace torchnnx::cuda
