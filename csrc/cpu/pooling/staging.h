// Copies between a tensor and a dense (pixel, lane) buffer of the type that kernels compute in.
#pragma once

#include <utility>

#include "core/view.h"
#include "cpu/lookahead.h"

namespace torchnnx::TORCHNNX_ISA::pooling {

// A box of pixels in each of several lanes. Either the lanes or the pixels of a row are adjacent.
struct Region {
  int64_t offset;  // of lane 0's first pixel
  int64_t size[kAxes], stride[kAxes];
  int64_t lanes, lane_stride;
  int64_t width;  // of a pixel in the buffer: `lanes`, rounded up to whole vectors

  int64_t pixels() const { return size[0] * size[1] * size[2]; }
};

// Calls body(offset in the tensor, first pixel in the buffer, pixels) on the longest even rows.
template <class Body>
TORCHNNX_INLINE void for_each_row(const Region& region, Body&& body) {
  int64_t slices = region.size[0], rows = region.size[1], length = region.size[2];
  if (length * region.stride[2] == region.stride[1]) length *= std::exchange(rows, 1);
  if (rows == 1 && length * region.stride[2] == region.stride[0])
    length *= std::exchange(slices, 1);
  for (int64_t d = 0; d < slices; ++d)
    for (int64_t h = 0; h < rows; ++h)
      body(region.offset + d * region.stride[0] + h * region.stride[1], (d * rows + h) * length,
           length);
}

// Calls body(offset, elements) on the region's unbroken stretches of memory.
template <class Body>
void for_each_stretch(const Region& region, Body&& body) {
  for_each_row(region, [&](int64_t offset, int64_t, int64_t length) {
    const bool by_pixel = region.lane_stride == 1;
    const int64_t count = by_pixel ? length : region.lanes, size = by_pixel ? region.lanes : length;
    const int64_t step = by_pixel ? region.stride[2] : region.lane_stride;
    if (step == size) return body(offset, count * size);
    for (int64_t i = 0; i < count; ++i) body(offset + i * step, size);
  });
}

// Lanes of the buffer beyond the region's hold arbitrary values.
struct Mover {
  using Move = void (*)(const View& tensor, const Region&, void* buffer, Lookahead&);

  Move to_buffer, to_tensor;
};

// For a buffer of Computed<T>.
Mover value_mover(DType dtype);
// For a buffer of the winners' own type, beside values of `value_bytes` each.
Mover winner_mover(DType dtype, int64_t value_bytes);

}  // namespace torchnnx::TORCHNNX_ISA::pooling
