// Sums over all axes but one: short runs in vectors, then their totals in float64, in a fixed
// order. `produce(offset, count)` may write each stretch of x just before it is read.
#include <numeric>

#include "core/activation.h"
#include "cpu/activation/activator.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

using namespace tuning::channel_sum;

constexpr int kAccumulators = 4;  // independent vector sums

template <class V>
TORCHNNX_INLINE void add_to(double* totals, V sum) {
  constexpr int kStep = kLanes<double>;
  Lane<V> lanes[kWidth<V>];
  store(lanes, sum);
  TORCHNNX_UNROLL
  for (int i = 0; i < kWidth<V>; i += kStep)
    store(totals + i, load(totals + i) + convert<Vec<double>>(load<Lane<V>, kStep>(lanes + i)));
}

// Adds a run of x to `totals`, which has one entry per lane.
template <class T>
TORCHNNX_INLINE void add_run(double* totals, const T* x, int64_t count) {
  using V = Vec<Accumulator<T>>;
  constexpr int kStep = kWidth<V>;
  int64_t i = 0;
  while (i + kStep <= count) {
    const int64_t end = std::min(count, i + kDepth * kAccumulators * kStep);
    V sums[kAccumulators] = {};
    for (; i + kAccumulators * kStep <= end; i += kAccumulators * kStep) {
      TORCHNNX_UNROLL
      for (int a = 0; a < kAccumulators; ++a) sums[a] += load(x + i + a * kStep);
    }
    for (; i + kStep <= end; i += kStep) sums[0] += load(x + i);
    add_to(totals, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  if (i < count && count >= kStep)
    add_to(totals, iota<V>() >= splat<V>(i + kStep - count) ? load(x + count - kStep) : V{});
  else if (i < count)
    add_to(totals, load_first(x, count));
}

template <int kVectors, class T>
TORCHNNX_INLINE void add_tile(double* totals, const T* x, int64_t rows, int64_t pitch) {
  using V = Vec<Accumulator<T>>;
  V sums[kVectors] = {};
  for (int64_t row = 0; row < rows; ++row, x += pitch) {
    TORCHNNX_UNROLL
    for (int a = 0; a < kVectors; ++a) sums[a] += load(x + a * kWidth<V>);
  }
  TORCHNNX_UNROLL
  for (int a = 0; a < kVectors; ++a) add_to(totals + a * kWidth<V>, sums[a]);
}

// Adds `rows` rows, `pitch` apart from x[start] on, to totals[0, columns).
template <class T, class Produce>
void add_rows(double* totals, const T* x, int64_t start, int64_t rows, int64_t pitch,
              int64_t columns, const Produce& produce) {
  constexpr int kStep = kLanes<Accumulator<T>>, kWide = 8;
  for (int64_t row = 0; row < rows; row += kDepth) {
    const int64_t offset = start + row * pitch, depth = std::min<int64_t>(kDepth, rows - row);
    if (columns == pitch)
      produce(offset, depth * columns);
    else
      for (int64_t i = 0; i < depth; ++i) produce(offset + i * pitch, columns);
    const T* top = x + offset;
    int64_t column = 0;
    for (; column + kWide * kStep <= columns; column += kWide * kStep)
      add_tile<kWide>(totals + column, top + column, depth, pitch);
    for (; column + 2 * kStep <= columns; column += 2 * kStep)
      add_tile<2>(totals + column, top + column, depth, pitch);
    for (; column + kStep <= columns; column += kStep)
      add_tile<1>(totals + column, top + column, depth, pitch);
    for (; column < columns; ++column) {
      double sum = 0;
      for (int64_t i = 0; i < depth; ++i)
        sum += static_cast<Accumulator<T>>(top[i * pitch + column]);
      totals[column] += sum;
    }
  }
}

// `partials` is (parts, channels, inner).
template <class T>
void finish(const ChannelSum& op, const double* partials, int64_t parts, int64_t inner) {
  for (int64_t channel = 0; channel < op.channels; ++channel) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part)
      for (int64_t i = 0; i < inner; ++i)
        total += partials[(part * op.channels + channel) * inner + i];
    static_cast<T*>(op.result)[channel] = static_cast<T>(static_cast<Accumulator<T>>(total));
  }
}

