// The loops that the elementwise interpreter is made of. Its values are rows of float64, float32 or
// int64.
#pragma once

#include "core/runner.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::runner {

// The type in which a dtype's values are held.
constexpr DType row_type(DType dtype) {
  if (dtype == DType::float64) return dtype;
  return dtype <= DType::boolean ? DType::float32 : DType::int64;
}

// `count` is at least kLeastCount, and `to` is none of the sources.
using Loop = void (*)(void* to, const void* a, const void* b, const void* c, int64_t count);
constexpr int64_t kLeastCount = kLanes<float>;

// These throw if there is no such loop.
Loop arithmetic_loop(Opcode opcode, DType type);
Loop converting_loop(DType from, DType to);  // between two types of row
Loop rounding_loop(DType dtype);             // to a dtype that is narrower than its rows

// Copies a plane between a tensor, which has these strides, and consecutive values of a row.
struct Plane {
  int64_t rows, columns, row_stride, column_stride;
};
using Move = void (*)(void* tensor, void* row, const Plane& plane);
Move reading_move(DType dtype);
Move writing_move(DType dtype);

}  // namespace torchnnx::TORCHNNX_ISA::runner
