// Strided copies between a tensor and a kernel's buffer, converting half types on the way.
#pragma once

#include <array>

#include "core/view.h"
#include "cpu/lookahead.h"

namespace torchnnx::TORCHNNX_ISA {

// One axis of a copy, with its stride in the tensor and in the buffer.
struct Span {
  int64_t size = 1, in_tensor = 0, in_buffer = 0;
};
using Box = std::array<Span, 2 + kAxes>;

// `offset` is where the box starts in the tensor. A is the accumulator type of its dtype.
template <class A>
void read_box(const View& tensor, int64_t offset, A* buffer, const Box& box);
template <class A>
void write_box(const View& tensor, int64_t offset, const A* buffer, const Box& box);

// Adds the memory of a box to what is fetched early, if it is few runs of whole cache lines.
void look_ahead(Lookahead& lookahead, const View& tensor, int64_t offset, Box box);

}  // namespace torchnnx::TORCHNNX_ISA
