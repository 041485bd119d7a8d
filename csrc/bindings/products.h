// Python's entry to the CUDA kernels that stand before and after a matrix product. They work on
// parts of tensors, so their results may have any strides.
#pragma once

#include "bindings/convolution.h"
#include "cuda/columns/columns.h"

namespace torchnnx::bindings {

// A (N, C, *output, taps) tensor that belongs to the image x.
inline cuda::Columns columns_of(const Call& call, Tensor tensor, const Window& window,
                                const View& x, DType dtype) {
  call.require(tensor.rank > 0 && tensor.sizes[tensor.rank - 1] == window.taps(), "columns",
               "must end with one element per tap");
  const int64_t tap_stride = tensor.strides[--tensor.rank];
  const View first_tap = call.view(tensor, "columns", window, &WindowAxis::output, dtype);
  call.require(first_tap.batch() == x.batch() && first_tap.channels() == x.channels(), "columns",
               "differs from x in batch size or channels");
  return {first_tap, tap_stride};
}

// Checks a convolution's operands, and says whether it should be a matrix product.
inline bool wants_product(const Tensor& x, const Tensor& weight, const Tensor& y,
                          const Numbers& window, int64_t groups, const std::string& algorithm) {
  const ConvolutionOperands views(Call("conv", x), x, weight, y, window, groups, algorithm);
  return x.numel() > 0 && y.numel() > 0 && views.convolution.algorithm == Algorithm::im2col;
}

inline void unfold(const Tensor& columns, const Tensor& x, const Numbers& numbers) {
  const Call call("unfold", x);
  call.require_floating();
  const Window window = call.window(numbers);
  const View image = call.view(x, "x", window, &WindowAxis::input);
  if (columns.numel() > 0)
    call.launch_now(cuda::unfold, window, image, columns_of(call, columns, window, image, x.dtype));
}

inline void fold(const Tensor& x, const Tensor& columns, const OptionalTensor& bias,
                 const Numbers& numbers) {
  const Call call("fold", x);
  call.require_floating();
  const Window window = call.window(numbers);
  const View image = call.view(x, "x", window, &WindowAxis::input);
  if (x.numel() > 0)
    call.launch_now(cuda::fold, window,
                    columns_of(call, columns, window, image, accumulator_of(x.dtype)),
                    call.per_channel(bias, "bias", image.channels()), image);
}

// Without an activation, `name` is None.
inline void finish(const Tensor& y, const OptionalTensor& z, const Tensor& sums,
                   const OptionalTensor& bias, const OptionalTensor& parameter,
                   const std::optional<std::string>& name, double first, double second) {
  const Call call("finish", y);
  call.require_floating();
  call.require(y.rank >= 2 && y.rank <= 2 + kAxes, "y", "has the wrong number of axes");
  Window pixels;
  pixels.rank = y.rank - 2;
  for (int axis = 2; axis < y.rank; ++axis)
    pixels.axis[axis + kAxes - y.rank].output = y.sizes[axis];
  const View result = call.view(y, "y", pixels, &WindowAxis::output);
  const auto like_y = [&](const Tensor& tensor, const char* subject, DType dtype) {
    const View view = call.view(tensor, subject, pixels, &WindowAxis::output, dtype);
    call.require(view.batch() == result.batch() && view.channels() == result.channels(), subject,
                 "must have the shape of y");
    return view;
  };
  Epilogue epilogue;
  if (name) epilogue.activation = activation_named(call, *name, first, second, bool(parameter));
  epilogue.parameter = call.per_channel(parameter, "the parameter", result.channels());
  if (z) {
    const View view = like_y(*z, "z", y.dtype);
    call.require(std::equal(view.stride, view.stride + 2 + kAxes, result.stride), "z",
                 "must have the strides of y");
    epilogue.pre_activation = view.data;
  }
  if (y.numel() > 0)
    call.launch_now(cuda::finish, epilogue, like_y(sums, "sums", accumulator_of(y.dtype)),
                    call.per_channel(bias, "bias", result.channels()), result);
}

inline void bind_products(py::module_& module) {
  module.def("wants_product", wants_product);
  module.def("unfold", unfold);
  module.def("fold", fold);
  module.def("finish", finish);
}

}  // namespace torchnnx::bindings
