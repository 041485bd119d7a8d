// Three consecutive derivatives of an activation in one loop, where they share their exponential.
#pragma once

#include "core/activation.h"
#include "cpu/common/tuning.h"

namespace torchnnx::TORCHNNX_ISA {

template <class T>
constexpr int64_t kBlock = tuning::laplacian::kBlockBytes / sizeof(T);

// The n-th result goes to `results + n * kBlock`. `count` is rounded up to whole vectors.
template <class T>
using ThreeDerivatives = void (*)(const Activation&, const T* x, T* results, int64_t count);

// T is float or double, and `first_order` 0 or 1.
template <class T>
ThreeDerivatives<T> three_derivatives(const Activation& activation, int first_order);

}  // namespace torchnnx::TORCHNNX_ISA
