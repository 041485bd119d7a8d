// The kernels need each element at a multiple of its size, which the tensors of a mapped checkpoint
// may not be. Such a tensor is copied for the length of one kernel, so no copy can go stale.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "bindings/backend.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace torchnnx::bindings {

// It keeps the axes' order in memory and those of stride 0, and closes any gaps.
class AlignedCopy final : public StandIn {
 public:
  // Points `tensor`, which is not empty, at the copy.
  explicit AlignedCopy(Tensor& tensor)
      : context_(backend::context_for(tensor)),
        original_(static_cast<char*>(tensor.data)),
        strides_(tensor.strides, tensor.strides + tensor.rank) {
    std::vector<int> fastest_first;
    for (int axis = 0; axis < tensor.rank; ++axis)
      if (tensor.sizes[axis] > 1 && strides_[axis] != 0) fastest_first.push_back(axis);
    std::sort(fastest_first.begin(), fastest_first.end(),
              [&](int a, int b) { return strides_[a] < strides_[b]; });

    const int64_t element = run_ = size_of(tensor.dtype);
    int64_t count = 1;
    for (const int axis : fastest_first) {
      if (loops_.empty() && strides_[axis] == count)
        run_ *= tensor.sizes[axis];
      else
        loops_.push_back({tensor.sizes[axis], strides_[axis] * element, count * element});
      strides_[axis] = count;
      count *= tensor.sizes[axis];
    }
    tensor.data = copy_.emplace(count * element).data();
    tensor.strides = strides_.data();
    move(loops_.size(), original_, copy_->data(), false);
  }

  void write_back() const override { move(loops_.size(), original_, copy_->data(), true); }

 private:
  struct Loop {
    int64_t count, original_step, copy_step;  // the steps are in bytes
  };

  void move(std::size_t loops, char* original, char* copy, bool back) const {
    if (loops > 0) {
      const Loop& loop = loops_[loops - 1];
      for (int64_t i = 0; i < loop.count; ++i)
        move(loops - 1, original + i * loop.original_step, copy + i * loop.copy_step, back);
      return;
    }
    char *const to = back ? original : copy, *const from = back ? copy : original;
    if (loops_.empty()) return cpu::parallel_copy(context_, to, from, run_);
    memcpy(to, from, run_);
  }

  const Context context_;
  char* const original_;
  std::vector<int64_t> strides_;
  int64_t run_;  // the bytes that adjoin in both
  std::vector<Loop> loops_;
  std::optional<cpu::Scratch<char>> copy_;
};

}  // namespace torchnnx::bindings
