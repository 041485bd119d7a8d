#include "cpu/common/offsets.h"

namespace torchnnx::TORCHNNX_ISA {

void append_offsets(std::vector<int64_t>& offsets, int64_t origin, const Point& size,
                    const Point& strides) {
  const int64_t count = volume(size), width = size[3], step = strides[3];
  offsets.resize(offsets.size() + count);
  int64_t* next = offsets.data() + offsets.size() - count;
  for (int64_t n = 0; n < size[0]; ++n)
    for (int64_t d = 0; d < size[1]; ++d)
      for (int64_t h = 0; h < size[2]; ++h) {
        const int64_t row = origin + dot({n, d, h, 0}, strides);
        for (int64_t w = 0; w < width; ++w) *next++ = row + w * step;
      }
}

}  // namespace torchnnx::TORCHNNX_ISA
