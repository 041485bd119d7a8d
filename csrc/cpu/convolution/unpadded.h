// The depthwise product under a small window, on channels-last pixels that have no padding around
// them: a tensor itself, or a copy of its whole planes. A stage would cost as much as the products.
// It takes a column of positions at a time through all the channels, so that each row is read and
// written in order.
#pragma once

#include "cpu/convolution/boxes.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

constexpr int kMostUnpaddedTaps = 9;

inline bool has_small_window(const Plan& plan) {
  return plan[1].positions() >= 3 &&
         plan[0].taps.size() * plan[1].taps.size() * plan[2].taps.size() <= kMostUnpaddedTaps;
}

inline int64_t larger_plane(const Plan& plan) {
  int64_t source = 1, result = 1;
  for (const AxisPlan& axis : plan) source *= axis.source, result *= axis.positions() * axis.phases;
  return std::max(source, result);
}

inline bool has_small_planes(const Plan& plan) { return larger_plane(plan) <= tuned::kSmallPlane; }

// The channels to a task, if no tensor is copied or if some is.
template <class A>
int64_t unpadded_channels(const Plan& plan, int64_t channels, bool copies) {
  return even_part(channels,
                   copies && larger_plane(plan) > tuned::kTinyPlane ? tuned::kCopiedChannels
                                                                    : tuned::kStreamedChannels,
                   kLanes<A>);
}

// In place, a task's last vector overlaps the one before it, so it needs a whole vector.
template <class A>
bool needs_no_copy(const Plan& plan, const View& tensor) {
  const int64_t channels = tensor.channels();
  return size_of(tensor.dtype) == sizeof(A) && tensor.stride[1] == 1 &&
         (channels - 1) % unpadded_channels<A>(plan, channels, false) + 1 >= kLanes<A>;
}

// For a depthwise layer and a tensor that it reads.
template <class A>
bool needs_no_padding(const Plan& plan, const View& tensor) {
  return has_small_window(plan) && (needs_no_copy<A>(plan, tensor) || has_small_planes(plan));
}

Tiling unpadded_tiling(int64_t batch, const Plan& plan, int64_t positions, bool copies);

// Pixels of adjacent channels, and the strides from one to the next.
template <class A>
struct Pixels {
  A* data;
  Point strides;

  Pixels from(const Point& corner) const { return {data + dot(corner, strides), strides}; }
};

// One thread's access to the planes of a tile's samples. A copy has whole vectors to a pixel.
template <class A>
class Planes {
 public:
  Planes(const View& tensor, const Tiling& tiling, int64_t channels, bool copies);

  Pixels<const A> read(const Tile& tile, Range channels) const;

 private:
  const View& tensor_;
  bool copies_;
  Point strides_;
  cpu::Scratch<A> copy_;
};

template <class A>
class Unpadded {
 public:
  // `taps` are flat indices in the kernel. Those that follow each other down a column share loads.
  Unpadded(const Plan& plan, const View& source, const View& weight,
           const std::vector<int64_t>& taps);

  // There is at least a vector of channels, and the last may overlap the one before it.
  // `source` begins at the tile's first sample, and `result` and `y` at its first position.
  // Sets result = start + the sum of source * weights over the taps. The weights have a row `pitch`
  // long for each tap, in the same order.
  void multiply(const Tile& positions, int64_t channels, Pixels<const A> source, const A* weights,
                int64_t pitch, const A* start, Pixels<A> result) const;
  // Adds source * y, over the positions, to the sums, which have a row for each flat index.
  // An overlapping vector has its sums after the others, where it would be if it did not overlap.
  void add_products(const Tile& positions, int64_t channels, Pixels<const A> source,
                    Pixels<const A> y, A* sums, int64_t pitch) const;

 private:
  struct Run {
    PerAxis offset;  // of its first tap
    int length;
  };

  template <class Body>
  void for_each_stretch(const Tile& positions, int64_t channels, Pixels<const A> source,
                        Body body) const;

  const Plan& plan_;
  const std::vector<int64_t>& taps_;
  bool waits_for_memory_;
  std::vector<Run> runs_;
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
