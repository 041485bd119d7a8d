// The contract of attention: dropout(softmax(scale * query keyᵀ + mask)) value, and its
// derivatives.
//
// Everything is float32 or float64, with any strides, and nothing is empty. A row whose scores are
// all -inf has weights of 0. The order of every sum depends on the shapes alone.
#pragma once

#include <vector>

#include "core/dtype.h"
#include "core/family.h"

namespace torchnnx {

// (*batch, rows, columns), or absent if `data` is null. Each batch size divides the result's, so
// that neighbours share a matrix. A mask may have one row, or one column, for all.
struct Matrices {
  void* data = nullptr;
  std::vector<int64_t> batch, batch_strides;
  int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 0;

  explicit operator bool() const { return data != nullptr; }
};

enum AttentionOperand { kQuery, kKey, kValue, kMask, kAttentionOperands };

// `result` is the value, or its derivative along `direction` if `has_direction`. `gradient` is that
// of <cotangent, result>. The query has the whole batch. Absent directions are 0, and absent
// results unwanted.
struct Attention {
  DType dtype;
  double scale, dropout;
  bool is_causal, has_direction;
  Matrices point[kAttentionOperands], direction[kAttentionOperands], cotangent;
  Matrices seeds;  // int64, one for each matrix, if there is dropout
  Matrices result, gradient[kAttentionOperands];
};

// Dropout keeps a weight if the upper 24 bits of draw(draw(seed, query), key) reach dropout * 2^24.
// The rounds are those of Chris Wellons's lowbias32 hash.
template <class Words>
TORCHNNX_INLINE Words draw(Words state, Words index) {
  state += index * 0x9e3779b9u;
  state = (state ^ state >> 16) * 0x7feb352du;
  state = (state ^ state >> 15) * 0x846ca68bu;
  return state ^ state >> 16;
}

#define TORCHNNX_ATTENTION_KERNELS(KERNEL, CPU_KERNEL) CPU_KERNEL(attend, const Attention&)
TORCHNNX_DECLARE_FAMILY(attention, TORCHNNX_ATTENTION_KERNELS)

}  // namespace torchnnx
