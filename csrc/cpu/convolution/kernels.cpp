// The three members of the family, stated as correlations and a filter gradient.
#include <utility>

#include "cpu/common/product.h"
#include "cpu/common/thin.h"
#include "cpu/convolution/filter_grad.h"
#include "cpu/convolution/pairs.h"
#include "cpu/convolution/scatter.h"
#include "cpu/convolution/stencil.h"
#include "cpu/convolution/winograd.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

// Winograd's transforms take (side + 1)² products for four windows.
void note_transforms(const Context& context, int side, double direct_products) {
  if (context.saved_products)
    *context.saved_products +=
        direct_products * (1 - (side + 1.0) * (side + 1) / (4 * side * side));
}

// Pairs have only the GEMM.
Convolution for_pairs(Convolution convolution) {
  convolution.algorithm = Algorithm::im2col;
  return convolution;
}

template <class A>
void correlate_best(const Context& context, const Correlation& c) {
  const int side = winograd::window_side(c.algorithm, c.plan, c.inputs(), c.outputs());
  if (!side || winograd::is_sparse(c)) return correlate<A>(context, c);
  winograd::correlate<A>(context, c, side);
  note_transforms(context, side,
                  1.0 * c.result.numel() * c.inputs() * c.weight.pixels() / c.phase_count());
}

void run(const Context& context, const Correlation& c) {
  if (correlate_stencil(context, c)) return;
  (c.result.dtype == DType::float64 ? correlate_best<double> : correlate_best<float>)(context, c);
}

// Whether this was a dense layer with a thin product.
bool ran_thin(const Context& context, const Convolution& convolution, const Matrix& left,
              const Matrix& right, const View& bias, const Matrix& result) {
  if (convolution.window.rank > 0 || convolution.groups > 1 || convolution.epilogue.activation ||
      holds_pairs(left.tensor, result.tensor))
    return false;
  const bool is_double = result.tensor.dtype == DType::float64;
  return (is_double ? multiply_thin<double> : multiply_thin<float>)(context, left, right, bias,
                                                                    chain_inputs(left.columns, 1),
                                                                    result);
}

Correlation unplanned(const Convolution& convolution, const View& source, const View& weight,
                      const View& bias, const View& result) {
  const int64_t groups = convolution.groups,
                group_stride = weight.size[0] / groups * weight.stride[0];
  return {{},
          source,
          result,
          bias,
          weight,
          groups,
          group_stride,
          convolution.algorithm,
          convolution.epilogue};
}

// Plans the axes up to `axis`, the innermost first, and runs the result.
void run_phases(const Context& context, Correlation& c, const Window& window, int axis,
                int64_t room) {
  if (axis < 0) return run(context, c);
  const WindowAxis& along = window.axis[axis];
  if (along.stride <= room) {
    c.plan[axis] = backward_plan(along);
    return run_phases(context, c, window, axis - 1, room / along.stride);
  }
  const View whole = c.result;
  for (int64_t phase = 0; phase < std::min(along.stride, along.input); ++phase) {
    c.plan[axis] = backward_plan(along, phase);
    c.result.data = whole.as<char>() + phase * whole.stride[2 + axis] * size_of(whole.dtype);
    c.result.size[2 + axis] = c.plan[axis].result;
    c.result.stride[2 + axis] = whole.stride[2 + axis] * std::min(along.stride, along.input);
    run_phases(context, c, window, axis - 1, room);
  }
  c.result = whole;
}

template <class A>
void filter_gradient_best(const Context& context, const Convolution& convolution, View x, View y,
                          const View& weight) {
  Window window = convolution.window;
  merge_pointwise_axes(window, x, y);
  const Plan plan = forward_plan(window);
  const int64_t groups = convolution.groups;
  if (convolution.algorithm != Algorithm::im2col &&
      stencil_filter_gradient(context, plan, groups, x, y, weight))
    return;
  const int side = y.batch() * y.pixels() < tuning::winograd::kFewestFilterPositions
                       ? 0
                       : winograd::window_side(convolution.algorithm, plan, weight.size[1],
                                               y.channels() / groups);
  if (side && winograd::filter_gradient<A>(context, plan, groups, x, y, weight, side))
    return note_transforms(context, side, 1.0 * y.batch() * y.pixels() * weight.numel());
  filter_gradient<A>(context, plan, groups, x, y, weight, convolution.algorithm);
}

}  // namespace

