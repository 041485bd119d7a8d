// Long sums for many outputs. A block sums one chunk of the positions for a few outputs, and a
// second kernel adds the chunks' totals. The cut depends on the sizes alone, never on the device.
#pragma once

#include "cuda/indexing.h"
#include "cuda/reduce.h"

namespace torchnnx::cuda {

// A block has one column of threads per output, and its rows take the positions in turn.
class Chunks {
 public:
  // There are `passes` independent sums of this shape. Neighbouring threads take neighbouring
  // outputs if `outputs_innermost`, or where there are too few positions to occupy a block. Each
  // position is as much work as `cost` of the usual ones.
  Chunks(int64_t outputs, int64_t passes, int64_t positions, bool outputs_innermost, int cost = 1)
      : outputs_(outputs), positions_(positions) {
    while (columns() < std::min(outputs, kMostColumns) &&
           (outputs_innermost || rows() / 2 >= positions))
      ++column_bits_;
    const int64_t tiles = ceil_div<int64_t>(outputs, columns());
    const int64_t worthwhile = ceil_div<int64_t>(positions * cost, rows() * kPositionsPerThread);
    const int64_t wanted =
        std::min({worthwhile, ceil_div(kEnoughJobs, tiles * passes), kMostChunks});
    length_ = std::max<int64_t>(ceil_div(positions, std::max<int64_t>(wanted, 1)), 1);
    length_ = round_up<int64_t>(length_, rows());
    count_ = std::max<int64_t>(ceil_div(positions, length_), 1);
    jobs_ = tiles * passes * count_;
    by_tiles_ = Divider<int64_t>(tiles);
    by_passes_ = Divider<int64_t>(passes);
  }

  TORCHNNX_INLINE int columns() const { return 1 << column_bits_; }
  TORCHNNX_INLINE int rows() const { return kBlock >> column_bits_; }
  int64_t count() const { return count_; }

  // For threads that each hold N sums of type A.
  template <class A, int N>
  Grid grid() const {
    return {std::min(jobs_, kMaxBlocks), kBlock, block_sum_bytes<A, N>(columns())};
  }

  // One thread's share of a block's job: positions first, first + rows(), ... before `end`.
  template <class I>
  struct Job {
    I chunk, pass, first_output, output, first, end;
  };

  // Every thread of a block gets every one of its jobs; those without an output get no positions.
  template <class I, class Body>
  TORCHNNX_DEVICE void for_each_job(Body&& body) const {
    for (int64_t job = blockIdx.x; job < jobs_; job += gridDim.x) {
      int64_t chunk = job;
      const int64_t pass = by_passes_.split_off(chunk);
      const int64_t first_output = by_tiles_.split_off(chunk) << column_bits_;
      const int64_t output = first_output + (threadIdx.x & (columns() - 1));
      const int64_t begin = chunk * length_;
      const int64_t end = begin + length_ < positions_ ? begin + length_ : positions_;
      body(Job<I>{I(chunk), I(pass), I(first_output), I(output),
                  I(begin + (threadIdx.x >> column_bits_)), I(output < outputs_ ? end : 0)});
    }
  }

  // Sums the threads' values down each column, and calls emit(output, i, total).
  template <class I, class A, int N, class Emit>
  TORCHNNX_DEVICE void sum(const Job<I>& job, const Array<A, N>& values, Emit&& emit) const {
    block_sum(values, columns(), [&](int column, int i, A total) {
      if (job.first_output + column < outputs_) emit(job.first_output + column, i, total);
    });
  }

 private:
  static constexpr int64_t kMostColumns = 16;
  static constexpr int64_t kPositionsPerThread = 8;  // what makes a block's sum worth its cost
  static constexpr int64_t kEnoughJobs = 2048;       // several waves on the largest devices
  static constexpr int64_t kMostChunks = 512;

  int column_bits_ = 0;
  int64_t outputs_, positions_, length_, count_, jobs_;
  Divider<int64_t> by_tiles_, by_passes_;
};

// result[i] = the sum of partials[chunk][i], which have the accumulator's type.
void add_chunks(const Context&, DType, const void* partials, int64_t chunks, int64_t size,
                void* result);

// Where the chunks' totals go: to scratch, or straight to the dense result if there is one chunk.
template <class T>
class Totals {
  using A = Accumulator<T>;

 public:
  Totals(const Context& context, const Chunks& chunks, void* result, int64_t size)
      : result_(static_cast<T*>(result)), size_(size), chunks_(chunks.count()) {
    if (chunks_ > 1) partials_ = static_cast<A*>(context.scratch(chunks_ * size * sizeof(A)));
  }

  TORCHNNX_DEVICE void write(int64_t chunk, int64_t offset, A total) const {
    if (partials_)
      partials_[chunk * size_ + offset] = total;
    else
      result_[offset] = static_cast<T>(total);
  }

  // To be enqueued after the kernel that writes.
  void finish(const Context& context, DType dtype) const {
    if (partials_) add_chunks(context, dtype, partials_, chunks_, size_, result_);
  }

 private:
  T* result_;
  A* partials_ = nullptr;
  int64_t size_, chunks_;
};

}  // namespace torchnnx::cuda