// Each channel's elements, taken in order, are cut into equal parts.
template <class T, class Produce>
void sum_long_runs(const Context& context, const ChannelSum& op, double cycles,
                   const Produce& produce) {
  const int64_t length = op.outer * op.inner;
  const int64_t parts = std::clamp<int64_t>(length / kTaskElements, 1, kMostParts);
  const int64_t share = ceil_div(length, parts);
  const cpu::Scratch<double> partials(parts * op.channels);
  cpu::parallel_for(context, parts * op.channels, cycles, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int64_t channel = task % op.channels, begin = task / op.channels * share;
      const int64_t end = std::min(length, begin + share);
      double totals[kLanes<Accumulator<T>>] = {};
      int64_t run = begin / op.inner * op.channels + channel, offset = begin % op.inner;
      for (int64_t at = begin; at < end; run += op.channels, offset = 0) {
        const int64_t count = std::min(end - at, op.inner - offset);
        produce(run * op.inner + offset, count);
        add_run(totals, static_cast<const T*>(op.x) + run * op.inner + offset, count);
        at += count;
      }
      partials[task] = std::accumulate(std::begin(totals), std::end(totals), 0.0);
    }
  });
  finish<T>(op, partials.data(), parts, 1);
}

// x as a matrix whose columns are summed. Narrow rows are joined, so that they fill the vectors.
template <class T, class Produce>
void sum_columns(const Context& context, const ChannelSum& op, double cycles,
                 const Produce& produce) {
  constexpr int64_t kStep = kLanes<Accumulator<T>>;
  const int64_t narrow = op.channels * op.inner;
  const int64_t joined = narrow < 8 * kStep && narrow % kStep != 0 ? kStep : 1;
  const int64_t width = narrow * joined, rows = op.outer / joined;
  const int64_t strips = ceil_div(width, kColumnsPerTask);
  const int64_t worthwhile = std::min(rows * width / kTaskElements, rows / (4 * kDepth));
  const int64_t parts = std::max<int64_t>(1, std::min(worthwhile, kMostParts / strips));
  const int64_t share = ceil_div(rows, parts);
  const T* x = static_cast<const T*>(op.x);
  const cpu::Scratch<double> partials(parts * width);
  cpu::parallel_for(context, parts * strips, cycles, [&](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const int64_t part = task / strips, column = task % strips * kColumnsPerTask;
      const int64_t row = std::min(rows, part * share);
      const int64_t columns = std::min(kColumnsPerTask, width - column);
      double* totals = partials.data() + part * width + column;
      std::fill_n(totals, columns, 0.0);
      add_rows(totals, x, row * width + column, std::min(share, rows - row), width, columns,
               produce);
    }
  });
  add_rows(partials.data(), x, rows * width, op.outer % joined, narrow, narrow, produce);
  finish<T>(op, partials.data(), parts * joined, op.inner);
}

template <class T, class Produce>
void sum_channels(const Context& context, const ChannelSum& op, double cycles_per_element,
                  const Produce& produce) {
  const double cycles = cycles_per_element * op.outer * op.channels * op.inner;
  if (cycles == 0) {
    finish<T>(op, nullptr, 0, 0);
  } else if (op.outer * op.inner == 1) {
    produce(0, op.channels);
    cpu::parallel_copy(context, op.result, op.x, op.channels * sizeof(T));
  } else if (op.inner >= kLongRun || (op.inner >= kDepth && op.outer < kDepth)) {
    sum_long_runs<T>(context, op, cycles, produce);
  } else {
    sum_columns<T>(context, op, cycles, produce);
  }
}

template <class T>
void sum_slopes(const Context& context, const SlopesAndSum& op) {
  const Activator<T> activator(op.activation, 1);
  sum_channels<T>(
      context, op.sum, tuning::activation::kCyclesPerElement, [&](int64_t offset, int64_t count) {
        Run<T> run{static_cast<T*>(op.slopes) + offset, static_cast<const T*>(op.z) + offset};
        run.multipliers[0] = static_cast<const T*>(op.cotangent) + offset;
        activator(run, count);
      });
}

}  // namespace

void activation::channel_sum(const Context& context, const ChannelSum& op) {
  with_float_type(op.dtype, [&](auto stored) {
    sum_channels<decltype(stored)>(context, op, 0.25, [](int64_t, int64_t) {});
  });
}

void activation::slopes_and_sum(const Context& context, const SlopesAndSum& op) {
  (op.sum.dtype == DType::float64 ? sum_slopes<double> : sum_slopes<float>)(context, op);
}

}  // namespace torchnnx::TORCHNNX_ISA