void conv(const Context& context, const Convolution& convolution, const View& x, const View& weight,
          const View& bias, const View& y) {
  if (multiplies_pairs(context, convolution, weight))
    return conv(context, for_pairs(convolution), Pairs(context, x, 1), Pairs(context, weight, 1),
                bias, y);
  const Matrix filters = Matrix::of(weight).transposed();
  if (ran_thin(context, convolution, Matrix::of(x), filters, bias, Matrix::of(y))) return;
  Correlation c = unplanned(convolution, x, weight, bias, y);
  Window window = convolution.window;
  merge_pointwise_axes(window, c.source, c.result);
  c.plan = forward_plan(window);
  run(context, c);
}

void conv_data_grad(const Context& context, const Convolution& convolution, const View& y,
                    const View& weight, const View& bias, const View& x) {
  const bool scatters =
      !holds_pairs(y, x) && scattering_pays(convolution.window, y.channels() / convolution.groups);
  if (!scatters && multiplies_pairs(context, convolution, weight))
    return conv_data_grad(context, for_pairs(convolution), Pairs(context, y, 1),
                          Pairs(context, weight, 0), bias, x);
  if (ran_thin(context, convolution, Matrix::of(y), Matrix::of(weight), bias, Matrix::of(x)))
    return;
  if (scatters)
    return (x.dtype == DType::float64 ? scatter<double> : scatter<float>)(context, convolution, y,
                                                                          weight, bias, x);
  Correlation c = unplanned(convolution, y, weight, bias, x);
  std::swap(c.weight.stride[0], c.weight.stride[1]);
  Window window = convolution.window;
  merge_pointwise_axes(window, c.result, c.source);
  for (WindowAxis& axis : window.axis) axis.stride = stride_of_phases(axis);
  run_phases(context, c, window, kAxes - 1, tuned::kMostPhases);
}

void conv_filter_grad(const Context& context, const Convolution& convolution, const View& x,
                      const View& y, const View& weight) {
  if (y.numel() == 0) return void(memset(weight.data, 0, weight.numel() * size_of(weight.dtype)));
  // Here a pair is two samples. With one or three, too many of the second terms would be zeros.
  if (x.dtype == weight.dtype && (y.batch() == 2 || y.batch() > 3) &&
      multiplies_pairs(context, convolution, weight))
    return conv_filter_grad(context, for_pairs(convolution), Pairs(context, x, 0),
                            Pairs(context, y, 0), weight);
  const Matrix inputs = Matrix::of(x), outputs = Matrix::of(y), result = Matrix::of(weight);
  if (result.columns > 1
          ? ran_thin(context, convolution, outputs.transposed(), inputs, {}, result)
          : ran_thin(context, convolution, inputs.transposed(), outputs, {}, result.transposed()))
    return;
  const auto best =
      x.dtype == DType::float64 ? filter_gradient_best<double> : filter_gradient_best<float>;
  const bool inputs_fill_a_panel =
      result.columns >= most_columns(Form::scalar_by_vector) * kLanes<float>;
  // With a dense layer's inputs in the lanes, its sums are stored without a transposition.
  if (convolution.window.rank == 0 && convolution.groups == 1 && inputs_fill_a_panel) {
    View transposed = weight;
    std::swap(transposed.size[0], transposed.size[1]);
    std::swap(transposed.stride[0], transposed.stride[1]);
    return best(context, convolution, y, x, transposed);
  }
  best(context, convolution, x, y, weight);
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
