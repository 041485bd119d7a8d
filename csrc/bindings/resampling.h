// Python's entry to resampling.
#pragma once

#include <tuple>

#include "bindings/activation.h"
#include "core/resampling/taps.h"

namespace torchnnx::bindings {

// A `factor` that is not positive is taken from the sizes. The "float32" modes place their outputs
// as stock's other kernel for `nearest` does, whatever the dtype.
inline SampledAxis sampled_axis(const std::string& name, int64_t inputs, int64_t outputs,
                                int64_t low, double factor, bool aligns, bool is_double) {
  struct Mode {
    const char* name;
    Sampling sampling;
    double centre = 0, shift = 0;
    bool in_float32 = false;
  };
  static constexpr Mode kModes[] = {
      {"constant", Sampling::constant},
      {"reflect", Sampling::reflect},
      {"replicate", Sampling::replicate},
      {"circular", Sampling::circular},
      {"nearest", Sampling::nearest},
      {"nearest-exact", Sampling::nearest, 0.5, 0.5},
      {"float32 nearest", Sampling::nearest, 0, 0, true},
      {"float32 nearest-exact", Sampling::nearest, 0.5, 0, true},
      {"linear", Sampling::linear, 0.5, 0.5},
      {"cubic", Sampling::cubic, 0.5, 0.5},
      {"mean", Sampling::mean},
      {"antialiased linear", Sampling::antialiased_linear, 0.5},
      {"antialiased cubic", Sampling::antialiased_cubic, 0.5},
      {"antialiased lanczos", Sampling::antialiased_lanczos, 0.5},
  };
  const auto require = [](bool condition, const char* complaint) {
    if (!condition) throw py::value_error(std::string("resample: ") + complaint);
  };
  const Mode* const mode = std::find_if(std::begin(kModes), std::end(kModes),
                                        [&](const Mode& each) { return name == each.name; });
  require(mode != std::end(kModes), "the mode is unknown");
  constexpr int64_t kLargest = int64_t{1} << 48;
  require(std::min(inputs, outputs) > 0 && std::max({inputs, outputs, low}) < kLargest &&
              low > -kLargest &&
              (mode->sampling != Sampling::mean || 1.0 * inputs * outputs < 9e18),
          "an axis is empty or too long");

  SampledAxis axis{mode->sampling, inputs, outputs, 0, 1, mode->centre, mode->shift};
  if (axis.is_padded()) {
    require(axis.mode != Sampling::reflect || std::max(low, outputs - inputs - low) < inputs,
            "a reflection is longer than its axis");
    return axis.low = low, axis;
  }
  const auto quotient = [&](double a, double b) {
    return is_double && !mode->in_float32 ? a / b : static_cast<float>(a) / static_cast<float>(b);
  };
  if (aligns) {
    axis.step = outputs > 1 ? quotient(inputs - 1, outputs - 1) : 0;
    if (!axis.is_antialiased()) axis.centre = axis.shift = 0;
  } else if (factor > 0 && axis.mode != Sampling::mean) {
    require(outputs <= 2 * inputs * factor, "a scale factor does not fit the sizes");
    axis.step = quotient(1 / factor, 1);
  } else {
    axis.step = quotient(inputs, outputs);
  }
  // As in stock, most modes leave an axis that keeps its size as it is, whatever the factor.
  const bool copies = axis.mode == Sampling::nearest ? axis.step == 1 && inputs < (1 << 22)
                                                     : axis.mode != Sampling::cubic;
  return copies && inputs == outputs ? SampledAxis{Sampling::constant, inputs, outputs} : axis;
}

// `lows` and `factors` are those of the axes from `first` on.
template <class Kernel>
void resample(const Tensor& result, const Tensor& x, const std::string& mode,
              const std::vector<int64_t>& lows, const std::vector<double>& factors, bool aligns,
              bool transposed, int first, double fill) {
  const Call call(Kernel::name(), x);
  call.require_floating();
  call.check(x, "x", x.dtype);
  call.check(result, "the result", x.dtype);
  require_contiguous(call, x, "x");
  require_contiguous(call, result, "the result");
  const int count = static_cast<int>(lows.size());
  call.require(result.rank == x.rank && factors.size() == lows.size() && count <= kAxes &&
                   first >= 0 && first <= x.rank - count,
               "the lists", "do not fit the axes");
  if (result.numel() == 0) return;

  Resampling op{x.dtype, 1, 1, {}, transposed, transposed ? 0 : fill, x.data, result.data};
  for (int axis = 0; axis < x.rank; ++axis) {
    if (axis < first || axis >= first + count) {
      call.require(result.sizes[axis] == x.sizes[axis], "the result", "has the wrong shape");
      (axis < first ? op.outer : op.inner) *= x.sizes[axis];
      continue;
    }
    op.axis[kAxes - count + axis - first] = sampled_axis(
        mode, (transposed ? result : x).sizes[axis], (transposed ? x : result).sizes[axis],
        lows[axis - first], factors[axis - first], aligns, x.dtype == DType::float64);
  }
  if (first >= 2) op.channels = x.sizes[first - 1];
  // Last axes that stay as they are make the runs longer, which a kernel moves as a whole.
  for (int i = 1; i < kAxes && op.axis[2].is_unchanged(); ++i) {
    op.inner *= op.axis[2].inputs;
    op.axis[2] = op.axis[1], op.axis[1] = op.axis[0], op.axis[0] = {};
  }
  call.run(result, Kernel::function(), op);
}

// For the composed backend: an axis's taps, as arrays of their outputs, inputs and weights.
inline py::tuple resampling_taps(const std::string& mode, int64_t inputs, int64_t outputs,
                                 int64_t low, double factor, bool aligns, bool is_double) {
  const SampledAxis axis = sampled_axis(mode, inputs, outputs, low, factor, aligns, is_double);
  const auto packed = [](const auto& list) {
    return py::bytearray(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(list[0]));
  };
  const auto listed = [&](auto one) -> py::tuple {
    const AxisTaps<decltype(one)> taps(axis);
    std::vector<int64_t> rows, sources;
    std::vector<decltype(one)> weights;
    for (int64_t output = 0; output < outputs; ++output) {
      const auto row = taps.row(output);
      const auto total = axis.is_antialiased() ? taps.total(row) : one;
      for (int64_t input = row.first; input < row.end; ++input) {
        rows.push_back(output), sources.push_back(input);
        weights.push_back(taps.weight(row, input) / total);
      }
    }
    return py::make_tuple(packed(rows), packed(sources), packed(weights));
  };
  return is_double ? listed(1.0) : listed(1.0f);
}

}  // namespace torchnnx::bindings
