// Weighted sums of runs of elements, from which every axis's map is made.
#pragma once

#include <algorithm>

#include "cpu/common/tuning.h"
#include "cpu/resampling/axis_map.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::resampling {

template <class A>
struct Taps {
  const int64_t* sources;
  const A* weights;
  int64_t count;

  // `source` is room for that of a plain output.
  static TORCHNNX_INLINE Taps of(const AxisMap<A>& map, int64_t output, int64_t& source) {
    static constexpr A kOne = 1;
    if (map.is_plain(output)) return source = map.source_of_plain(output), Taps{&source, &kOne, 1};
    if (!map.starts) return {nullptr, nullptr, 0};
    const int64_t* const start = map.starts + map.row_of(output);
    return {map.sources + *start, map.weights + *start, start[1] - *start};
  }

  TORCHNNX_INLINE bool is_copy() const { return count == 1 && *weights == 1; }
};

template <class To, class From>
TORCHNNX_INLINE To converted(From value) {
  if constexpr (std::is_same_v<To, From>) return value;
  return To(static_cast<Accumulator<From>>(value));
}

template <class To, class A>
TORCHNNX_INLINE void fill_run(To* to, int64_t run, A value) {
  constexpr int64_t L = kLanes<A>;
  if (run < L) return void(std::fill_n(to, run, To(value)));
  for (int64_t at = 0; at < run - L; at += L) store(to + at, splat<Vec<A>>(value));
  store(to + run - L, splat<Vec<A>>(value));
}

// N vectors of a run, or one element if N is 0. A source is at from + (source - origin) * step.
template <int N, class To, class From, class A>
TORCHNNX_INLINE void combine_block(To* to, const From* from, int64_t origin, int64_t step,
                                   const Taps<A>& taps) {
  using V = Vec<A>;
  using tuning::resampling::kChain;
  constexpr int kVectors = std::max(N, 1);
  const auto read = [&](int64_t tap, int i) TORCHNNX_INLINED {
    const From* const at = from + (taps.sources[tap] - origin) * step;
    return N > 0 ? load(at + i * kLanes<A>) : splat<V>(static_cast<A>(*at));
  };
  V totals[kVectors] = {};
  int64_t tap = 0;
  do {
    const int64_t first = tap, end = std::min(tap + kChain, taps.count);
    V sums[kVectors];
    TORCHNNX_UNROLL
    for (int i = 0; i < kVectors; ++i) sums[i] = read(tap, i) * taps.weights[tap];
    while (++tap < end) {
      TORCHNNX_UNROLL
      for (int i = 0; i < kVectors; ++i)
        sums[i] = fma(read(tap, i), splat<V>(taps.weights[tap]), sums[i]);
    }
    TORCHNNX_UNROLL
    for (int i = 0; i < kVectors; ++i) totals[i] = first > 0 ? totals[i] + sums[i] : sums[i];
  } while (tap < taps.count);
  if constexpr (N == 0) *to = To(totals[0][0]);
  TORCHNNX_UNROLL
  for (int i = 0; i < N; ++i) store(to + i * kLanes<A>, totals[i]);
}

template <class To, class From, class A>
TORCHNNX_INLINE void combine_inline(To* to, const From* from, int64_t origin, int64_t step,
                                    Taps<A> taps, int64_t run, A fill) {
  constexpr int64_t L = kLanes<A>;
  if (taps.count == 0) return fill_run(to, run, fill);
  if (run < L) {
    for (int64_t at = 0; at < run; ++at) combine_block<0>(to + at, from + at, origin, step, taps);
    return;
  }
  int64_t at = 0;
  for (; at + 4 * L <= run; at += 4 * L) combine_block<4>(to + at, from + at, origin, step, taps);
  for (; at < run; at += L) {
    at = std::min(at, run - L);  // the last vector overlaps the one before
    combine_block<1>(to + at, from + at, origin, step, taps);
  }
}

// One copy serves the callers whose runs are long or rare.
template <class To, class From, class A>
__attribute__((noinline)) void combine(To* to, const From* from, int64_t origin, int64_t step,
                                       Taps<A> taps, int64_t run, A fill) {
  combine_inline(to, from, origin, step, taps, run, fill);
}

template <class To, class From>
TORCHNNX_INLINE void copy_run(To* to, const From* from, int64_t run) {
  using A = Accumulator<From>;
  constexpr int64_t L = kLanes<A>;
  if (run < L) {
    for (int64_t at = 0; at < run; ++at) to[at] = converted<To>(from[at]);
    return;
  }
  for (int64_t at = 0; at < run - L; at += L) store(to + at, load(from + at));
  store(to + run - L, load(from + run - L));
}

// Listed outputs whose runs are whole blocks of N vectors. Most have few taps, so the work around
// each one counts.
template <int N, class To, class From, class A>
void combine_blocks(To* to, const From* from, const int64_t* starts, const int64_t* sources,
                    const A* weights, int64_t count, int64_t run, A fill) {
  using V = Vec<A>;
  constexpr int64_t L = kLanes<A>;
  for (int64_t tap = *starts; count-- > 0; to += run) {
    const int64_t first = tap;
    tap = *++starts;
    if (tap == first || tap - first > tuning::resampling::kChain) {
      combine(to, from, 0, run, Taps<A>{sources + first, weights + first, tap - first}, run, fill);
      continue;
    }
    for (int64_t at = 0; at < run; at += N * L) {
      V sums[N];
      const From* source = from + sources[first] * run + at;
      V weight = splat<V>(weights[first]);
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) sums[i] = load(source + i * L) * weight;
      for (int64_t next = first + 1; next < tap; ++next) {
        source = from + sources[next] * run + at, weight = splat<V>(weights[next]);
        TORCHNNX_UNROLL
        for (int i = 0; i < N; ++i) sums[i] = fma(load(source + i * L), weight, sums[i]);
      }
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) store(to + at + i * L, sums[i]);
    }
  }
}

// Some outputs of an axis that has none plain, and whose positions are runs. `from` begins at the
// position `origin`.
template <class To, class From, class A>
void apply_map(To* to, const From* from, int64_t origin, const AxisMap<A>& map, Range outputs,
               int64_t run) {
  const int64_t* start = map.starts + outputs.first;
  if (run % (4 * kLanes<A>) == 0)
    return combine_blocks<4>(to, from - origin * run, start, map.sources, map.weights,
                             outputs.count, run, A{});
  for (int64_t i = 0; i < outputs.count; ++i, ++start, to += run)
    combine_inline(to, from, origin, run,
                   Taps<A>{map.sources + *start, map.weights + *start, start[1] - *start}, run,
                   A{});
}

}  // namespace torchnnx::TORCHNNX_ISA::resampling
