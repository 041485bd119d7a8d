// Nearest, linear and mean resampling of long lines of single elements. The taps of a piece of the
// line are computed in vectors and stay in cache, so even a call with a single line is fast.
#pragma once

#include "cpu/resampling/combine.h"

namespace torchnnx::TORCHNNX_ISA::resampling {

// It sums in another order than combine.h, so the choice must not depend on the batch. Many lines
// are faster across, unless they are only copied.
inline bool goes_along_lines(const Resampling& op) {
  using namespace tuning::resampling;
  const SampledAxis& axis = op.axis[2];
  const int64_t longest = std::max(axis.inputs, axis.outputs),
                plane = op.written(0) * op.written(1);
  const bool suits = axis.mode == Sampling::nearest ||
                     (axis.mode == Sampling::linear && op.channels * plane < kManyLines) ||
                     (axis.mode == Sampling::mean && plane < kManyLines);
  return suits && op.inner == 1 && longest >= kLongLine && 16 * longest <= INT32_MAX &&
         (!op.transposed || axis.step * kMostScattered >= 1);
}

template <class A, class From>
TORCHNNX_INLINE A sum_of_run(const From* from, int64_t count) {
  constexpr int64_t L = kLanes<A>, kPart = tuning::resampling::kChain * 2 * L;
  A sum = -0.0;
  int64_t at = 0;
  if (count >= 2 * L) {
    Vec<A> total = splat<Vec<A>>(sum);
    while (at + 2 * L <= count) {
      const int64_t end = std::min(at + kPart, count);
      Vec<A> even = load(from + at), odd = load(from + at + L);
      for (at += 2 * L; at + 2 * L <= end; at += 2 * L)
        even += load(from + at), odd += load(from + at + L);
      total += even + odd;
    }
    for (int lane = 0; lane < L; ++lane) sum += total[lane];
  }
  for (; at < count; ++at) sum += static_cast<A>(from[at]);
  return sum;
}

// One thread's taps for some of the axis's own outputs: the `rows`.
template <class A>
class PieceTaps {
 public:
  PieceTaps(const SampledAxis& axis, int64_t most_rows, int64_t most_inputs)
      : axis_(axis),
        room_(round_up(most_rows, kBatch)),
        places_(2 * room_),
        weights_(2 * room_),
        sums_(most_inputs + 2 + kLanes<A>) {}

  void compute(Range rows) {
    if (rows.first == rows_.first && rows.count == rows_.count) return;
    rows_ = rows;
    std::int32_t *const first = places_.data(), *const last = first + room_;
    A *const early = weights_.data(), *const late = early + room_;
    if (axis_.mode == Sampling::nearest) return list<Sampling::nearest>(first, last, early, late);
    if (axis_.mode == Sampling::linear) return list<Sampling::linear>(first, last, early, late);
    const AxisTaps<A> taps(axis_, Sampling::mean);
    for (int64_t i = 0; i < rows.count; ++i) {
      const auto row = taps.row(rows.first + i);
      first[i] = row.first, last[i] = row.end - 1, early[i] = taps.weight(row, row.first);
    }
  }

  // `to` begins at the first row, and `from` at the start of the line.
  template <class To, class From>
  void gather(To* to, const From* from) const {
    const std::int32_t *const first = places_.data(), *const last = first + room_;
    const A *const early = weights_.data(), *const late = early + room_;
    const int64_t count = rows_.count;
    if (axis_.mode == Sampling::nearest) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) to[i] = converted<To>(from[first[i]]);
    } else if (axis_.mode == Sampling::linear) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        to[i] = To(A(from[first[i]]) * early[i] + A(from[last[i]]) * late[i]);
    } else {
      for (int64_t i = 0; i < count; ++i)
        to[i] = To(sum_of_run<A>(from + first[i], last[i] - first[i] + 1) * early[i]);
    }
  }

  // The transpose. `from` begins at the first row, and `to` at the first of the axis's `inputs`,
  // whose readers the rows are.
  template <class To, class From>
  void scatter(To* to, const From* from, Range inputs) const {
    const std::int32_t *const first = places_.data(), *const last = first + room_;
    const A *const early = weights_.data(), *const late = early + room_;
    const int64_t count = rows_.count;
    A* const sums = sums_.data() + 1 - inputs.first;  // a linear row may overhang at either end
    if (axis_.mode != Sampling::mean) std::fill_n(sums_.data(), inputs.count + 2, A{});
    if (axis_.mode == Sampling::nearest) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) sums[first[i]] += A(from[i]);
    } else if (axis_.mode == Sampling::linear) {
#pragma GCC unroll 2
      for (int64_t i = 0; i < count; ++i) {
        const A value = A(from[i]);
        sums[first[i]] += value * early[i];
        sums[last[i]] += value * late[i];
      }
    } else {
      // A bin shares at most its first input with the bins before it.
      A shared = 0;
      for (int64_t i = 0, done = 0; i < count; ++i) {
        const int64_t begin = std::max<int64_t>(first[i], inputs.first),
                      end = std::min<int64_t>(last[i] + 1, inputs.first + inputs.count);
        const A value = A(from[i]) * early[i], head = value + (begin < done ? shared : A{});
        for (int64_t at = begin; at < end; at += kLanes<A>) store(sums + at, splat<Vec<A>>(value));
        sums[begin] = head;
        shared = end - begin > 1 ? value : head, done = end;
      }
    }
    copy_run(to, sums + inputs.first, inputs.count);
  }

 private:
  static constexpr int64_t kBatch = 32;

  // Loops of a fixed length over arrays that cannot overlap are those that compilers vectorize.
  template <Sampling kMode>
  __attribute__((noinline)) void list(std::int32_t* __restrict first, std::int32_t* __restrict last,
                                      A* __restrict early, A* __restrict late) const {
    const AxisTaps<A, std::int32_t> taps(axis_, kMode);
    const std::int32_t origin = rows_.first, last_output = axis_.outputs - 1;
    for (int64_t done = 0, count = rows_.count; done < count; done += kBatch)
      for (std::int32_t i = 0, start = origin + done; i < kBatch; ++i) {
        const auto row = taps.row(std::min(start + i, last_output));
        first[done + i] = row.first;
        if constexpr (kMode == Sampling::linear)
          last[done + i] = row.end - 1, early[done + i] = 1 - row.value, late[done + i] = row.value;
      }
  }

  const SampledAxis& axis_;
  const int64_t room_;
  Range rows_{0, 0};
  cpu::Scratch<std::int32_t> places_;  // of each row's first input, and then of its last
  cpu::Scratch<A> weights_;            // likewise; all of a mean's are the first's
  cpu::Scratch<A> sums_;
};

}  // namespace torchnnx::TORCHNNX_ISA::resampling
