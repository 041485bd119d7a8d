// Cutting a pooling call into tasks: a cache-sized box of pixels, for a group of vector lanes.
//
// The kernels see one layout only, in which each pixel is a few whole vectors. A channels-last
// tensor of the right type has it already. Any other is staged: a contiguous one is transposed so
// that the lanes are planes or, where there are too few of those, equal bands of one plane.
//
// Where staging would mostly copy gaps or idle lanes, or outgrow the cache, `vector_lanes` is 1.
// The tensors then stay in place, and a vector's lanes are neighbouring targets, however far apart,
// unless a pixel's channels fill a vector.
// But a plane of very few windows has too few of those. The lanes are then planes again, and only
// the outputs are staged.
#pragma once

#include "cpu/pooling/plan.h"

namespace torchnnx::TORCHNNX_ISA::pooling {

struct Task {
  int64_t box[kAxes];  // which box along each axis
  int64_t lanes;
  int64_t offset[2], lane_stride[2];  // by Side; the offset is that of lane 0's whole image
  bool staged;
};

// How an input that outgrows the cache is fetched early. Whole pixels that are read in place make
// steady streams, and fetching those a task ahead only brings each line to the first level twice.
enum class Fetching { none, next_task, along_rows };

class Tiling {
 public:
  // `x` and `y` give the shapes, the layout and the dtype. No result depends on the cuts.
  Tiling(const Window& window, const View& x, const View& y, Direction direction, int threads);

  int64_t tasks() const { return tasks_; }
  Task task(int64_t index) const;
  Span outputs(int axis, int64_t box) const;

  Window window;  // with the batch as its depth axis, where that lets a box hold several samples
  const Direction direction;
  int64_t value_bytes, vector_lanes;  // of the type that is computed in
  int64_t pixel_stride;
  bool converts;  // whether the tensors hold another type than that
  bool stages_only_outputs = false;
  Fetching fetching = Fetching::none;

 private:
  void choose_boxes();
  void choose_bands();
  bool staging_is_wasted() const;
  void place_band(int64_t slot, Task& task) const;

  bool channels_last_;
  int64_t image_[2];             // pixels, by Side
  int64_t lanes_, group_lanes_;  // of a sample if channels-last, else of the whole tensor
  int64_t groups_;
  int64_t box_outputs_[kAxes], boxes_[kAxes];
  int band_axis_ = -1;
  Span alike_;  // the boxes along band_axis_ that meet no border
  int64_t slots_[kAxes], tasks_;
};

}  // namespace torchnnx::TORCHNNX_ISA::pooling
