// Which threads share a group. From the lowest, the bits of a thread's index choose its columns in
// the group, the group, and its rows. They follow from a group's shape alone.
#pragma once

#include "core/normalization.h"
#include "cuda/indexing.h"

namespace torchnnx::cuda {

class Teams {
 public:
  int64_t groups, parts, jobs;  // a job is one part of a few neighbouring groups

  explicit Teams(const Normalization& op)
      : groups(op.blocks * op.groups()), rows_(op.rows), columns_(op.columns), width_(op.width) {
    column_bits_ =
        std::max(bits_for(op.width, kWarpBits), bits_for(op.width / kPerThread, kBlockBits));
    row_bits_ = bits_for(op.rows / kPerThread, kBlockBits - std::max(column_bits_, kWarpBits));
    group_bits_ = kBlockBits - column_bits_ - row_bits_;

    const int64_t column_steps = ceil_div<int64_t>(op.width, 1 << column_bits_);
    const int64_t row_steps = ceil_div<int64_t>(op.rows, 1 << row_bits_);
    const int64_t steps = std::max(kMostPerThread, ceil_div(column_steps * row_steps, kMostParts));
    part_width_ = std::min(column_steps, steps) << column_bits_;
    part_rows_ = std::max<int64_t>(steps / column_steps, 1) << row_bits_;
    by_column_parts_ = Divider<int64_t>(ceil_div(op.width, part_width_));
    parts = by_column_parts_.divisor() * ceil_div(op.rows, part_rows_);
    jobs = parts * ceil_div<int64_t>(groups, 1 << group_bits_);
    by_parts_ = Divider<int64_t>(parts);
    by_groups_ = Divider<int64_t>(op.groups());
  }

  TORCHNNX_DEVICE int size() const { return kBlock >> group_bits_; }
  TORCHNNX_DEVICE int rank() const { return row_lane() << column_bits_ | column_lane(); }

  // Past the last group, a thread keeps its block company on that group, with no elements.
  struct Share {
    int64_t group, part, first_row, end_row, first_column, end_column;
    bool is_real;
  };

  TORCHNNX_DEVICE Share share(int64_t job) const {
    const int64_t part = by_parts_.split_off(job);
    const int64_t wanted =
        job << group_bits_ | (threadIdx.x >> column_bits_ & ((1 << group_bits_) - 1));
    const int64_t group = wanted < groups ? wanted : groups - 1;
    int64_t block = group, row_part = part;
    const int64_t left = by_groups_.split_off(block) * width_, top = block * rows_;
    const int64_t column = by_column_parts_.split_off(row_part) * part_width_;
    const int64_t row = row_part * part_rows_;
    return {group,
            part,
            top + row + row_lane(),
            wanted < groups ? top + (row + part_rows_ < rows_ ? row + part_rows_ : rows_) : 0,
            left + column + column_lane(),
            left + (column + part_width_ < width_ ? column + part_width_ : width_),
            wanted < groups};
  }

  // Calls body(offset, column).
  template <class Body>
  TORCHNNX_DEVICE void for_each_element(const Share& share, Body&& body) const {
    for (int64_t row = share.first_row; row < share.end_row; row += 1 << row_bits_)
      for (int64_t column = share.first_column; column < share.end_column;
           column += 1 << column_bits_)
        body(row * columns_ + column, column);
  }

  // Gives every thread its team's totals. All must call it, with shared memory for all their sums.
  template <class Pass, class Sums>
  TORCHNNX_DEVICE void merge(Sums& sums) const {
    using A = std::decay_t<decltype(sums[0])>;
    for (int distance = 1; distance < kWarp && distance < 1 << column_bits_; distance *= 2) {
      const Sums other = shuffle_xor(sums, distance);
      TORCHNNX_UNROLL
      for (int i = 0; i < Pass::kSums; ++i) sums[i] = Pass::merge(i, sums[i], other[i]);
    }
    const int warps = ~(((1 << group_bits_) - 1) << column_bits_) & (kBlock - kWarp);  // of a team
    if (warps == 0) return;
    A* const shared = shared_memory<A>();
    const int thread = threadIdx.x;
    TORCHNNX_UNROLL
    for (int i = 0; i < Pass::kSums; ++i) {
      shared[i * kBlock + thread] = sums[i];
      sums[i] = Pass::template start<A>(i);
    }
    __syncthreads();
    for (int other = thread % kWarp; other < kBlock; other += kWarp) {
      if ((other ^ thread) & ~warps) continue;
      TORCHNNX_UNROLL
      for (int i = 0; i < Pass::kSums; ++i)
        sums[i] = Pass::merge(i, sums[i], shared[i * kBlock + other]);
    }
    __syncthreads();
  }

 private:
  static constexpr int kWarpBits = 5, kBlockBits = 8;
  static constexpr int64_t kPerThread = 8, kMostPerThread = 64, kMostParts = 256;

  static int bits_for(int64_t count, int most) {
    int bits = 0;
    while (bits < most && int64_t{1} << bits < count) ++bits;
    return bits;
  }
  TORCHNNX_DEVICE int column_lane() const { return threadIdx.x & ((1 << column_bits_) - 1); }
  TORCHNNX_DEVICE int row_lane() const { return threadIdx.x >> (kBlockBits - row_bits_); }

  int64_t rows_, columns_, width_, part_rows_, part_width_;
  int column_bits_, group_bits_, row_bits_;
  Divider<int64_t> by_parts_, by_column_parts_, by_groups_;
};

}  // namespace torchnnx::cuda
