#include "cpu/convolution/result_tile.h"

#include <utility>

#include "cpu/convolution/stage.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

Point size_in_result(const Plan& plan, Point positions, int64_t width_multiple) {
  positions[3] = round_up(positions[3], width_multiple);
  for (int axis = 0; axis < kAxes; ++axis) positions[1 + axis] *= plan[axis].phases;
  return positions;
}

}  // namespace

template <class A>
ResultTile<A>::ResultTile(const Correlation& correlation, const Point& positions, int64_t channels,
                          bool planar)
    : c(correlation),
      planar_(planar),
      interleaves_(planar && c.plan[2].phases > 1),
      size_(size_in_result(c.plan, positions, planar ? kLanes<A> : 1)),
      strides_(
          dense_strides(size_, planar ? 1 : pitch_for<A>(round_up<int64_t>(channels, kLanes<A>)))),
      channel_stride_(planar ? pitch_for<A>(volume(size_)) : 1),
      elements_(planar ? channels * channel_stride_ : size_[0] * strides_[0]),
      sums_(elements_),
      interleaved_(interleaves_ ? elements_ : 0) {
  if (!c.epilogue.activation) return;
  activator_.emplace(c.epilogue.activation);
  if (c.epilogue.parameter.data) parameter_.emplace(c.epilogue.parameter, c.result.channels());
  std::fill_n(data(), elements_, A{});  // the activation also runs over the unused lanes
}

template <class A>
void ResultTile<A>::interleave_phases(int64_t channels, int64_t extent) {
  constexpr int64_t L = kLanes<A>;
  const int64_t phases = c.plan[2].phases, row = size_[3], width = row / phases;
  for (int64_t channel = 0; channel < channels; ++channel)
    for (int64_t at = channel * channel_stride_, end = at + extent; at < end; at += row) {
      const A* from = sums_.data() + at;
      A* to = interleaved_.data() + at;
      if (phases == 2) {
        for (int64_t i = 0; i < width; i += L) {
          const Vec<A> even = load(from + i), odd = load(from + width + i);
          store(to + 2 * i, shuffle<Zip<0>>(even, odd));
          store(to + 2 * i + L, shuffle<Zip<1>>(even, odd));
        }
      } else {
        for (int64_t phase = 0; phase < phases; ++phase)
          for (int64_t i = 0; i < width; ++i) to[i * phases + phase] = from[phase * width + i];
      }
    }
}

template <class A>
void ResultTile<A>::activate(A* values, int64_t first_channel, int64_t channels, int64_t extent) {
  Activator<A>& activator = *activator_;
  const A* parameter = parameter_ ? parameter_->data() + first_channel : nullptr;
  const int64_t used = round_up<int64_t>(channels, kLanes<A>);
  if (planar_) {
    for (int64_t channel = 0; channel < channels; ++channel, values += channel_stride_) {
      if (parameter) activator.first = parameter[channel];
      activator({values, values}, extent);
    }
  } else if (parameter || used < strides_[3]) {
    for (A* end = values + extent; values < end; values += strides_[3])
      activator({values, values, nullptr, parameter}, used);
  } else {
    activator({values, values}, extent);
  }
}

template <class A>
void ResultTile<A>::write(const Tile& covered, int64_t first_channel, int64_t channels) {
  const Point& size = covered.size;
  // Up to the end of the last row in use.
  const int64_t extent = dot({size[0] - 1, size[1] - 1, size[2], 0}, strides_);
  if (interleaves_) interleave_phases(channels, extent);
  A* const values = interleaves_ ? interleaved_.data() : sums_.data();
  const Box box = box_of(c.result, size, channels, strides_, channel_stride_);
  const int64_t offset = offset_of(c.result, covered.origin, first_channel);
  if (activator_) {
    View before = c.result;
    before.data = c.epilogue.pre_activation;
    if (before.data) write_box(before, offset, values, box);
    activate(values, first_channel, channels, extent);
  }
  write_box(c.result, offset, values, box);
}

template <class A>
A* ResultTile<A>::sums_in_place() const {
  const bool keeps = activator_ && c.epilogue.pre_activation;
  return static_cast<A*>(keeps ? c.epilogue.pre_activation : c.result.data);
}

template <class A>
void ResultTile<A>::activate_in_place(const Tile& covered, int64_t first_channel,
                                      int64_t channels) {
  const A* parameter = parameter_ ? parameter_->data() + first_channel : nullptr;
  const Point strides = strides_of(c.result);
  Point size = covered.size;
  int64_t length = channels;
  for (int axis = kAxes; axis >= 0 && !parameter; --axis)
    if (strides[axis] == length) length *= std::exchange(size[axis], 1);
  runs_.clear();
  append_offsets(runs_, offset_of(c.result, covered.origin, first_channel), size, strides);
  for (const int64_t at : runs_)
    (*activator_)({c.result.as<A>() + at, sums_in_place() + at, nullptr, parameter}, length);
}

template class ResultTile<float>;
template class ResultTile<double>;

}  // namespace torchnnx::TORCHNNX_ISA::convolution
