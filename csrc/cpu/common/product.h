// The register-blocked product that convolutions and dense layers reduce to:
//
//   result[row][column] = start + sum over k of  table[rows[row] + depth[k]] * panel[k][column]
//
// The two offset lists turn `table` into an im2col matrix that is never written out. Each sum is
// one chain of multiply-adds in the order of k, so its bits do not depend on the blocking, on
// the vector width, or on which of the forms below computes it.
#pragma once

#include "cpu/common/blocks.h"
#include "cpu/common/multiply_add.h"
#include "cpu/common/tuning.h"
#include "cpu/lookahead.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA {

using tuning::product::kShortChain;
using tuning::product::kShortSum;

enum class Form {
  scalar_by_vector,  // a GEMM: the lanes are the panel's
  vector_by_scalar,  // the lanes are the table's
  vector_by_vector,  // lane by lane
  depthwise,         // lane by lane, and each column has its own vector of the table
  pairs,             // the GEMM, on words that each hold two bfloat16 terms
};

constexpr int most_columns(Form form) {
  return kRegisters > 16 ? 4 : form == Form::depthwise ? 2 : form == Form::scalar_by_vector ? 3 : 4;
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
  bool short_chains = false;  // a more accurate order, for scalar_by_vector: see kShortChain

  const A* panel;
  int64_t panel_step, panel_column_step;
  int columns;  // in vectors, unless the panel holds scalars; only depthwise has any number

  A* result;
  const int64_t* result_rows;
  int64_t result_column_step;  // for a panel of scalars; vectors follow each other
  const A* start;  // one value per column, shaped like the panel's; null adds to the result

  Lookahead* lookahead = nullptr;
};

template <class A>
constexpr A kZeros[4 * kLanes<A>] = {};  // a start for any form but depthwise

template <class A>
void multiply(Form form, const Product<A>& product);

template <bool Broadcast, class A>
TORCHNNX_INLINE Vec<A> operand(const A* from) {
  if constexpr (Broadcast)
    return splat<Vec<A>>(*from);
  else
    return load(from);
}

// Stops the compiler from loading a vector once per use, or all of them at once and spilling.
template <class V>
TORCHNNX_INLINE V in_register(V value) {
#if defined(__AVX512F__) || (defined(__AVX2__) && TORCHNNX_VECTOR_BYTES == 32)
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace torchnnx::TORCHNNX_ISA
