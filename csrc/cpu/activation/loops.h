// The vector loop behind an Activator, compiled once per activation, order and precision.
#pragma once

#include <algorithm>

#include "core/activation/select.h"
#include "cpu/activation/activator.h"
#include "cpu/streaming.h"
#include "cpu/vector_maths.h"

namespace torchnnx::TORCHNNX_ISA {

// In place of a constant order: the loop reads its orders from the Activator.
constexpr int kAnyOrder = -1, kByParameter = -2;

template <class T>
using Loop = void (*)(const Activator<T>&, const Run<T>&, int64_t count);

// The vectors of one step. Taking several shares the tests for absent operands, and gives the
// processor independent work while it waits on each polynomial. The last step may repeat a vector.
template <class T, int kVectors>
struct Step {
  static constexpr int kWidth = kLanes<Accumulator<T>>;
  int64_t at[kVectors];

  TORCHNNX_INLINE Step(int64_t begin, int64_t count) {
    each([&](int j) { at[j] = std::min<int64_t>(begin + j * kWidth, count - kWidth); });
  }

  template <class Body>
  TORCHNNX_INLINE void each(Body body) const {
    TORCHNNX_UNROLL
    for (int j = 0; j < kVectors; ++j) body(j);
  }

  TORCHNNX_INLINE void prefetch(const T* operand) const {
    TORCHNNX_UNROLL
    for (int offset = 0; offset < kVectors * kWidth * int{sizeof(T)}; offset += cpu::kCacheLine)
      TORCHNNX_ISA::prefetch(operand + at[0], tuning::activation::kBytesAhead + offset);
  }
};

template <class F, int kOrder, class T>
__attribute__((flatten)) void loop(const Activator<T>& activator, const Run<T>& operands,
                                   int64_t count) {
  using V = Vec<Accumulator<T>>;
  constexpr int kVectors = kOrder == kByParameter ? 2 : kOrder >= 0 && kOrder <= 2 ? 4 : 1;
  const Run<T> run = operands;
  const int order = kOrder >= 0 ? kOrder : activator.order;
  const V first = splat<V>(activator.first), second = splat<V>(activator.second);
  for (int64_t i = 0; i < count; i += kVectors * kWidth<V>) {
    const Step<T, kVectors> step(i, count);
    V x[kVectors], parameter[kVectors], derivative[kVectors], product[kVectors];
    if (kOrder < 2 || run.multipliers[0]) step.prefetch(run.x);  // a fill with zeros reads no x
    step.each([&](int j) { x[j] = load(run.x + step.at[j]), parameter[j] = first; });
    if (run.bias) step.each([&](int j) { x[j] += load(run.bias + step.at[j]); });
    if (F::kLearns && run.parameter)
      step.each([&](int j) { parameter[j] = load(run.parameter + step.at[j]); });
    TORCHNNX_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const maths::Parameters<V> p{parameter[j], second};
      if constexpr (kOrder == kByParameter)
        derivative[j] = F::by_parameter(activator.parameter_order, order, x[j], p);
      else
        derivative[j] = F::derivative(order, x[j], p);
      product[j] = derivative[j];
    }
    for (int m = 0; m < kMultipliers && operands.multipliers[m]; ++m) {
      const T* multiplier = operands.multipliers[m];
      step.prefetch(multiplier);
      step.each([&](int j) { product[j] *= load(multiplier + step.at[j]); });
    }
    step.each([&](int j) { product[j] = maths::masked<F>(order, derivative[j], product[j]); });
    if (run.streams)
      step.each([&](int j) { stream(run.result + step.at[j], product[j]); });
    else
      step.each([&](int j) { store(run.result + step.at[j], product[j]); });
  }
}

Loop<double> any_order_loop(const Activation& activation);

template <class T>
Activator<T>::Activator(const Activation& activation, int order, int parameter_order)
    : first(static_cast<A>(activation.first)),
      second(static_cast<A>(activation.second)),
      order(order),
      parameter_order(parameter_order),
      vectors_(nullptr) {
  maths::with_definition(activation, [&](auto definition) {
    using F = decltype(definition);
    const auto choose = [&](auto fused) { vectors_ = loop<F, fused.value, T>; };
    if constexpr (is_half_type<T>) {
      if constexpr (F::kMasks || std::is_same_v<F, maths::LeakyRelu>)
        if (parameter_order == 0) maths::with_fused_order<3>(order, choose);
    } else if (parameter_order == 0) {
      maths::with_fused_order(order, choose);
    } else if constexpr (F::kLearns) {
      vectors_ = loop<F, kByParameter, T>;
    }
  });
  if constexpr (std::is_same_v<T, double>)
    if (parameter_order == 0 && order > kFusedOrder) vectors_ = any_order_loop(activation);
  if (!vectors_ && !is_half_type<T>)
    throw std::invalid_argument("the activation has no kernel for this derivative");
}

// The same loop on a padded copy, so that a value does not depend on its position.
template <class T>
void Activator<T>::tail(const Run<T>& run, int64_t begin, int64_t count) const {
  T lanes[4 + kMultipliers][kLanes<A>];
  const auto padded = [&](const T* values, int slot) -> const T* {
    if (!values) return nullptr;
    store(lanes[slot], load_first(values + begin, count));
    return lanes[slot];
  };
  Run<T> copy{lanes[0], padded(run.x, 1), padded(run.bias, 2), padded(run.parameter, 3)};
  for (int i = 0; i < kMultipliers; ++i) copy.multipliers[i] = padded(run.multipliers[i], 4 + i);
  vectors_(*this, copy, kLanes<A>);
  memcpy(run.result + begin, lanes[0], count * sizeof(T));
}

}  // namespace torchnnx::TORCHNNX_ISA
