// Parts of a layer's tensors, as the boxes that a copy takes.
#pragma once

#include "cpu/common/copy.h"
#include "cpu/convolution/plan.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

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

inline void look_ahead(Lookahead& lookahead, const View& tensor, const Tile& pixels,
                       Range channels) {
  look_ahead(lookahead, tensor, offset_of(tensor, pixels.origin, channels.first),
             box_of(tensor, pixels.size, channels.count, {}, 0));
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
