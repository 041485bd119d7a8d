// Python's entry to the kernels that take a jet through several layers.
#pragma once

#include <tuple>

#include "bindings/jet.h"

namespace torchnnx::bindings {

// The weight, the bias, and the activation's name (empty for none) and two numbers.
using LayerList = std::vector<std::tuple<Tensor, OptionalTensor, std::string, double, double>>;
using GradientList = std::vector<std::pair<OptionalTensor, OptionalTensor>>;

class JetStackCall : public Call {
 public:
  // The program takes so many `jets` to as many.
  JetStackCall(const char* function, const Tensor& jet, const LayerList& layers,
               const py::bytes& program, int jets, const OptionalTensor& saved)
      : Call(function, jet) {
    require(jet.dtype == DType::float32 || jet.dtype == DType::float64, "the jet",
            "must be float32 or float64");
    require(jet.rank == 3 && jet.numel() > 0, "the jet",
            "must be (channels, points, width), and not empty");
    require(!layers.empty(), "the layers", "must be one or more");
    stack = {jet.dtype, jet.sizes[0], jet.sizes[1], {}, {}, nullptr, nullptr};
    stack.program = jet_program_of(*this, program, jets * stack.channels, jets * stack.channels);
    stack.jet = rows(jet, "the jet", jet.sizes[2]);
    int64_t inputs = jet.sizes[2];
    for (const auto& [weight, bias, name, first, second] : layers) {
      require(weight.rank == 2 && weight.numel() > 0, "a weight", "must be a matrix, not empty");
      const int64_t outputs = weight.sizes[0];
      const Activation activation =
          name.empty() ? Activation{} : activation_named(*this, name, first, second);
      stack.layers.push_back({inputs, outputs, data(weight, "a weight", {outputs, inputs}),
                              data(bias, "a bias", {outputs}), activation});
      inputs = outputs;
    }
    stack.saved = data(saved, "saved",
                       {stack.channels, round_up(stack.points, kPointGroup), stack.saved_width()});
  }

  // Of a contiguous tensor of this shape; null if it is absent.
  void* data(const OptionalTensor& tensor, const char* name,
             std::initializer_list<int64_t> shape) const {
    if (!tensor) return nullptr;
    check(*tensor, name, stack.dtype);
    require(std::equal(shape.begin(), shape.end(), tensor->sizes, tensor->sizes + tensor->rank),
            name, "has the wrong shape");
    require_contiguous(*this, *tensor, name);
    return tensor->data;
  }
  void* rows(const OptionalTensor& tensor, const char* name, int64_t width) const {
    return data(tensor, name, {stack.channels, stack.points, width});
  }

  JetStack stack;
};

template <class Kernel>
void jet_stack(const Tensor& result, const OptionalTensor& saved, const Tensor& jet,
               const LayerList& layers, const py::bytes& program) {
  const JetStackCall call(Kernel::name(), jet, layers, program, 1, saved);
  void* const rows = call.rows(result, "the result", call.stack.layers.back().outputs);
  if (saved) backend::prepare_result(*saved);
  call.run(result, Kernel::function(), call.stack, rows);
}

template <class Kernel>
void jet_stack_grad(const OptionalTensor& jet_gradient, const GradientList& gradients,
                    const Tensor& cotangent, const Tensor& saved, const Tensor& jet,
                    const LayerList& layers, const py::bytes& program) {
  JetStackCall call(Kernel::name(), jet, layers, program, 2, saved);
  call.require(gradients.size() == layers.size(), "the gradients", "must be a pair for each layer");
  for (std::size_t i = 0; i < layers.size(); ++i) {
    JetLayer& layer = call.stack.layers[i];
    layer.weight_gradient =
        call.data(gradients[i].first, "a weight's gradient", {layer.outputs, layer.inputs});
    layer.bias_gradient = call.data(gradients[i].second, "a bias's gradient", {layer.outputs});
  }
  call.launch(Kernel::function(), call.stack,
              call.rows(cotangent, "the cotangent", call.stack.layers.back().outputs),
              call.rows(jet_gradient, "the jet's gradient", jet.sizes[2]));
}

}  // namespace torchnnx::bindings
