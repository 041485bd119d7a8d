// Fetches the memory of the next task bit by bit while the current task computes.
//
// A task reads and writes in bursts and in strided order, which the processor's own prefetcher
// cannot turn into a steady stream.
#pragma once

#include <vector>

#include "core/portable.h"

namespace torchnnx::TORCHNNX_ISA {

class Lookahead {
 public:
  // Sets the pace at which the last task's steps would just have fetched all that it asked for.
  void restart() {
    pace_ = steps_ > 0 ? ceil_div(lines_, steps_) * kLine : kLine;
    stretches_.clear();
    at_ = end_ = next_ = steps_ = lines_ = 0;
  }

  // The addresses need not be valid.
  void add(std::uintptr_t begin, int64_t bytes) {
    lines_ += ceil_div(bytes, kLine);
    if (stretches_.size() > next_ && stretches_.back().end == begin)
      stretches_.back().end += bytes;
    else
      stretches_.push_back({begin, begin + bytes});
  }

  bool is_idle() const { return stretches_.empty(); }

  // To be called after every few dozen cycles of work.
  TORCHNNX_INLINE void step() {
    ++steps_;
    if (at_ >= end_) {
      if (next_ == stretches_.size()) return;
      at_ = stretches_[next_].begin / kLine * kLine;
      end_ = stretches_[next_++].end;
    }
    std::uintptr_t at = at_;
    const std::uintptr_t stop = at + pace_ < end_ ? at + pace_ : end_;
    for (; at < stop; at += kLine) __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at_ = at;
  }

 private:
  static constexpr int64_t kLine = 64;
  struct Stretch {
    std::uintptr_t begin, end;
  };

  std::vector<Stretch> stretches_;
  std::size_t next_ = 0;
  std::uintptr_t at_ = 0, end_ = 0;
  int64_t pace_ = kLine, steps_ = 0, lines_ = 0;
};

}  // namespace torchnnx::TORCHNNX_ISA
