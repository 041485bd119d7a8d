// Sums, maxima and minima along one axis. The terms are halved until they are few, so the error of
// a sum grows with the logarithm of their number.
#include <limits>

#include "core/runner.h"
#include "cpu/common/blocks.h"
#include "cpu/runner/tasks.h"
#include "cpu/scratch.h"
#include "cpu/transpose.h"

namespace torchnnx::TORCHNNX_ISA::runner {
namespace {

using namespace tuning::runner;

constexpr int kStrip = 4;  // vectors that are folded side by side

template <Fold kFold, class T>
struct Folding {
  using A = Accumulator<T>;
  using V = Vec<A>;
  static constexpr int L = kLanes<A>;

  static TORCHNNX_INLINE V neutral() {
    using Limits = std::numeric_limits<A>;
    constexpr A kMost = Limits::has_infinity ? Limits::infinity() : Limits::max();
    constexpr A kLeast = Limits::has_infinity ? -kMost : Limits::lowest();
    return splat<V>(kFold == Fold::sum ? 0 : kFold == Fold::maximum ? kLeast : kMost);
  }

  static TORCHNNX_INLINE V fold(V a, V b) {
    if constexpr (kFold == Fold::sum) return a + b;
    return ((kFold == Fold::maximum ? a > b : a < b) | (a != a)) ? a : b;
  }

  // Folds `rows` rows of N vectors. A single vector may have only `width` lanes.
  template <int N>
  static void fold_rows(V (&totals)[N], const T* x, int64_t rows, int64_t pitch, int64_t width) {
    V own[N];
    if (rows > kChain) {
      fold_rows(totals, x, rows / 2, pitch, width);
      fold_rows(own, x + rows / 2 * pitch, rows - rows / 2, pitch, width);
      return unroll<N>([&](int j) { totals[j] = fold(totals[j], own[j]); });
    }
    unroll<N>([&](int j) { own[j] = neutral(); });
    if (N == 1 && width < L)
      for (; rows > 0; --rows, x += pitch) own[0] = fold(own[0], load_first(x, width));
    for (; rows > 0; --rows, x += pitch)
      unroll<N>([&](int j) { own[j] = fold(own[j], load(x + j * L)); });
    unroll<N>([&](int j) { totals[j] = own[j]; });
  }

  static void fold_columns(A* to, const T* x, int64_t rows, int64_t pitch, int64_t columns) {
    int64_t column = 0;
    for (V totals[kStrip]; column + kStrip * L <= columns; column += kStrip * L) {
      fold_rows(totals, x + column, rows, pitch, L);
      for (int j = 0; j < kStrip; ++j) store(to + column + j * L, totals[j]);
    }
    for (V total[1]; column < columns; column += L) {
      const int64_t width = std::min<int64_t>(L, columns - column);
      fold_rows(total, x + column, rows, pitch, width);
      store_first(to + column, total[0], width);
    }
  }

  // Leaves a part of the result in each lane.
  static TORCHNNX_INLINE V fold_run(const T* x, int64_t count) {
    V total = neutral();
    int64_t i = 0;
    if (count >= 2 * kStrip * L) {
      V totals[kStrip];
      fold_rows(totals, x, count / (kStrip * L), kStrip * L, L);
      total = fold(fold(totals[0], totals[1]), fold(totals[2], totals[3]));
      i = count / (kStrip * L) * (kStrip * L);
    }
    for (; i + L <= count; i += L) total = fold(total, load(x + i));
    if (i == count) return total;
    return fold(total, iota<V>() < splat<V>(count - i) ? load_first(x + i, count - i) : neutral());
  }

  static void fold_runs(A* to, const T* x, int64_t runs, int64_t pitch, int64_t count) {
    for (int64_t run = 0; run < runs; run += L) {
      const int64_t present = std::min<int64_t>(L, runs - run);
      V lanes[L];
#pragma GCC unroll 1
      for (int i = 0; i < L; ++i)
        lanes[i] = i < present ? fold_run(x + (run + i) * pitch, count) : neutral();
      transpose(lanes);
      for (int half = L / 2; half > 0; half /= 2)
        for (int i = 0; i < half; ++i) lanes[i] = fold(lanes[i], lanes[i + half]);
      if (present == L)
        store(to + run, lanes[0]);
      else
        store_first(to + run, lanes[0], present);
    }
  }

  // Gives (parts, outer, inner).
  static void fold_parts(const Context& context, const Reduction& op, int64_t parts, const T* x,
                         A* result) {
    const int64_t runs = op.inner > 1 ? 1 : std::max<int64_t>(1, kTaskTerms / (op.count + 1));
    const int64_t tasks = parts * ceil_div(op.outer, runs) * ceil_div(op.inner, kTaskColumns);
    const double cycles = 2.0 * op.outer * op.count * op.inner / L;
    for_ranges(context, tasks, cycles, [&](int64_t first, int64_t last) {
      for (int64_t each = first; each < last; ++each) {
        int64_t part = each;
        const Range columns = take_block(part, op.inner, kTaskColumns);
        const Range outer = take_block(part, op.outer, runs);
        const Range terms = parts > 1 ? part_of(op.count, parts, part) : Range{0, op.count};
        const T* const from = x + (outer.first * op.count + terms.first) * op.inner + columns.first;
        A* const to = result + (part * op.outer + outer.first) * op.inner + columns.first;
        if (op.inner > 1)
          fold_columns(to, from, terms.count, op.inner, columns.count);
        else
          fold_runs(to, from, outer.count, op.count, terms.count);
      }
    });
  }

  static void run(const Context& context, const Reduction& op, int64_t parts, const void* x,
                  void* result) {
    const auto* const terms = static_cast<const T*>(x);
    if (parts == 1) return fold_parts(context, op, 1, terms, static_cast<A*>(result));
    const cpu::Scratch<A> partial(parts * op.outer * op.inner);
    fold_parts(context, op, parts, terms, partial.data());
    Folding<kFold, A>::run(context, {op.fold, op.dtype, 1, parts, op.outer * op.inner}, 1,
                           partial.data(), result);
  }
};

using Runner = void (*)(const Context&, const Reduction&, int64_t, const void*, void*);

template <class T>
Runner runner_of(Fold fold) {
  // Unsigned sums wrap around.
  using Term = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  if (fold == Fold::sum) return Folding<Fold::sum, Term>::run;
  return fold == Fold::maximum ? Folding<Fold::maximum, T>::run : Folding<Fold::minimum, T>::run;
}

}  // namespace

void prepare_reduction(const Context&, const Reduction& op, Launch& launch) {
  const Runner run = op.dtype == DType::int64 ? runner_of<int64_t>(op.fold)
                                              : with_float_type(op.dtype, [&](auto stored) {
                                                  return runner_of<decltype(stored)>(op.fold);
                                                });
  // Where there are few results, threads share the terms of each.
  const int64_t tasks = std::max<int64_t>(1, op.outer * ceil_div(op.inner, kTaskColumns));
  const int64_t worthwhile = op.count * std::min(op.inner, kTaskColumns) / kTaskTerms;
  const int64_t parts = std::max<int64_t>(1, std::min(worthwhile, kEnoughTasks / tasks));
  launch = [=](const Context& context, void* const* addresses) {
    run(context, op, parts, addresses[0], addresses[1]);
  };
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
