#include "cpu/pooling/tiling.h"

#include <algorithm>

#include "cpu/common/tuning.h"
#include "cpu/pooling/lanes.h"
#include "cpu/scratch.h"

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

using namespace tuning::pooling;

int64_t box_vectors() { return box_bytes() / kVectorBytes; }
constexpr int64_t kLargestBoxVectors = kLargestBoxBytes / kVectorBytes;
constexpr int64_t kWidestStaged = kWidestStagedBytes / kVectorBytes;
constexpr int64_t kWidestInPlace = kWidestInPlaceBytes / kVectorBytes;

int64_t halo(const WindowAxis& axis) { return std::max<int64_t>(0, axis.extent() - axis.stride); }

// The larger side of a box with so many outputs.
int64_t box_size(const WindowAxis& axis, int64_t outputs) {
  return std::max(outputs, std::min(axis.input, outputs * axis.stride + halo(axis)));
}

// Smaller boxes would spend their time on what they share with their neighbours.
int64_t fewest_outputs(const WindowAxis& axis, bool is_row) {
  const int64_t inputs = std::max(3 * halo(axis), is_row ? kShortestRow : 1);
  return std::min(axis.output, ceil_div(inputs, axis.stride));
}

}  // namespace

Tiling::Tiling(const Window& window, const View& x, const View& y, Direction direction, int threads)
    : window(window),
      direction(direction),
      channels_last_(!x.is_contiguous() || !y.is_contiguous()),
      image_{x.pixels(), y.pixels()} {
  with_any_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    value_bytes = sizeof(Computed<T>);
    converts = !std::is_same_v<T, Computed<T>>;
  });
  vector_lanes = kVectorBytes / value_bytes;
  pixel_stride = channels_last_ ? x.channels() : 1;
  lanes_ = channels_last_ ? x.channels() : x.batch() * x.channels();
  int64_t samples = channels_last_ ? x.batch() : 1;
  WindowAxis& depth = this->window.axis[0];
  if (depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.low == 0)
    depth = {samples, samples}, samples = 1;
  choose_boxes();
  std::copy_n(boxes_, kAxes, slots_);
  if (!channels_last_ && lanes_ < vector_lanes) choose_bands();
  if (!converts && staging_is_wasted()) {
    band_axis_ = -1;
    std::copy_n(boxes_, kAxes, slots_);
    stages_only_outputs = !channels_last_ && direction == Direction::forward &&
                          image_[kOutput] < std::min(lanes_, vector_lanes);
    if (!stages_only_outputs) vector_lanes = 1;
    group_lanes_ = channels_last_ ? lanes_ : vector_lanes;
  }
  while (true) {
    groups_ = ceil_div(lanes_, group_lanes_);
    tasks_ = samples * groups_ * slots_[0] * slots_[1] * slots_[2];
    // Only an idle thread is worth sharing cache lines for.
    const bool is_line = channels_last_ && group_lanes_ * value_bytes <= cpu::kCacheLine;
    if (threads == 1 || tasks_ >= (is_line ? 1 : 2) * threads || group_lanes_ == vector_lanes ||
        vector_lanes == 1)
      break;
    group_lanes_ = round_up(group_lanes_ / 2, vector_lanes);
  }
  if (x.numel() * size_of(x.dtype) <= cached_bytes()) return;
  if (direction == Direction::forward && channels_last_ && !converts && groups_ == 1)
    fetching = Fetching::along_rows;
  else if (vector_lanes > 1 && !stages_only_outputs)
    fetching = Fetching::next_task;
}

void Tiling::choose_boxes() {
  // Channels-last pixels are kept whole if the smallest box allows, and contiguous images whole.
  double pixels = 1;
  for (int a = 0; a < kAxes; ++a) {
    const WindowAxis& axis = window.axis[a];
    pixels *= box_size(axis, channels_last_ ? fewest_outputs(axis, a == kAxes - 1) : axis.output);
  }
  const double fitting = channels_last_
                             ? std::clamp<double>(kLargestBoxVectors / pixels, 4, kWidestInPlace)
                             : std::min<double>(box_vectors() / pixels, kWidestStaged);
  int64_t vectors = 1;
  while (2 * vectors <= fitting) vectors *= 2;
  vectors = std::min(vectors, ceil_div(lanes_, vector_lanes));
  group_lanes_ = vectors * vector_lanes;

  for (int a = 0; a < kAxes; ++a) box_outputs_[a] = window.axis[a].output;
  for (int a = 0; a < kAxes; ++a) {
    const WindowAxis& axis = window.axis[a];
    int64_t room = box_vectors() / vectors;
    for (int other = 0; other < kAxes; ++other)
      if (other != a) room /= box_size(window.axis[other], box_outputs_[other]);
    boxes_[a] = 1;
    if (box_size(axis, axis.output) <= room) continue;
    const int64_t outputs =
        std::max(fewest_outputs(axis, a == kAxes - 1), (room - halo(axis)) / axis.stride);
    box_outputs_[a] = ceil_div(axis.output, ceil_div(axis.output, outputs));
    boxes_[a] = ceil_div(axis.output, box_outputs_[a]);
  }
}

