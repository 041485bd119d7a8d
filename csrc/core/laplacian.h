// The contract of the forward Laplacian's kernels.
#pragma once

#include <vector>

#include "core/activation.h"

namespace torchnnx {

// An activation f applied to a jet: a row-major (coordinates + 2, elements) array whose rows are a
// value z, its derivatives z_i and its Laplacian L. With S the sum of z_i^2 over the first `summed`
// coordinates, the result's rows are f(z), f' z_i and f' L + f'' S.
struct JetActivation {
  Activation activation;
  DType dtype;
  int64_t coordinates, summed, elements;
  const void* jet;
  void* result;  // of the jet's shape, and not empty
};

// A dense layer and its activation, which may be none. The bias is added to the value's row alone.
struct JetLayer {
  int64_t inputs, outputs;
  const void *weight, *bias;  // (outputs, inputs), and optional
  Activation activation;
  void *weight_gradient = nullptr, *bias_gradient = nullptr;  // optional; from jet_stack_grad
};

// Layers applied in turn to a float32 or float64 jet of shape (coordinates + 2, points, inputs).
// Everything is row-major, and nothing is empty.
constexpr int64_t kSavedMultiple = 16;
struct JetStack {
  DType dtype;
  int64_t coordinates, summed, points;
  std::vector<JetLayer> layers;
  const void* jet;
  // What `jet_stack` may leave for `jet_stack_grad`, in one CPU variant's order, then zeros.
  // Its width has room for the outputs of each layer that `saves`, in kSavedMultiples.
  void* saved;

  bool saves(const JetLayer& layer) const { return layer.activation || &layer != &layers.back(); }
  int64_t saved_width() const {
    int64_t width = 0;
    for (const JetLayer& layer : layers)
      width += saves(layer) ? round_up(layer.outputs, kSavedMultiple) : 0;
    return width;
  }
};

#define TORCHNNX_LAPLACIAN_KERNELS(KERNEL, CPU_KERNEL)                                         \
  KERNEL(jet_activation, const JetActivation&)                                                 \
  /* The result is the jet's gradient. For a cotangent with rows g, g_i and G, its rows are */ \
  /*   f' g + f'' (sum of g_i z_i + G L) + f''' G S, */                                        \
  /*   f' g_i + 2 f'' G z_i (if summed),   f' G. */                                            \
  KERNEL(jet_activation_grad, const JetActivation&, const void* cotangent)                     \
  /* The jet's gradient is optional. */                                                        \
  CPU_KERNEL(jet_stack, const JetStack&, void* result)                                         \
  CPU_KERNEL(jet_stack_grad, const JetStack&, const void* cotangent, void* jet_gradient)
TORCHNNX_DECLARE_FAMILY(laplacian, TORCHNNX_LAPLACIAN_KERNELS)

}  // namespace torchnnx
