// A tile of sums on its way to the result, through the fused activation if there is one.
#pragma once

#include <optional>
#include <vector>

#include "cpu/activation/activator.h"
#include "cpu/convolution/correlation.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// It is indexed like the result, except that a row of a planar tile holds its phases one after the
// other, each padded to whole vectors.
template <class A>
class ResultTile {
 public:
  ResultTile(const Correlation& correlation, const Point& positions, int64_t channels, bool planar);

  A* data() const { return sums_.data(); }
  const Point& strides() const { return strides_; }
  int64_t channel_stride() const { return channel_stride_; }

  void write(const Tile& covered, int64_t first_channel, int64_t channels);

  // For a product that skips the tile, whose stores then overlap its arithmetic. Its sums have the
  // result's strides, and their channels must be neighbours if there is an activation.
  A* sums_in_place() const;
  void activate_in_place(const Tile& covered, int64_t first_channel, int64_t channels);

 private:
  void interleave_phases(int64_t channels, int64_t extent);
  void activate(A* values, int64_t first_channel, int64_t channels, int64_t extent);

  const Correlation& c;
  const bool planar_, interleaves_;
  const Point size_, strides_;
  const int64_t channel_stride_, elements_;
  const cpu::Scratch<A> sums_, interleaved_;
  std::optional<Activator<A>> activator_;
  std::optional<ChannelValues<A>> parameter_;
  std::vector<int64_t> runs_;
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
