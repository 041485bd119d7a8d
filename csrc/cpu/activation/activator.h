// An activation's derivative of one order, applied to values that lie next to each other.
#pragma once

#include "core/activation.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA {

// The operands of Pointwise, `count` consecutive values each. All but the first two may be null.
template <class T>
struct Run {
  T* result;  // may be x
  const T* x;
  const T* bias = nullptr;
  const T* parameter = nullptr;
  const T* multipliers[kMultipliers] = {};
  bool streams = false;  // write past the caches; the result must be aligned to a vector
};

// Only double has the orders above kFusedOrder. A half type has only the cheapest derivatives,
// where widening a block beforehand would cost as much as they do. It is cheap to copy.
template <class T>
class Activator {
 public:
  using A = Accumulator<T>;

  explicit Activator(const Activation& activation, int order = 0, int parameter_order = 0);

  // Whether a half type has this derivative.
  explicit operator bool() const { return vectors_; }

  // Any count will do, but a multiple of kLanes<A> is the fastest.
  void operator()(const Run<T>& run, int64_t count) const {
    const int64_t whole = count / kLanes<A> * kLanes<A>;
    if (whole > 0) vectors_(*this, run, whole);
    if (whole < count) tail(run, whole, count - whole);
  }

  A first, second;  // set `first` for a run whose parameter is one number
  int order, parameter_order;

 private:
  void tail(const Run<T>& run, int64_t begin, int64_t count) const;

  void (*vectors_)(const Activator&, const Run<T>&, int64_t count);
};

extern template class Activator<Half>;
extern template class Activator<BFloat16>;
extern template class Activator<float>;
extern template class Activator<double>;

}  // namespace torchnnx::TORCHNNX_ISA
