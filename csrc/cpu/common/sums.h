// Sums that threads share, in an order that does not depend on how many they are.
#pragma once

#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA {

// `count` is whole vectors.
template <class A>
void add_to(A* totals, const A* terms, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<A>)
    store(totals + i, load(totals + i) + load(terms + i));
}

// The terms of many sums are cut into slabs, whose number follows from the shapes alone. Each slab
// has sums of its own, which any thread may fill, and these are added in the order of the slabs.
template <class A>
class SlabSums {
 public:
  SlabSums(int64_t slabs, int64_t elements)
      : slabs_(slabs), pitch_(round_up<int64_t>(elements, kLanes<A>)), sums_(slabs * pitch_) {}

  A* operator[](int64_t slab) const { return sums_.data() + slab * pitch_; }

  // Leaves the totals in the first slab's place, and returns that.
  A* add_up(const Context& context) const {
    constexpr int64_t L = kLanes<A>;
    cpu::parallel_for(context, pitch_ / L, 0.25 * (slabs_ - 1) * pitch_,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t slab = 1; slab < slabs_; ++slab)
                          add_to(&sums_[begin * L], (*this)[slab] + begin * L, (end - begin) * L);
                      });
    return sums_.data();
  }

 private:
  int64_t slabs_, pitch_;
  cpu::Scratch<A> sums_;
};

}  // namespace torchnnx::TORCHNNX_ISA
