// A run is some taps down a column of the window, each of which reads what the one before it reads
// one result further down. One load then serves all of them. next_row(i) is asked for each in
// order.
#pragma once

#include "cpu/common/product.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

template <class A>
struct Rows {
  const A* from;
  int64_t step;

  TORCHNNX_INLINE Vec<A> operator()(int) {
    const Vec<A> value = in_register(load(from));
    from += step;
    asm("" : "+r"(from));  // one moving pointer, in place of an offset per row on the stack
    return value;
  }
};

// Adds the run's products to a column of results.
template <int Length, bool ScalarPanel, class A, int Height, class NextRow>
TORCHNNX_INLINE void add_run(Vec<A> (&sums)[Height], NextRow next_row, const A* panel,
                             int64_t panel_step) {
  Vec<A> weights[Length];
  TORCHNNX_UNROLL
  for (int t = 0; t < Length; ++t) weights[t] = operand<ScalarPanel>(panel + t * panel_step);
  TORCHNNX_UNROLL
  for (int i = 0; i < Height + Length - 1; ++i) {
    const Vec<A> value = next_row(i);
    TORCHNNX_UNROLL
    for (int t = 0; t < Length; ++t)
      if (i - t >= 0 && i - t < Height) sums[i - t] = fma(value, weights[t], sums[i - t]);
  }
}

// Its transpose: adds the products with a column of the panel to each tap's row of the result.
template <int Length, class A, int Height, class NextRow>
TORCHNNX_INLINE void sum_run(const Vec<A> (&panel)[Height], NextRow next_row, A* result,
                             const int64_t* result_rows) {
  Vec<A> sums[Length] = {};
  TORCHNNX_UNROLL
  for (int i = 0; i < Height + Length - 1; ++i) {
    const Vec<A> value = next_row(i);
    TORCHNNX_UNROLL
    for (int t = 0; t < Length; ++t)
      if (i - t >= 0 && i - t < Height) sums[t] = fma(value, panel[i - t], sums[t]);
  }
  TORCHNNX_UNROLL
  for (int t = 0; t < Length; ++t)
    store(result + result_rows[t], sums[t] + load(result + result_rows[t]));
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
