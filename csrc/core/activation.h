// The contract of the activation kernels. Their maths is in core/activation/definitions.h.
#pragma once

#include "core/family.h"
#include "core/view.h"

namespace torchnnx {

// Orders up to kFusedOrder are compiled one by one. The rest take the order at run time, and are
// computed in float64 whatever the dtype.
constexpr int kFusedOrder = 4;
constexpr int kMaxOrder = 16;
constexpr int kMultipliers = 4;
constexpr int kMaxRank = 6;

// One of the definitions, by its position in their list, and the numbers that it takes.
struct Activation {
  int index = -1;
  double first = 0, second = 0;

  explicit operator bool() const { return index >= 0; }
};

// Strides count elements, and are zero along a broadcast axis. An absent operand has null data.
struct Operand {
  const void* data = nullptr;
  int64_t stride[kMaxRank] = {};
};

// result = m[0] * ... * m[3] * (d/dx)^order (d/dp)^parameter_order f(x + bias; p), where p is
// `parameter` if that is present and activation.first otherwise.
//
// The result is row-major in `size`, not empty, and may be x itself. Axes have been merged wherever
// all strides allow it, so tensors of one layout have rank 1. Present multipliers come first.
struct Pointwise {
  Activation activation;
  int order = 0, parameter_order = 0;
  DType dtype = DType::float32;
  int rank = 1;
  int64_t size[kMaxRank] = {1};
  Operand x, bias, parameter, multipliers[kMultipliers];
  void* result = nullptr;

  TORCHNNX_INLINE int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= size[axis];
    return count;
  }
};

// result[c] = the sum of x[:, c, :], for a row-major x of shape (outer, channels, inner). x may be
// empty. The order of the sum depends on these three sizes alone.
struct ChannelSum {
  DType dtype;
  int64_t outer, channels, inner;
  const void* x;
  void* result;
};

// The backward pass of a layer's activation and bias: slopes = cotangent * f'(z), and the channel
// sum of those, with the bits of the two kernels above. All three have the sum's shape, in float32
// or float64, and the sum's x is `slopes`.
struct SlopesAndSum {
  ChannelSum sum;
  Activation activation;
  const void *z, *cotangent;
  void* slopes;
};

// result = values, times `slope` wherever an element's bit in `signs` is clear. If it `records`,
// the kernel first sets the bits of the positive values. `signs` has kSignBlock bits for each such
// block of elements, whole or not, in an order that depends on the dtype alone.
constexpr int64_t kSignBlock = 512;
struct SignedScale {
  DType dtype;
  int64_t count;
  double slope;
  bool records;
  const void* values;
  std::uint8_t* signs;
  void* result;
};

#define TORCHNNX_ACTIVATION_KERNELS(KERNEL, CPU_KERNEL) \
  KERNEL(activation, const Pointwise&)                  \
  KERNEL(channel_sum, const ChannelSum&)                \
  CPU_KERNEL(slopes_and_sum, const SlopesAndSum&)       \
  CPU_KERNEL(signed_scale, const SignedScale&)
TORCHNNX_DECLARE_FAMILY(activation, TORCHNNX_ACTIVATION_KERNELS)

}  // namespace torchnnx