bool Tiling::staging_is_wasted() const {
  if (channels_last_) return lanes_ % vector_lanes != 0;
  double box = 1, inputs_to_a_tap = 1;
  for (int a = 0; a < kAxes; ++a) {
    const WindowAxis& axis = window.axis[a];
    box *= box_size(axis, box_outputs_[a]);
    inputs_to_a_tap *= std::max(1.0, 1.0 * std::min(axis.stride, axis.input) / axis.kernel);
  }
  if (direction == Direction::forward && inputs_to_a_tap >= kSparseStride) return true;
  const bool has_idle_lanes = 2 * lanes_ <= vector_lanes && band_axis_ < 0;
  return box > kLargestBoxVectors || (has_idle_lanes && box > box_vectors() / 2);
}

void Tiling::choose_bands() {
  const int a = static_cast<int>(std::max_element(boxes_, boxes_ + kAxes) - boxes_);
  const WindowAxis& axis = window.axis[a];
  const int64_t first = ceil_div(axis.low, axis.stride) + overlapping_outputs(axis);
  const int64_t end = floor_div(axis.input + axis.low - halo(axis), axis.stride);
  alike_ = {ceil_div(first, box_outputs_[a]),
            std::min(boxes_[a] - 1, floor_div(end, box_outputs_[a]))};
  const int64_t banded = lanes_ * ceil_div(alike_.size(), vector_lanes);
  if (alike_.size() <= 0 || banded >= alike_.size()) return;
  band_axis_ = a;
  slots_[a] += banded - alike_.size();
}

// The slots along the band axis are the border boxes, then each plane's groups of bands.
void Tiling::place_band(int64_t slot, Task& task) const {
  const int a = band_axis_;
  const int64_t borders = boxes_[a] - alike_.size();
  if (slot < borders) {
    task.box[a] = slot < alike_.begin ? slot : slot + alike_.size();
    return;
  }
  const int64_t groups = ceil_div(alike_.size(), vector_lanes), plane = (slot - borders) / groups;
  task.box[a] = alike_.begin + (slot - borders) % groups * vector_lanes;
  task.lanes = std::min(vector_lanes, alike_.end - task.box[a]);
  task.lane_stride[kInput] = box_outputs_[a] * window.axis[a].stride;
  task.lane_stride[kOutput] = box_outputs_[a];
  for (int inner = a + 1; inner < kAxes; ++inner) {
    task.lane_stride[kInput] *= window.axis[inner].input;
    task.lane_stride[kOutput] *= window.axis[inner].output;
  }
  for (Side side : {kInput, kOutput}) task.offset[side] = plane * image_[side];
}

Task Tiling::task(int64_t index) const {
  const auto take = [&](int64_t count) { return std::exchange(index, index / count) % count; };
  // Neighbouring tasks are neighbours in memory.
  Task task;
  const int64_t inner = channels_last_ ? take(groups_) : 0;
  for (int a = kAxes - 1; a >= 0; --a) task.box[a] = take(slots_[a]);
  const int64_t first = (channels_last_ ? inner : index) * group_lanes_;
  task.lanes = std::min(group_lanes_, lanes_ - first);
  task.staged = vector_lanes > 1 && (!channels_last_ || converts);
  for (Side side : {kInput, kOutput}) {
    task.offset[side] =
        channels_last_ ? index * image_[side] * lanes_ + first : first * image_[side];
    task.lane_stride[side] = channels_last_ ? 1 : image_[side];
  }
  if (band_axis_ >= 0) place_band(task.box[band_axis_], task);
  return task;
}

Span Tiling::outputs(int axis, int64_t box) const {
  const int64_t begin = box * box_outputs_[axis];
  return {begin, std::min(begin + box_outputs_[axis], window.axis[axis].output)};
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
