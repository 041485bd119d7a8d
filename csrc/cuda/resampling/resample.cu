// A thread gathers one pack of an output position, so the transpose needs no atomics either. It
// computes its own taps: nothing is copied from the host, or kept between calls.
#include "core/resampling/taps.h"
#include "cuda/indexing.h"
#include "cuda/pack.h"

namespace torchnnx::cuda {
namespace {

template <class A, class I>
struct Axis {
  AxisTaps<A, I> taps;
  const A* totals;  // of an antialiased axis's rows, which take too long to sum for every tap
  Divider<I> by_written;
  I read;
};

template <class A, class I>
struct Positions {
  Axis<A, I> axis[kAxes];
  Divider<I> by_packs;
  I inner, count;
  A fill;
};

template <class A>
TORCHNNX_KERNEL void sum_rows(AxisTaps<A> taps, A* totals, int64_t count) {
  for (const int64_t output : GridStride<int64_t>(count))
    totals[output] = taps.total(taps.row(output));
}

// The terms of one position along one axis.
template <bool Transposed, class A, class I>
class Terms {
 public:
  TORCHNNX_DEVICE Terms(const Axis<A, I>& axis, I position) : axis_(axis), position_(position) {
    if constexpr (Transposed)
      list_ = axis.taps.readers(position), count_ = list_.count;
    else
      list_ = axis.taps.row(position), count_ = list_.end - list_.first;
  }

  // The sum of weight * term(source).
  template <int N, class Term>
  TORCHNNX_DEVICE Pack<A, N> sum(A fill, Term term) const {
    Pack<A, N> sums = filled<N>(count_ > 0 && !Transposed ? A(-0.0) : fill);
    TORCHNNX_NO_UNROLL
    for (I j = 0; j < count_; ++j) {
      I source;
      A weight;
      if constexpr (Transposed) {
        source = axis_.taps.reader(list_, j);
        if (source < 0) continue;
        weight = axis_.taps.weight(axis_.taps.row(source), position_);
      } else {
        weight = axis_.taps.weight(list_, source = list_.first + j);
      }
      if (axis_.totals) weight /= axis_.totals[Transposed ? source : position_];
      const Pack<A, N> values = term(source);
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) sums[i] = multiply_add(values[i], weight, sums[i]);
    }
    return sums;
  }

 private:
  const Axis<A, I>& axis_;
  I position_, count_;
  std::conditional_t<Transposed, typename AxisTaps<A, I>::Readers, typename AxisTaps<A, I>::Row>
      list_;
};

template <class T, int N, class I, bool Transposed>
TORCHNNX_KERNEL_FOR(2)
void resample_packs(const TORCHNNX_GRID_CONSTANT Positions<Accumulator<T>, I> positions, const T* x,
                    T* result) {
  using Along = Terms<Transposed, Accumulator<T>, I>;
  const auto* const axis = positions.axis;
  for (const I item : GridStride<I>(positions.count)) {
    I outer = item;
    const T* const from = x + positions.by_packs.split_off(outer) * N;
    const Along across(axis[2], axis[2].by_written.split_off(outer));
    const Along down(axis[1], axis[1].by_written.split_off(outer));
    const Along deep(axis[0], axis[0].by_written.split_off(outer));
    store(result + item * N, deep.template sum<N>(positions.fill, [&](I plane) {
      plane += outer * axis[0].read;
      return down.template sum<N>(positions.fill, [&](I line) {
        line += plane * axis[1].read;
        return across.template sum<N>(positions.fill, [&](I column) {
          return load<N>(from + (line * axis[2].read + column) * positions.inner);
        });
      });
    }));
  }
}

template <class T, int N, class I>
void run(const Context& context, const Resampling& op, int64_t written) {
  using A = Accumulator<T>;
  Positions<A, I> positions{{},
                            Divider<I>(op.inner / N),
                            static_cast<I>(op.inner),
                            static_cast<I>(written / N),
                            static_cast<A>(op.fill)};
  for (int i = 0; i < kAxes; ++i) {
    const SampledAxis& axis = op.axis[i];
    A* totals = nullptr;
    if (axis.is_antialiased()) {
      totals = static_cast<A*>(context.scratch(axis.outputs * sizeof(A)));
      launch(context, sum_rows<A>, grid_for(axis.outputs), AxisTaps<A>(axis), totals, axis.outputs);
    }
    positions.axis[i] = {AxisTaps<A, I>(axis), totals, Divider<I>(op.written(i)),
                         static_cast<I>(op.read(i))};
  }
  launch(context, op.transposed ? resample_packs<T, N, I, true> : resample_packs<T, N, I, false>,
         grid_for(positions.count), positions, static_cast<const T*>(op.x),
         static_cast<T*>(op.result));
}

// The largest number that computing the axis's taps can give.
int64_t largest_index(const SampledAxis& axis) {
  const int64_t reach = 16 * (std::max(axis.inputs, axis.outputs) + std::abs(axis.low));
  return axis.mode == Sampling::mean ? std::max(reach, axis.inputs * axis.outputs) : reach;
}

}  // namespace

void resampling::resample(const Context& context, const Resampling& op) {
  int64_t read = op.outer * op.inner, written = read, index = 0;
  for (int i = 0; i < kAxes; ++i) {
    read *= op.read(i), written *= op.written(i);
    index = std::max(index, largest_index(op.axis[i]));
  }
  with_float_type(op.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = kAccessBytes / sizeof(T);
    if (std::max({read, written, index}) >= kNarrowLimit)
      return run<T, 1, int64_t>(context, op, written);
    const bool packs =
        op.inner % N == 0 && is_aligned(op.x, op.dtype, N) && is_aligned(op.result, op.dtype, N);
    packs ? run<T, N, int>(context, op, written) : run<T, 1, int>(context, op, written);
  });
}

}  // namespace torchnnx::cuda
