// Lists of offsets, through which a product reads and writes any box of an array.
#pragma once

#include <array>
#include <vector>

#include "core/view.h"

namespace torchnnx::TORCHNNX_ISA {

// Sample, depth, height and width.
using Point = std::array<int64_t, 1 + kAxes>;

inline int64_t volume(const Point& point) { return point[0] * point[1] * point[2] * point[3]; }
inline int64_t dot(const Point& a, const Point& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}
// The strides of a dense array whose innermost step is `unit`.
inline Point dense_strides(const Point& size, int64_t unit) {
  return {unit * size[3] * size[2] * size[1], unit * size[3] * size[2], unit * size[3], unit};
}

// Appends origin + dot(point, strides) for every point of a box.
void append_offsets(std::vector<int64_t>& offsets, int64_t origin, const Point& size,
                    const Point& strides);

// Room for `count` elements that makes consecutive rows fall into different cache sets.
template <class A>
int64_t pitch_for(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(A);
  if (count <= kLine) return count;
  const int64_t lines = ceil_div(count, kLine);
  return (lines + (lines % 4 == 0)) * kLine;
}

}  // namespace torchnnx::TORCHNNX_ISA
