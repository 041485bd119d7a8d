// Matrix products with a side too short for the GEMM's panels, which it would mostly pad or pack.
#pragma once

#include "core/context.h"
#include "core/view.h"

namespace torchnnx::TORCHNNX_ISA {

struct Matrix {
  const View& tensor;
  int64_t rows, columns, row_stride, column_stride;

  static Matrix of(const View& tensor) {
    return {tensor, tensor.size[0], tensor.size[1], tensor.stride[0], tensor.stride[1]};
  }
  Matrix transposed() const { return {tensor, columns, rows, column_stride, row_stride}; }
  int64_t at(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
};

// result = bias + left @ right, with an optional (1, columns) bias; or false if it is not thin.
// Each sum adds up chains of `chain` terms in turn, so it has the bits that the GEMM would give.
template <class A>
bool multiply_thin(const Context& context, const Matrix& left, const Matrix& right,
                   const View& bias, int64_t chain, const Matrix& result);

}  // namespace torchnnx::TORCHNNX_ISA
