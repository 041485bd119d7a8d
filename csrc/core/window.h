// The geometry of a sliding window, shared by pooling and convolution.
#pragma once

#include "core/view.h"

namespace torchnnx {

// Tap t of output o reads input o * stride + t * dilation - low; outside [0, input) is padding.
// `output` is given, not derived, so a kernel must be safe for windows that overhang by any amount.
struct WindowAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, low = 0, high = 0;

  TORCHNNX_INLINE int64_t source(int64_t o, int64_t tap) const {
    return o * stride + tap * dilation - low;
  }
  TORCHNNX_INLINE int64_t extent() const { return (kernel - 1) * dilation + 1; }
};

// Taps [begin, end) of one axis; empty if end <= begin.
struct TapRange {
  int64_t begin, end;

  TORCHNNX_INLINE int64_t count() const { return end > begin ? end - begin : 0; }
};

// The taps of output o that read positions in [from, to).
TORCHNNX_INLINE TapRange taps_within(const WindowAxis& axis, int64_t o, int64_t from, int64_t to) {
  const int64_t first = axis.source(o, 0);
  return {first >= from ? 0 : ceil_div(from - first, axis.dilation),
          first + axis.extent() <= to ? axis.kernel : ceil_div(to - first, axis.dilation)};
}

// Depth, height and width. With fewer spatial axes, the leading ones keep their defaults.
struct Window {
  WindowAxis axis[kAxes];
  int rank = 0;

  TORCHNNX_INLINE int64_t taps() const { return axis[0].kernel * axis[1].kernel * axis[2].kernel; }
};

}  // namespace torchnnx
