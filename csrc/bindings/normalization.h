// Python's entry to the norms and softmax.
#pragma once

#include "bindings/activation.h"

namespace torchnnx::bindings {

// `results` are the value, then the gradients of x, the weight and the bias. `point` and
// `direction` list those three. `layout` is the contract's blocks, rows, columns, width and repeat.
template <class Kernel>
void normalize(const std::array<OptionalTensor, 4>& results, const OptionalTensor& statistics,
               const std::array<OptionalTensor, 3>& point, const OptionalTensor& cotangent,
               const std::optional<std::array<OptionalTensor, 3>>& direction,
               const std::array<int64_t, 5>& layout, const std::string& form, double eps) {
  if (!point[0]) throw py::value_error("normalize: x is missing");
  const Tensor& x = *point[0];
  const Call call(Kernel::name(), x);
  call.require_floating();
  static const std::string kForms[] = {"standardize",
                                       "rms",
                                       "fixed",
                                       "softmax",
                                       "log_softmax",
                                       "softmax_slope",
                                       "softmax_slope_moved",
                                       "log_softmax_slope"};
  const auto named = std::find(std::begin(kForms), std::end(kForms), form);
  call.require(named != std::end(kForms), "the form", "is unknown");

  const auto [blocks, rows, columns, width, repeat] = layout;
  call.require(*std::min_element(layout.begin(), layout.end()) > 0 && x.numel() % blocks == 0 &&
                   x.numel() / blocks % rows == 0 && x.numel() / blocks / rows == columns &&
                   columns % width == 0 && width % repeat == 0,
               "the layout", "does not fit x");
  Normalization op{};
  op.form = static_cast<NormForm>(named - kForms);
  op.mode = static_cast<NormMode>(cotangent.has_value() + 2 * direction.has_value());
  op.dtype = x.dtype, op.eps = eps;
  op.blocks = blocks, op.rows = rows, op.columns = columns, op.width = width, op.repeat = repeat;

  const DType wide = accumulator_of(x.dtype);
  const auto data = [&](const OptionalTensor& tensor, const char* name, DType dtype,
                        int64_t count) {
    if (!tensor) return static_cast<void*>(nullptr);
    call.check(*tensor, name, dtype);
    call.require(tensor->numel() == count, name, "has the wrong size");
    require_contiguous(call, *tensor, name);
    return tensor->data;
  };
  const auto like_x = [&](const OptionalTensor& tensor, const char* name) {
    return data(tensor, name, x.dtype, x.numel());
  };
  const auto parameter = [&](const OptionalTensor& tensor, const char* name) {
    call.require(!tensor || op.form < NormForm::softmax, name, "has no place in a softmax");
    return data(tensor, name, wide, op.parameters());
  };
  const bool is_slope = op.form >= NormForm::softmax_slope;
  call.require(is_slope ? cotangent.has_value() : statistics.has_value(),
               is_slope ? "the cotangent" : "the statistics", "must be given");
  op.statistics = data(statistics, "the statistics", wide, kStatistics * op.blocks * op.groups());
  op.x = like_x(x, "x");
  op.weight = parameter(point[1], "weight");
  op.bias = parameter(point[2], "bias");
  op.cotangent = like_x(cotangent, "the cotangent");
  if (direction) {
    op.direction = like_x((*direction)[0], "the direction");
    op.weight_direction = parameter((*direction)[1], "the weight's direction");
    op.bias_direction = parameter((*direction)[2], "the bias's direction");
  }
  op.value = like_x(results[0], "the result");
  op.gradient = like_x(results[1], "the gradient");
  op.weight_gradient = parameter(results[2], "the weight's gradient");
  op.bias_gradient = parameter(results[3], "the bias's gradient");
  call.require(cotangent ? direction || !op.value : !op.gradient && !op.sums_parameters(),
               "a result", "does not follow from the operands");
  for (const OptionalTensor& result : {results[0], results[1]})
    if (result) backend::prepare_result(*result);
  call.launch(Kernel::function(), op);
}

}  // namespace torchnnx::bindings
