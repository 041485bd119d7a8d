// The norms, softmax and attention, each in its four modes.
#include "driver.h"

namespace torchnnx::variants {
namespace {

// A second derivative is a difference of several rounded sums.
constexpr double kDerived = 16 * kRounded;

Array flat(DType dtype, int64_t count) { return {dtype, {count, 1, 1, 1, 1}}; }

void run_normalization(Driver& driver, Normalization op) {
  const DType wide = op.dtype == DType::float64 ? op.dtype : DType::float32;
  const auto data = [&] { return flat(op.dtype, op.blocks * op.rows * op.columns); };
  const auto parameter = [&] { return flat(wide, op.parameters()); };
  const Array x = data().randomize(2), cotangent = data().randomize(1),
              direction = data().randomize(1);
  const Array weight = parameter().randomize(1), bias = parameter().randomize(1);
  const Array statistics = flat(wide, kStatistics * op.blocks * op.groups());
  const bool is_affine = op.form < NormForm::softmax;
  op.x = x.data, op.statistics = statistics.data;
  if (is_affine) op.weight = weight.data, op.bias = bias.data;
  const bool is_slope = op.form >= NormForm::softmax_slope;  // which always has a cotangent
  for (int mode = is_slope; mode < 4; mode += 1 + is_slope) {
    const bool pulls = mode & 1, pushes = mode & 2;
    const Array value = data(), gradient = data(), weight_gradient = parameter();
    op.mode = static_cast<NormMode>(mode);
    op.cotangent = pulls ? cotangent.data : nullptr;
    op.direction = pushes ? direction.data : nullptr;
    op.weight_direction = pushes && is_affine ? bias.data : nullptr;
    op.value = pushes || !pulls ? value.data : nullptr;
    op.gradient = pulls ? gradient.data : nullptr;
    op.weight_gradient = pulls && is_affine ? weight_gradient.data : nullptr;
    driver.kernels.normalize(driver.context, op);
    if (op.value) driver.check("value", value, kDerived);
    if (op.gradient) driver.check("gradient", gradient, kDerived);
    if (op.weight_gradient) driver.check("weight gradient", weight_gradient, kDerived);
  }
}

Matrices matrices(const Array& array, int64_t rows, int64_t columns) {
  return {array.data, {array.numel() / rows / columns}, {rows * columns}, rows, columns, columns,
          1};
}

void run_attention(Driver& driver, DType dtype, bool is_causal) {
  constexpr int64_t kQueries = 70, kKeys = 37, kWidth = 19;
  const auto make = [&](int64_t rows) { return flat(dtype, 2 * rows * kWidth); };
  const Array queries = make(kQueries).randomize(1), keys = make(kKeys).randomize(1);
  const Array values = make(kKeys).randomize(1), seeds = flat(DType::int64, 2).randomize(100, 1);
  for (int mode = 0; mode < 4; ++mode) {
    const bool pulls = mode & 1, pushes = mode & 2;
    const Array result = make(kQueries), gradients[] = {make(kQueries), make(kKeys), make(kKeys)};
    Attention op{};
    op.dtype = dtype, op.scale = 0.25, op.dropout = is_causal ? 0 : 0.25;
    op.is_causal = is_causal, op.has_direction = pushes;
    op.seeds = matrices(seeds, 1, 1);
    op.result = matrices(result, kQueries, kWidth);
    if (pulls) op.cotangent = matrices(queries, kQueries, kWidth);
    for (const int i : {kQuery, kKey, kValue}) {
      const int64_t rows = i == kQuery ? kQueries : kKeys;
      op.point[i] = matrices(i == kQuery ? queries : i == kKey ? keys : values, rows, kWidth);
      if (pushes) op.direction[i] = op.point[i];
      if (pulls) op.gradient[i] = matrices(gradients[i], rows, kWidth);
    }
    driver.kernels.attend(driver.context, op);
    driver.check("result", result, kDerived);
    for (const Array& gradient : gradients)
      if (pulls) driver.check("gradient", gradient, kDerived);
  }
}

}  // namespace

void run_smooth_functions(Driver& driver) {
  constexpr int64_t kLayouts[][5] = {
      {5, 1, 37, 37, 1}, {2, 1, 280, 140, 70}, {2, 70, 6, 3, 1}, {1, 9, 45, 1, 1}};
  for (const DType dtype : kFloats) {
    for (const auto& [blocks, rows, columns, width, repeat] : kLayouts) {
      for (const NormForm form : {NormForm::standardize, NormForm::softmax, NormForm::log_softmax,
                                  NormForm::softmax_slope}) {
        Normalization op{};
        op.form = form, op.dtype = dtype, op.eps = 0.1;
        op.blocks = blocks, op.rows = rows, op.columns = columns, op.width = width,
        op.repeat = repeat;
        driver.begin("normalize " + std::to_string(columns) + " columns", dtype);
        run_normalization(driver, op);
      }
    }
    driver.begin("attend", dtype);
    for (const bool is_causal : {false, true})
      if (size_of(dtype) >= 4) run_attention(driver, dtype, is_causal);
  }
}

}  // namespace torchnnx::variants
