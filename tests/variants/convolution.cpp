#include "core/activation/select.h"
#include "driver.h"

namespace torchnnx::variants {
namespace {

struct Layer {
  const char* name;
  int64_t batch, inputs, outputs, groups;
  Window window;
};

// Channel counts and widths leave a remainder at every vector width. The Winograd layers are the
// smallest that pass window_side, with enough positions for the filter gradient to take it too.
const Layer kLayers[] = {
    {"dense", 37, 45, 70, 1, make_window({})},
    {"dense, one output", 50, 33, 1, 1, make_window({})},
    {"dense, one long row", 2, 2100, 1, 1, make_window({})},
    {"one long window", 2, 3, 5, 1, make_window({{290, 289}})},
    {"one axis, dilated", 2, 5, 19, 1, make_window({{150, 4, 1, 5, 2, 3}})},
    {"pointwise", 2, 21, 35, 1, make_window({{5, 1}, {7, 1}})},
    {"few channels", 2, 3, 5, 1, make_window({{9, 3, 1, 1, 1}, {37, 3, 1, 1, 1}})},
    {"stem", 1, 3, 18, 1, make_window({{13, 7, 2, 3, 3}, {39, 7, 2, 3, 3}})},
    {"grouped", 2, 12, 18, 3, make_window({{7, 2, 1, 0, 1}, {19, 3, 3, 2, 0}})},
    {"depthwise 3", 2, 19, 19, 19, make_window({{9, 3, 1, 1, 1}, {35, 3, 1, 1, 1}})},
    {"depthwise 5, stride 2", 1, 35, 35, 35, make_window({{13, 5, 2, 2, 2}, {21, 5, 2, 2, 2}})},
    {"depthwise, stride 2", 2, 37, 37, 37, make_window({{6, 3, 2, 1, 1}, {43, 3, 2, 1, 1}})},
    {"depthwise 7", 2, 17, 17, 17, make_window({{8, 7, 1, 3, 3}, {7, 7, 1, 3, 3}})},
    {"depthwise, doubling", 1, 6, 12, 6, make_window({{8, 3}, {20, 3}})},
    {"three axes", 1, 4, 9, 1, make_window({{4, 2}, {5, 3, 2, 1, 1}, {18, 3, 1, 1, 1}})},
    {"Winograd 3", 2, 35, 34, 1, make_window({{10, 3, 1, 1, 1}, {14, 3, 1, 1, 1}})},
    {"Winograd 3, dilated", 2, 48, 34, 1, make_window({{12, 3, 1, 3, 3, 3}, {16, 3, 1, 2, 2, 2}})},
    {"Winograd 4, stride 2", 4, 17, 34, 1, make_window({{16, 4, 2, 1, 1}, {16, 4, 2, 1, 1}})},
};

void run_layer(Driver& driver, const Layer& layer, DType dtype, Layout layout,
               Algorithm algorithm) {
  driver.begin(layer.name + (", algorithm " + std::to_string(static_cast<int>(algorithm))), dtype,
               layout);
  const Kernels& kernels = driver.kernels;
  const Context& context = driver.context;
  const Window& window = layer.window;
  const Shape x_shape = shape_of(layer.batch, layer.inputs, window, &WindowAxis::input),
              y_shape = shape_of(layer.batch, layer.outputs, window, &WindowAxis::output),
              weight_shape =
                  shape_of(layer.outputs, layer.inputs / layer.groups, window, &WindowAxis::kernel);
  const auto input = [&](const Shape& shape) { return Array(dtype, shape, layout).quarters(); };
  const auto result = [&](const Shape& shape) {
    return Array(dtype, shape, layout == Layout::strided ? Layout::contiguous : layout);
  };
  const Array x = input(x_shape), y = input(y_shape), weight = input(weight_shape),
              x_bias = input({1, layer.inputs, 1, 1, 1}),
              y_bias = input({1, layer.outputs, 1, 1, 1}),
              slope = input({1, layer.outputs, 1, 1, 1});
  Convolution convolution{window, layer.groups, algorithm};

  const Array output = result(y_shape), x_grad = result(x_shape),
              weight_grad = result(weight_shape);
  kernels.conv(context, convolution, x, weight, {}, output);
  driver.check("forward", output);
  kernels.conv_data_grad(context, convolution, y, weight, x_bias, x_grad);
  driver.check("data_grad", x_grad);
  kernels.conv_filter_grad(context, convolution, x, y, weight_grad);
  driver.check("filter_grad", weight_grad);

  if (algorithm != Algorithm::automatic) return;
  const Array activated = result(y_shape), z = result(y_shape);
  convolution.epilogue = {{maths::index_of("leaky_relu")}, slope, z.data};
  kernels.conv(context, convolution, x, weight, y_bias, activated);
  driver.check("forward with an activation", activated);
  driver.check("the pre-activation", z);
}

}  // namespace

void run_convolutions(Driver& driver) {
  for (const Layer& layer : kLayers) {
    for (Layout layout : {Layout::contiguous, Layout::channels_last}) {
      for (DType dtype : kFloats) run_layer(driver, layer, dtype, layout, Algorithm::automatic);
      for (Algorithm algorithm : {Algorithm::im2col, Algorithm::direct})
        for (DType dtype : {DType::float64, DType::float32})
          run_layer(driver, layer, dtype, layout, algorithm);
    }
    run_layer(driver, layer, DType::float32, Layout::strided, Algorithm::automatic);
  }
}

}  // namespace torchnnx::variants
