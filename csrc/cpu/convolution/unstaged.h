// The diagonal product straight from a channels-last tensor. Under a small window it waits for
// memory, and a stage would leave the memory idle while it computes.
#pragma once

#include "core/context.h"
#include "cpu/convolution/plan.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

constexpr int64_t kMostUnstagedTaps = 9;

// For a depthwise layer and one of its tensors. In a small image, borders would cut the rows short.
template <class A>
bool needs_no_stage(const Plan& plan, int64_t taps, const View& tensor) {
  const bool is_large = std::max(plan[2].source, plan[2].result) >= 40 && plan[1].source > 1;
  return is_large && taps <= kMostUnstagedTaps && size_of(tensor.dtype) == sizeof(A) &&
         tensor.stride[1] == 1 && tensor.channels() % kLanes<A> == 0;
}

// Pixels of adjacent channels, and the strides from one position to the next.
template <class A>
struct Pixels {
  A* data;
  Point strides;
};

// One thread's view of the source, for up to `channels` channels at a time.
template <class A>
class Unstaged {
 public:
  Unstaged(const Plan& plan, const View& source, const View& weight, int64_t channels);

  // `taps` are flat indices in the kernel. In `weights` and `sums`, each has a row `pitch` long.
  // Sets result = start + the sum of source * weights over the taps, in their order.
  void multiply(const Tile& positions, Range channels, const std::vector<int64_t>& taps,
                const A* weights, int64_t pitch, const A* start, Pixels<A> result) const;
  // Adds source * y, over the positions, to the sums of every tap.
  void add_products(const Tile& positions, Range channels, Pixels<const A> y, A* sums,
                    int64_t pitch) const;

 private:
  template <class Body>
  void for_each_stretch(const Tile& positions, int64_t channel, const int64_t* taps, int count,
                        Body body) const;

  const Plan& plan_;
  const View& source_;
  int taps_;
  PerAxis offsets_[kMostUnstagedTaps];  // by flat index
  cpu::Scratch<A> zeros_;
};

template <class A>
void unstaged_filter_gradient(const Context& context, const Plan& plan, const View& x,
                              const View& y, const View& weight);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
