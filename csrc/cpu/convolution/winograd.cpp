#include "cpu/convolution/winograd.h"

#include <numeric>

namespace torchnnx::TORCHNNX_ISA::convolution::winograd {
namespace {

// The taps to a series along an axis whose taps all fall into series of one length, or else 0.
int64_t series_length(const AxisPlan& axis) {
  const int64_t parts = axis.step * axis.phases, taps = axis.taps.size();
  if (taps == 0 || taps % parts != 0 || parts > 2) return 0;
  std::vector<int64_t> counts(axis.phases), last(axis.phases);
  for (const Tap& tap : axis.taps) {
    if (counts[tap.phase]++ > 0 && tap.offset != last[tap.phase] + spacing(axis)) return 0;
    last[tap.phase] = tap.offset;
  }
  return counts.front() == counts.back() ? taps / parts : 0;
}

}  // namespace

int window_side(Algorithm algorithm, const Plan& plan, int64_t inputs, int64_t outputs) {
  if (algorithm != Algorithm::automatic || std::min(inputs, outputs) < kFewestChannels) return 0;
  const int64_t side = series_length(plan[1]);
  if ((side != 2 && side != 3) || series_length(plan[2]) != side) return 0;
  if (plan[0].taps.size() != 1 || plan[0].phases != 1) return 0;
  double products = (side + 1.0) * (side + 1.0) / (4 * side * side);
  for (int axis : {1, 2}) {
    const int64_t positions = plan[axis].positions(), apart = spacing(plan[axis]);
    if (positions < 4 || apart > kWidestSpacing) return 0;
    products *= 1.0 * round_up(positions, 2 * apart) / positions;
  }
  const double terms = 1.0 * inputs * plan[1].step * plan[2].step;
  const bool pays = terms >= kFewestTerms &&
                    products * (1 + kTransformCost / terms + kTransformCost / outputs) < kMostCost;
  // A tile holds at least the squares that interleave, and their factors have to fit the scratch.
  const bool fits =
      terms * std::max<int64_t>(spacing(plan[1]) * spacing(plan[2]), kFilterSquares) <=
      kMostTileTerms;
  return pays && fits ? static_cast<int>(side) : 0;
}

bool is_sparse(const Correlation& c) {
  const View& weight = c.weight;
  const int64_t inputs = c.inputs(), filters = inputs * c.outputs();
  const int64_t sampled =
      std::min(filters, std::max(kFewestSampledFilters, kSampledFilters / c.groups));
  // Steps of the golden ratio fall in with no period that a mask is likely to have.
  auto step = static_cast<int64_t>(0.6180339887 * filters);
  while (std::gcd(step, filters) > 1) ++step;
  return with_float_type(weight.dtype, [&](auto element) {
    using T = decltype(element);
    for (int64_t group = 0; group < c.groups; ++group) {
      int64_t with_zeros = 0;
      for (int64_t i = 0, at = 0; i < sampled; ++i, at = (at + step) % filters) {
        const T* const filter = weight.as<T>() + group * c.group_stride +
                                at / inputs * weight.stride[0] + at % inputs * weight.stride[1];
        bool has_zero = false;
        for (int64_t h = 0; h < weight.size[3]; ++h)
          for (int64_t w = 0; w < weight.size[4]; ++w)
            has_zero |= Accumulator<T>(filter[h * weight.stride[3] + w * weight.stride[4]]) == 0;
        with_zeros += has_zero;
      }
      if (with_zeros >= kSparseShare * sampled) return true;
    }
    return false;
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution::winograd
