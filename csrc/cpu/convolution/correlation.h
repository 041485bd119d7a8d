// The sum that both the forward pass and the data gradient are.
#pragma once

#include "core/convolution.h"
#include "cpu/convolution/boxes.h"
#include "cpu/convolution/plan.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// result[n, g, o] = bias[g, o] + the sum over i and the plan's taps of source[n, g, i] * weight.
struct Correlation {
  Plan plan;
  View source, result, bias;
  View weight;  // its first two strides are those of o and i
  int64_t groups, group_stride;
  Algorithm algorithm;
  Epilogue epilogue;

  int64_t inputs() const { return source.channels() / groups; }
  int64_t outputs() const { return result.channels() / groups; }

  int64_t phase_count() const { return plan[0].phases * plan[1].phases * plan[2].phases; }
  PerAxis phase(int64_t index) const {
    const int64_t height = plan[1].phases, width = plan[2].phases;
    return {index / width / height, index / width % height, index % width};
  }

  // A tile of positions as a box of the result.
  Tile covered_by(Tile tile) const {
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t phases = plan[axis].phases, origin = tile.origin[1 + axis] *= phases;
      tile.size[1 + axis] = std::min(tile.size[1 + axis] * phases, result.size[2 + axis] - origin);
    }
    return tile;
  }

  // Reads weights as [input][tap][output], with the outputs padded to `width` with zeros.
  template <class A>
  void read_weights(int64_t offset, int64_t inputs, Span outputs, int64_t width, A* to) const {
    if (outputs.size < width) std::fill_n(to, inputs * weight.pixels() * width, A{});
    read_box(weight, offset, to, box_of_weights(weight, inputs, outputs, width));
  }
};

// A bias or a parameter with room for a vector load at any channel; zeros if it is absent.
template <class A>
struct ChannelValues : cpu::Scratch<A> {
  ChannelValues(const View& values, int64_t channels) : cpu::Scratch<A>(channels + kLanes<A>) {
    std::fill_n(this->data(), channels + kLanes<A>, A{});
    if (values.data) read_box(values, 0, this->data(), {Span{channels, values.stride[1], 1}});
  }
};

template <class A>
void correlate(const Context& context, const Correlation& correlation);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
