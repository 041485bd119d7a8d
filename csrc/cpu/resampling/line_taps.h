// The depth and the height, as the input's lines that make one line of the result after another.
#pragma once

#include <vector>

#include "cpu/resampling/combine.h"

namespace torchnnx::TORCHNNX_ISA::resampling {

template <class A>
class LineTaps {
 public:
  LineTaps(const AxisMap<A>& depth, const AxisMap<A>& height) : depth_(depth), height_(height) {}

  void seek(int64_t line) {
    y_ = line % height_.outputs, line /= height_.outputs;
    z_ = line % depth_.outputs, plane_ = line / depth_.outputs * depth_.inputs;
  }

  // How many of the next lines have the first one's taps, each a line further on.
  int64_t alike_ahead() const { return height_.end_of_alike(y_) - y_; }

  // The taps of the first of `count` lines, which it passes. The sources count from the line
  // `first`.
  TORCHNNX_INLINE Taps<A> next(int64_t& first, int64_t count = 1) {
    const Taps<A> deep = Taps<A>::of(depth_, z_, plain_[0]);
    Taps<A> taps = Taps<A>::of(height_, y_, plain_[1]);
    first = plane_ * height_.inputs;
    if (deep.is_copy())
      first += *deep.sources * height_.inputs;
    else
      taps = product(deep, taps);
    if ((y_ += count) == height_.outputs && (y_ = 0, ++z_ == depth_.outputs))
      z_ = 0, plane_ += depth_.inputs;
    return taps;
  }

 private:
  Taps<A> product(Taps<A> deep, Taps<A> high) {
    sources_.clear(), weights_.clear();
    for (int64_t i = 0; i < deep.count; ++i) {
      for (int64_t j = 0; j < high.count; ++j) {
        sources_.push_back(deep.sources[i] * height_.inputs + high.sources[j]);
        weights_.push_back(deep.weights[i] * high.weights[j]);
      }
    }
    return {sources_.data(), weights_.data(), deep.count * high.count};
  }

  const AxisMap<A>&depth_, &height_;
  int64_t plane_ = 0, z_ = 0, y_ = 0, plain_[2] = {};
  std::vector<int64_t> sources_;
  std::vector<A> weights_;
};

}  // namespace torchnnx::TORCHNNX_ISA::resampling
