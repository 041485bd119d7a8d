#include <algorithm>

#include "core/activation/select.h"
#include "driver.h"

namespace torchnnx::variants {
namespace {

// Beyond the fused orders, terms in the hundreds cancel.
constexpr double kCancelling = 16 * kRounded;

Array matrix(DType dtype, int64_t rows, int64_t columns) {
  return {dtype, {rows, columns, 1, 1, 1}};
}

Operand whole(const Array& array) { return {array.data, {array.size[1], 1}}; }

void run_pointwise(Driver& driver, Pointwise op, const Array& x, const std::string& what) {
  const Array result = matrix(x.dtype, x.size[0], x.size[1]);
  op.dtype = x.dtype;
  op.rank = x.size[0] > 1 ? 2 : 1;
  std::copy(x.size + 2 - op.rank, x.size + 2, op.size);
  op.x = op.rank == 2 ? whole(x) : Operand{x.data, {1}};
  op.result = result.data;
  driver.kernels.activation(driver.context, op);
  driver.check((what + ", order " + std::to_string(op.order)).c_str(), result,
               op.order > kFusedOrder ? kCancelling : kRounded);
}

void run_derivatives(Driver& driver, const Activation& activation, bool learns, DType dtype) {
  constexpr int64_t kRows = 5, kColumns = 83;
  const Array x = matrix(dtype, kRows, kColumns).randomize(6),
              multiplier = matrix(dtype, kRows, kColumns).randomize(1),
              bias = matrix(dtype, 1, kColumns).randomize(1),
              extremes = matrix(dtype, 1, 3 * kColumns).randomize(12).add_extremes();
  Array parameter = matrix(dtype, kRows, 1);
  for (int row = 0; row < kRows; ++row) parameter.set(row, 1 + 0.25 * row);

  for (int order : {0, 1, 2, 3, kFusedOrder, kFusedOrder + 2}) {
    Pointwise op;
    op.activation = activation;
    op.order = order;
    run_pointwise(driver, op, extremes, "extremes");
    op.bias = {bias.data, {order % 2, 1 - order % 2}};  // by rows and by columns in turn
    std::fill_n(op.multipliers, std::min(order, kMultipliers), whole(multiplier));
    run_pointwise(driver, op, x, "bias and multipliers");
    if (!learns || order > 2) continue;
    op.parameter = {parameter.data, {1, 0}};
    for (op.parameter_order = 0; op.parameter_order <= 2; ++op.parameter_order)
      run_pointwise(driver, op, x, "a tensor parameter");
  }
}

// From `channels` operand rows to as many results: a derivative times a row, plus a product of two.
JetProgram some_program(int channels, int derivatives) {
  JetProgram program{{}, kFirstOperandRow + 2 * channels, derivatives};
  for (int i = 0; i < channels; ++i) {
    const int row = kFirstOperandRow + i;
    program.terms.push_back({1, 1 + i % derivatives, row, -1, 2});
    program.terms.push_back({0.5, kFirstOperandRow, row, row + channels, 3});
  }
  return program;
}

void run_jets(Driver& driver, const Activation& activation, DType dtype) {
  constexpr int kElements = 147;
  for (const int channels : {4, kJetDerivatives}) {
    const Array jet = matrix(dtype, channels, kElements).randomize(1.5),
                result = matrix(dtype, channels, kElements);
    driver.kernels.jet_program(
        driver.context, some_program(channels, channels),
        {dtype, kElements, activation, {{jet.data, channels}}, {{result.data, channels}}});
    driver.check("the jet", result, channels > 4 ? kCancelling : kRounded);
  }
}

void run_jet_stack(Driver& driver, DType dtype) {
  driver.begin("a stack of layers", dtype);
  constexpr int64_t kChannels = 4, kPoints = 45, kRows = kChannels * kPoints;
  constexpr int64_t kInputs = kFewInputs + 1, kHidden = 21, kOutputs = 2;
  const auto input = [&](int64_t rows, int64_t columns) {
    return matrix(dtype, rows, columns).randomize(1, 1);  // every sum is exact
  };
  const Array jet = input(kRows, kInputs), cotangent = input(kRows, kOutputs),
              first = input(kHidden, kInputs), second = input(kOutputs, kHidden),
              bias = input(1, kHidden),
              saved = matrix(dtype, kChannels * round_up(kPoints, kPointGroup), kHidden);
  const Array result = matrix(dtype, kRows, kOutputs), by_jet = matrix(dtype, kRows, kInputs),
              by_first = matrix(dtype, kHidden, kInputs), by_bias = matrix(dtype, 1, kHidden);
  const JetLayer hidden{
      kInputs,       kHidden,     first.data, bias.data, {maths::index_of("relu")},
      by_first.data, by_bias.data};
  const JetLayer last{kHidden, kOutputs, second.data, nullptr, {}};
  JetStack stack{dtype,    kChannels, kPoints, {hidden, last}, some_program(kChannels, 2),
                 jet.data, saved.data};
  driver.kernels.jet_stack(driver.context, stack, result.data);
  driver.check("the jet", result);
  stack.program = some_program(2 * kChannels, 2);
  driver.kernels.jet_stack_grad(driver.context, stack, cotangent.data, by_jet.data);
  for (const Array& gradient : {by_jet, by_first, by_bias}) driver.check("a gradient", gradient);
}

void run_channel_sums(Driver& driver, DType dtype) {
  driver.begin("channel_sum", dtype);
  for (const auto& [outer, channels, inner] :
       {std::array<int64_t, 3>{3, 5, 203}, {300, 37, 1}, {41, 7, 3}, {1, 1, 50001}}) {
    const Array x = matrix(dtype, outer, channels * inner).quarters(),
                sums = matrix(dtype, 1, channels);
    driver.kernels.channel_sum(driver.context, {dtype, outer, channels, inner, x.data, sums.data});
    driver.check("the sum", sums);
    if (size_of(dtype) < 4) continue;
    const Array slopes = matrix(dtype, outer, channels * inner);
    const ChannelSum sum{dtype, outer, channels, inner, slopes.data, sums.data};
    const Activation leaky{maths::index_of("leaky_relu"), 0.25};
    driver.kernels.slopes_and_sum(driver.context, {sum, leaky, x.data, x.data, slopes.data});
    driver.check("the slopes", slopes);
    driver.check("their sum", sums);
  }
}

void run_signs(Driver& driver, DType dtype) {
  driver.begin("signed_scale", dtype);
  const int64_t count = 3 * kSignBlock + 37;
  const Array signs = matrix(DType::uint8, 1, 4 * kSignBlock / 8);
  for (bool records : {true, false}) {
    const Array values = matrix(dtype, 1, count).quarters(), result = matrix(dtype, 1, count);
    driver.kernels.signed_scale(driver.context, {dtype, count, 0.25, records, values.data,
                                                 signs.as<std::uint8_t>(), result.data});
    driver.check("the scaled values", result);
  }
  driver.check("the signs", signs);
}

template <class... Definitions>
void run_definitions(Driver& driver, DType dtype, maths::List<Definitions...>) {
  for (const auto& [name, learns] :
       {std::pair<const char*, bool>{Definitions::kName, Definitions::kLearns}...}) {
    const Activation activation{maths::index_of(name), 0.75, 5};
    driver.begin(name, dtype);
    run_derivatives(driver, activation, learns, dtype);
    run_jets(driver, activation, dtype);
  }
}

}  // namespace

void run_activations(Driver& driver) {
  for (DType dtype : kFloats) {
    run_definitions(driver, dtype, maths::Activations{});
    run_channel_sums(driver, dtype);
    run_signs(driver, dtype);
  }
  for (DType dtype : {DType::float64, DType::float32}) run_jet_stack(driver, dtype);
  driver.begin("streamed stores", DType::float64);
  Pointwise relu;
  relu.activation = {maths::index_of("relu")};
  run_pointwise(driver, relu, matrix(DType::float64, 1, (1 << 20) + 5).quarters(), "relu");
}

}  // namespace torchnnx::variants
