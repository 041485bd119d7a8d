// Python's entry to the convolution kernels.
#pragma once

#include "bindings/activation.h"
#include "bindings/call.h"

namespace torchnnx::bindings {

// The three tensors that every member of the family relates, checked against each other.
struct ConvolutionOperands {
  Convolution convolution;
  View x, weight, y;

  ConvolutionOperands(const Call& call, const Tensor& x_tensor, const Tensor& weight_tensor,
                      const Tensor& y_tensor, const Numbers& numbers, int64_t groups,
                      const std::string& algorithm) {
    call.require_floating();
    call.require(algorithm == "auto" || algorithm == "im2col" || algorithm == "direct", "algorithm",
                 "is unknown");
    convolution = {call.window(numbers), groups,
                   algorithm == "im2col"   ? Algorithm::im2col
                   : algorithm == "direct" ? Algorithm::direct
                                           : Algorithm::automatic};
    x = call.view(x_tensor, "x", convolution.window, &WindowAxis::input);
    weight = call.view(weight_tensor, "weight", convolution.window, &WindowAxis::kernel);
    y = call.view(y_tensor, "y", convolution.window, &WindowAxis::output);
    call.require(groups > 0 && x.channels() % groups == 0 && y.channels() % groups == 0, "groups",
                 "must divide the input and output channels");
    call.require(weight.size[0] == y.channels() && weight.size[1] == x.channels() / groups,
                 "weight", "does not fit the input and output channels");
    call.require(x.batch() == y.batch(), "x and y", "differ in batch size");
  }
};

template <class Kernel>
void conv(const Tensor& y, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
          const Numbers& window, int64_t groups, const std::string& algorithm) {
  const Call call(Kernel::name(), x);
  const ConvolutionOperands views(call, x, weight, y, window, groups, algorithm);
  call.require_dense(views.y, "y");
  call.run(y, Kernel::function(), views.convolution, views.x, views.weight,
           call.per_channel(bias, "bias", views.y.channels()), views.y);
}

// The `conv` kernel with an epilogue.
inline void conv_act(const Tensor& y, const OptionalTensor& z, const Tensor& x,
                     const Tensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& parameter, const Numbers& window, int64_t groups,
                     const std::string& algorithm, const std::string& name, double first,
                     double second) {
  const Call call("conv_act", x);
  ConvolutionOperands views(call, x, weight, y, window, groups, algorithm);
  call.require_dense(views.y, "y");
  Epilogue& epilogue = views.convolution.epilogue;
  epilogue.activation = activation_named(call, name, first, second, parameter.has_value());
  epilogue.parameter = call.per_channel(parameter, "the parameter", views.y.channels());
  if (z) {
    const View view = call.view(*z, "z", views.convolution.window, &WindowAxis::output);
    call.require(view.batch() == views.y.batch() && view.channels() == views.y.channels() &&
                     std::equal(view.stride, view.stride + 2 + kAxes, views.y.stride),
                 "z", "must have the shape and strides of y");
    epilogue.pre_activation = z->data;
    backend::prepare_result(*z);
  }
  call.run(y, backend::kernels().conv, views.convolution, views.x, views.weight,
           call.per_channel(bias, "bias", views.y.channels()), views.y);
}

template <class Kernel>
void conv_data_grad(const Tensor& x, const Tensor& y, const Tensor& weight,
                    const OptionalTensor& bias, const Numbers& window, int64_t groups,
                    const std::string& algorithm) {
  const Call call(Kernel::name(), y);
  const ConvolutionOperands views(call, x, weight, y, window, groups, algorithm);
  call.require_dense(views.x, "x");
  call.run(x, Kernel::function(), views.convolution, views.y, views.weight,
           call.per_channel(bias, "bias", views.x.channels()), views.x);
}

template <class Kernel>
void conv_filter_grad(const Tensor& weight, const Tensor& x, const Tensor& y, const Numbers& window,
                      int64_t groups, const std::string& algorithm) {
  const Call call(Kernel::name(), x);
  const ConvolutionOperands views(call, x, weight, y, window, groups, algorithm);
  call.require_dense(views.weight, "weight");
  call.run(weight, Kernel::function(), views.convolution, views.x, views.y, views.weight);
}

template <class Kernel>
void multiply_in_registers(const Tensor& like, int64_t products) {
  Call(Kernel::name(), like).launch(Kernel::function(), like.dtype, products);
}

}  // namespace torchnnx::bindings
