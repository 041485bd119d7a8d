// The product for columns of results: one load of the table serves every tap of a run.
#pragma once

#include "cpu/common/product.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// Makes each row of a product the top of a column of `height` rows. Its depth must fall into runs
// of offsets that are `table_step` apart, as the rows of a column are.
struct Slide {
  const std::uint8_t* runs;  // their lengths
  int64_t height, table_step, result_step;
};
constexpr int kLongestRun = kRegisters > 16 ? 7 : 4;

// For the depthwise form, or vector_by_scalar with one column.
template <class A>
void multiply_sliding(Form form, const Product<A>& product, const Slide& slide);

// Its transpose, for the depthwise form: here the rows fall into runs, each term is the top of a
// column, and the columns of the panel begin at `panel_tops`. It adds to the result.
template <class A>
void sum_sliding(const Product<A>& product, const Slide& slide, const int64_t* panel_tops);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
