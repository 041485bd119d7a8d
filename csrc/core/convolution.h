// The contract of the convolution kernels.
#pragma once

#include "core/activation.h"
#include "core/family.h"
#include "core/window.h"

namespace torchnnx {

enum class Algorithm { automatic, im2col, direct };

// What `conv` does last, if there is an activation: y = activation(z), where z is the sum with
// its bias, not yet rounded to the dtype.
struct Epilogue {
  Activation activation;
  View parameter;                  // optional, shaped like a bias: replaces activation.first
  void* pre_activation = nullptr;  // optional: receives z, with the dtype and strides of y
};

// x is (N, C, *input), y is (N, O, *output), weight is (O, C / groups, *kernel), and a bias is
// (1, channels of the result). A window of rank 0 is a dense layer.
struct Convolution {
  Window window;
  int64_t groups = 1;
  Algorithm algorithm = Algorithm::automatic;
  Epilogue epilogue = {};
};

// Inputs may have any strides, and may be empty. A result is contiguous or channels-last and not
// empty, and every element of it is written.
#define TORCHNNX_CONVOLUTION_KERNELS(KERNEL, CPU_KERNEL)                                          \
  KERNEL(conv, const Convolution&, const View& x, const View& weight, const View& bias,           \
         const View& y)                                                                           \
  KERNEL(conv_data_grad, const Convolution&, const View& y, const View& weight, const View& bias, \
         const View& x)                                                                           \
  KERNEL(conv_filter_grad, const Convolution&, const View& x, const View& y, const View& weight)  \
  /* For the benchmark: so many products, as fast as the processor can. */                        \
  CPU_KERNEL(multiply_in_registers, DType, int64_t products)
TORCHNNX_DECLARE_FAMILY(convolution, TORCHNNX_CONVOLUTION_KERNELS)

}  // namespace torchnnx
