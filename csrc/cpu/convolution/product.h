// The register-blocked product that every convolution kernel reduces to:
//
//   result[row][column] = start + sum over k of  table[rows[row] + depth[k]] * panel[k][column]
//
// The two offset lists turn `table` into an im2col matrix that is never written out. Each sum is
// one chain of multiply-adds in the order of k, so its bits do not depend on the blocking, on
// the vector width, or on which of the forms below computes it.
#pragma once

#include "cpu/convolution/plan.h"
#include "cpu/lookahead.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

enum class Form {
  scalar_by_vector,  // a GEMM: the lanes are the panel's
  vector_by_scalar,  // the lanes are the table's
  vector_by_vector,  // lane by lane
  diagonal,          // lane by lane, and each column has its own vector of the table
};

// A more accurate order: chains of kShortChain terms, whose sums are added to each other and, after
// kShortSum terms, to the result.
constexpr int64_t kShortChain = 16, kShortSum = 64;

constexpr int most_columns(Form form) {
  return kRegisters > 16 ? 4 : form == Form::diagonal ? 2 : form == Form::scalar_by_vector ? 3 : 4;
}

// The columns to a panel, out of `total`.
inline int64_t panel_columns(Form form, int64_t total) {
  const int most = most_columns(form);
  // Two columns leave more of the L1 cache; three only spare a last panel of one.
  return even_part(total, most == 3 && total != 3 ? 2 : most);
}

template <class A>
struct Product {
  const A* table;
  const int64_t* rows;
  int64_t row_count;
  const int64_t* depth;
  int64_t depth_count;
  bool short_chains = false;  // for scalar_by_vector

  const A* panel;
  int64_t panel_step, panel_column_step;
  int columns;  // in vectors, unless the panel holds scalars; only a diagonal has any number

  A* result;
  const int64_t* result_rows;
  int64_t result_column_step;  // for a panel of scalars; vectors follow each other
  const A* start;  // one value per column, shaped like the panel's; null adds to the result

  Lookahead* lookahead = nullptr;
};

template <class A>
constexpr A kZeros[4 * kLanes<A>] = {};  // a start for any panel but a diagonal's

template <class A>
void multiply(Form form, const Product<A>& product);

// Makes each row of a product the top of a column of `height` rows. Its depth must fall into runs
// of offsets that are `table_step` apart, as the rows of a column are.
struct Slide {
  const std::uint8_t* runs;  // their lengths
  int64_t height, table_step, result_step;
};
constexpr int kLongestRun = kRegisters > 16 ? 7 : 4;

// For the diagonal form, or vector_by_scalar with one column.
template <class A>
void multiply_sliding(Form form, const Product<A>& product, const Slide& slide);

// Its transpose, for the diagonal form: here the rows fall into runs, each term is the top of a
// column, and the columns of the panel begin at `panel_tops`. It adds to the result.
template <class A>
void sum_sliding(const Product<A>& product, const Slide& slide, const int64_t* panel_tops);

// Calls body(value) with a value from 1 to Most as a constant.
template <int Most, class Body>
TORCHNNX_INLINE void with_constant(int64_t value, Body body) {
  if (Most == 1 || value == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

// Calls body(size, first) on the fewest blocks of nearly equal size, which is a constant.
template <int Most, class Body>
TORCHNNX_INLINE void for_each_block(int64_t total, Body body) {
  const int64_t blocks = ceil_div<int64_t>(total, Most),
                least = blocks > 1 ? total / blocks : total;
  for (int64_t first = 0, left = blocks; left > 0; --left) {
    const int64_t size = least + (total - first > left * least);
    with_constant<Most>(size, [&](auto constant) { body(constant, first); });
    first += size;
  }
}

template <bool Broadcast, class A>
TORCHNNX_INLINE Vec<A> operand(const A* from) {
  if constexpr (Broadcast)
    return splat<Vec<A>>(*from);
  else
    return load(from);
}

// `count` is whole vectors.
template <class A>
void add_to(A* totals, const A* terms, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<A>)
    store(totals + i, load(totals + i) + load(terms + i));
}

// Stops the compiler from loading a vector once per use, or all of them at once and spilling.
template <class V>
TORCHNNX_INLINE V in_register(V value) {
#if defined(__AVX512F__) || (defined(__AVX2__) && TORCHNNX_VECTOR_BYTES == 32)
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
