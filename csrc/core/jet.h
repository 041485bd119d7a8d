// The contract of the kernels on jets: tensors whose first axis lists some partial derivatives.
//
// They know nothing of Taylor's algebra. torchnnx/_ops/jet/programs.py writes each of its rules as
// a short program of multiply-adds, which is run once for each element.
#pragma once

#include <vector>

#include "core/activation.h"

namespace torchnnx {

// A program works on numbered rows: the number one, kJetDerivatives derivatives of an activation,
// the operands' channels, the results' channels, and then temporaries.
constexpr int kJetDerivatives = 6, kFirstOperandRow = 1 + kJetDerivatives;
constexpr int kMostJetOperands = 3, kMostJetResults = 2;

// sum += weight * row[left] * row[right]. If there is a `target`, the sum goes there and restarts.
struct JetTerm {
  double weight;
  std::int32_t left, right, target;  // -1 for no target
  std::int32_t absorbs;  // bit 0: a zero on the left outweighs an infinity or a NaN; bit 1: right
};

// The term's factors, both zero where one of them absorbs the other.
template <class V>
TORCHNNX_INLINE void absorb(int absorbs, V& left, V& right) {
  const V product = left * right, a = left, b = right;
  if (absorbs & 1) right = ((a == 0) & (product != product)) ? V{} : right;
  if (absorbs & 2) left = ((b == 0) & (product != product)) ? V{} : left;
}

// Not empty. It reads no row that it has not been given or written, and writes every result's.
struct JetProgram {
  std::vector<JetTerm> terms;
  int64_t rows = 0;
  int derivatives = 0;  // how many it reads. They are taken at the first operand's first channel.
};

// Row-major, (channels, elements).
struct JetArray {
  void* data = nullptr;
  int64_t channels = 0;
};

struct JetOperands {
  DType dtype;
  int64_t elements;       // at least one
  Activation activation;  // if the program reads derivatives
  JetArray operands[kMostJetOperands], results[kMostJetResults];  // absent ones come last
};

// A dense layer and its activation, which may be none. The bias is added to the value alone.
struct JetLayer {
  int64_t inputs, outputs;
  const void *weight, *bias;  // (outputs, inputs), and optional
  Activation activation;
  void *weight_gradient = nullptr, *bias_gradient = nullptr;  // optional; from jet_stack_grad
};

// Layers applied in turn to a float32 or float64 jet of shape (channels, points, inputs).
// Everything is row-major, and nothing is empty.
constexpr int64_t kPointGroup = 16, kFewInputs = 16;
struct JetStack {
  DType dtype;
  int64_t channels, points;
  std::vector<JetLayer> layers;
  // From a jet to its activation. For the gradient, from the jet and the activation's cotangent to
  // the activation and the jet's cotangent.
  JetProgram program;
  const void* jet;
  // What `jet_stack` may leave for `jet_stack_grad`, in an order of its own: for whole groups of
  // points, the outputs of each layer that it `saves`.
  void* saved;

  // A first layer with few inputs is quicker to run again than to read back.
  bool saves(const JetLayer& layer) const {
    if (&layer == &layers.front() && layer.inputs <= kFewInputs) return false;
    return layer.activation || &layer != &layers.back();
  }
  int64_t saved_width() const {
    int64_t width = 0;
    for (const JetLayer& layer : layers) width += saves(layer) ? layer.outputs : 0;
    return width;
  }
};

#define TORCHNNX_JET_KERNELS(KERNEL, CPU_KERNEL)             \
  KERNEL(jet_program, const JetProgram&, const JetOperands&) \
  CPU_KERNEL(jet_stack, const JetStack&, void* result)       \
  /* The jet's gradient is optional. */                      \
  CPU_KERNEL(jet_stack_grad, const JetStack&, const void* cotangent, void* jet_gradient)
TORCHNNX_DECLARE_FAMILY(jet, TORCHNNX_JET_KERNELS)

}  // namespace torchnnx
