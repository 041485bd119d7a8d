#include "cpu/convolution/lanes.h"

#include <cmath>

#include "cpu/convolution/unpadded.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

Lanes choose_lanes(Algorithm algorithm, const Plan& plan, int64_t groups, const View& source,
                   const View& result, bool is_filter_gradient) {
  if (algorithm == Algorithm::im2col) return Lanes::channels;
  const int64_t lanes = source.dtype == DType::float64 ? kLanes<double> : kLanes<float>;
  const int64_t transposed_lanes = source.dtype == DType::float64 ? 4 : 8;  // more gain little
  const int64_t inputs = source.channels() / groups, outputs = result.channels() / groups;
  // Wide groups fill the GEMM's lanes, and only the GEMM is blocked for them.
  if (algorithm == Algorithm::automatic && outputs >= lanes && inputs >= tuned::kWideInputs)
    return Lanes::channels;
  using namespace tuned::cycles;
  // All figures are cycles for one group and one element of the result.
  double depth = inputs, source_elements = inputs;
  for (const AxisPlan& axis : plan) {
    depth *= 1.0 * axis.taps.size() / axis.phases;
    source_elements *= 1.0 * std::min<int64_t>(axis.step, axis.taps.size()) / axis.phases;
  }
  const int64_t width = plan[2].positions();
  const auto moves = [&](bool along_channels, int64_t channels_moved) {
    const auto move = [&](const View& view) {
      const bool transposes = view.channels() > 1 && runs_along_channels(view) != along_channels;
      if (channels_moved < 4 && (transposes || along_channels)) return 1.0;
      return (transposes ? kTransposedVector / std::min(lanes, transposed_lanes) : 1.0 / lanes) +
             (along_channels && !transposes ? 0 : kRow / width);
    };
    return source_elements * move(source) + outputs * move(result);
  };
  const auto products = [&](double vectors, double cycles) {
    return vectors * (depth * cycles + kSum);
  };

  const double pixel_vectors = 1.0 * outputs * ceil_div(width, lanes) / width;
  Lanes best = Lanes::pixels;
  // Unless the product slides, a filter gradient loads whole vectors of both operands.
  const bool reuses_loads = outputs == 1 ? plan[1].taps.size() > 1 : !is_filter_gradient;
  double least = products(pixel_vectors, reuses_loads ? kPixelTerm : kPixelTermOfTwoLoads) +
                 moves(false, result.channels());
  // Under a long stride, each tap of a row is staged by a copy of its own.
  const int64_t copied = plan[0].positions() * plan[1].positions() * width *
                         (runs_along_channels(source) ? tuned::kWideInputs : 1);
  if (plan[2].step > 2) least += source_elements * kCopy / copied;
  const auto consider = [&](Lanes choice, double cycles) {
    if (cycles < least) best = choice, least = cycles;
  };
  if (inputs == 1 && outputs == 1) {
    // Whole planes are transposed in the widest squares, with no rows to begin and end.
    const bool moves_planes = has_small_window(plan) && has_small_planes(plan) && groups >= lanes;
    const double plane_moves =
        (source_elements + 1) * (is_filter_gradient ? kPlaneIn : kPlaneInAndOut) / lanes;
    consider(Lanes::depthwise,
             products(1.0 * ceil_div(groups, lanes) / groups, kDepthwiseTerm) +
                 std::min(moves(true, groups), moves_planes ? plane_moves : HUGE_VAL));
  }
  if (algorithm == Algorithm::automatic)
    consider(Lanes::channels,
             products(ceil_div(outputs, lanes), outputs <= lanes ? kNarrowGemmTerm : kGemmTerm) +
                 moves(true, result.channels()));
  return best;
}

Arrangement arrangement_for(Lanes lanes, const View& source, int64_t channels) {
  if (lanes == Lanes::pixels) return Arrangement::planar_vectors;
  if (lanes == Lanes::depthwise) return Arrangement::channels_last;
  // A GEMM reads single elements, so either will do.
  return channels < tuned::kWideInputs && !runs_along_channels(source) ? Arrangement::planar
                                                                       : Arrangement::channels_last;
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
