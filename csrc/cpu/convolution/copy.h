// Strided copies between a tensor and a kernel's buffer, converting half types on the way.
#pragma once

#include <array>

#include "cpu/convolution/plan.h"
#include "cpu/lookahead.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// One axis of a copy, with its stride in the tensor and in the buffer.
struct Span {
  int64_t size = 1, in_tensor = 0, in_buffer = 0;
};
using Box = std::array<Span, 2 + kAxes>;

// Some pixels and channels of a tensor, in a buffer with the given strides.
inline Box box_of(const View& tensor, const Point& size, int64_t channels, const Point& strides,
                  int64_t channel_stride) {
  const Point own = strides_of(tensor);
  const auto span = [&](int axis) { return Span{size[axis], own[axis], strides[axis]}; };
  return {span(3), span(2), span(1), span(0), Span{channels, tensor.stride[1], channel_stride}};
}

// Some weights, in a buffer that is [input][tap][output] with `pitch` elements to a tap.
inline Box box_of_weights(const View& weight, int64_t inputs, Span outputs, int64_t pitch) {
  const Point kernel = {inputs, weight.size[2], weight.size[3], weight.size[4]},
              in_buffer = dense_strides(kernel, pitch);
  const auto span = [&](int axis) {
    return Span{kernel[axis], weight.stride[1 + axis], in_buffer[axis]};
  };
  return {outputs, span(3), span(2), span(1), span(0)};
}

// `offset` is where the box starts in the tensor. A is the accumulator type of its dtype.
template <class A>
void read_box(const View& tensor, int64_t offset, A* buffer, const Box& box);
template <class A>
void write_box(const View& tensor, int64_t offset, const A* buffer, const Box& box);

// Adds the memory of a box to what is fetched early, if it is few runs of whole cache lines.
void look_ahead(Lookahead& lookahead, const View& tensor, int64_t offset, Box box);

inline void look_ahead(Lookahead& lookahead, const View& tensor, const Tile& pixels,
                       Range channels) {
  look_ahead(lookahead, tensor, offset_of(tensor, pixels.origin, channels.first),
             box_of(tensor, pixels.size, channels.count, {}, 0));
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
