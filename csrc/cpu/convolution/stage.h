// The im2col step. Where a tile's columns would repeat each source element once per tap, the stage
// holds it once, padded with zeros, so that column (position, channel,
// tap) is at the sum of three offsets.
#pragma once

#include "cpu/convolution/boxes.h"
#include "cpu/convolution/plan.h"
#include "cpu/scratch.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

enum class Arrangement {
  planar,
  planar_vectors,  // neighbouring positions along the width are neighbours, whatever the stride
  channels_last,
  in_place,
};

// A tap's offset in the stage, and its index in the kernel.
struct StagedTap {
  int64_t offset, index;
};
// Taps along one axis, each of which reads a fixed number of positions further than the one before.
using Series = std::vector<StagedTap>;

inline StagedTap combine(StagedTap d, StagedTap h, StagedTap w, const View& weight) {
  return {d.offset + h.offset + w.offset,
          (d.index * weight.size[3] + h.index) * weight.size[4] + w.index};
}

// Whether single elements can be read in place: none needs converting, and none is padding.
bool is_readable_in_place(const Plan& plan, const View& source);

// Where things are in the stage, the same for every tile.
struct StageLayout {
  // Along one axis, every `skip`-th source element from `offset` past a tile's origin, kept from
  // `start` on.
  struct Run {
    int64_t offset, extra, start;  // there are `extra` more of them than one tap reads over
  };
  struct Axis {
    int64_t skip = 1, stride = 0;
    int64_t spread = 1;  // kept elements from one position to the next
    std::vector<Run> runs;
    std::vector<int64_t> places;  // of the taps

    int64_t reach(int64_t positions) const { return (positions - 1) * spread + 1; }
  };

  const Plan& plan;
  const View& source;
  Arrangement arrangement;
  Axis axes[kAxes];
  Point strides;  // of a position
  int64_t channel_stride, elements;

  StageLayout(const Plan& plan, const View& source, const Point& tile_size, int64_t channels,
              Arrangement arrangement);

  // The taps of one phase in the kernel's order, along one axis or all three.
  std::vector<StagedTap> taps(int axis, int64_t phase) const;
  std::vector<StagedTap> taps(const PerAxis& phase, const View& weight) const;
  // The same taps in series of even lengths up to `longest`, which depend on the plan alone.
  std::vector<Series> series(int axis, int64_t phase, int64_t longest, int64_t spacing = 1) const;
  // The taps of one phase down the columns of the kernel, and the lengths of their series.
  std::vector<StagedTap> taps_down_columns(const PerAxis& phase, const View& weight,
                                           int64_t longest, std::vector<std::uint8_t>& runs) const;
};

// The tiling closest to `positions` whose stage fits `stage_bytes`, or at least stays small for a
// huge, dilated window.
Tiling bounded_tiling(const Plan& plan, const View& source, int64_t positions, int64_t lanes,
                      int64_t channels, int64_t stage_bytes);

// One thread's stage.
template <class A>
class Stage {
 public:
  explicit Stage(const StageLayout& layout) : layout_(layout), buffer_(layout.elements) {}

  // Returns the address that the layout's offsets count from. A vector may be loaded at any of
  // them; lanes past the tile or the channels hold junk.
  const A* load(const Tile& tile, Range channels);

 private:
  const StageLayout& layout_;
  cpu::Scratch<A> buffer_;
  bool is_fresh_ = true;
  Point padded_for_{};  // the origin of the last tile, whose padding is still in place
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
