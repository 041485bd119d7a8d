// Runs a jet's program on a few vectors of elements at a time.
#pragma once

#include "core/jet.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA {

// Enough to hide the latency of a sum and the cost of reading a term, and few enough for the rows
// to stay in the L1 cache.
constexpr int kRowVectors = 4;
template <class A>
constexpr int64_t kRowElements = kRowVectors * kLanes<A>;

template <class Body>
TORCHNNX_INLINE void for_each_row_vector(Body body) {
  TORCHNNX_UNROLL
  for (int j = 0; j < kRowVectors; ++j) body(j);
}

// Fills the derivatives' rows. In one loop, they share their exponential.
template <class A>
using FillDerivatives = void (*)(const Activation&, A* rows);
template <class A>
FillDerivatives<A> derivatives_of(const Activation& activation, int count);

// A is float or double. Fill the operands' rows, `run`, and read the results' rows.
template <class A>
class Interpreter {
 public:
  explicit Interpreter(const JetProgram& program);

  void use(const Activation& activation) {
    activation_ = activation;
    fill_derivatives_ = derivatives_ ? derivatives_of<A>(activation, derivatives_) : nullptr;
  }
  // Counted from the first operand's first channel.
  A* row(int64_t index) const {
    return rows_.data() + (kFirstOperandRow + index) * kRowElements<A>;
  }
  void run() const;

 private:
  struct Term {
    A weight;
    std::uint32_t left, right,
        target;  // in elements. No target is 0, since nothing writes the one.
    int absorbs;
  };

  template <bool kAbsorbs>
  bool add_terms() const;

  std::vector<Term> terms_;
  cpu::Scratch<A> rows_;
  int derivatives_;
  Activation activation_;
  FillDerivatives<A> fill_derivatives_ = nullptr;
};

}  // namespace torchnnx::TORCHNNX_ISA
