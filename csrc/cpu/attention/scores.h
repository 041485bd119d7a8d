// The elementwise steps on a strip's scores. These are (keys, queries), so that a lane is a query
// and a softmax's sums go down the rows.
#pragma once

#include "cpu/attention/matrix.h"
#include "cpu/vector_maths.h"
// After the vectors' arithmetic.
#include "core/activation/elementary.h"

namespace torchnnx::TORCHNNX_ISA::attention {

using tuning::attention::kStrip;
using tuning::attention::kSumKeys;

// All the buffers that it is given have the same pitch.
template <class A>
class Scores {
  using V = Vec<A>;
  static constexpr int64_t L = kLanes<A>;

 public:
  Scores(int64_t keys, Range queries, int64_t pitch)
      : keys_(keys), queries_(queries), pitch_(pitch) {}

  // to = change(values...)
  template <class Change, class... Sources>
  void set(A* to, Change change, const Sources*... sources) const {
    each([&](int64_t at, int64_t) { store(to + at, change(load(sources + at)...)); });
  }

  void fill_rows(A* to, const A* values, int64_t stride) const {
    for (int64_t key = 0; key < keys_; ++key)
      for (int64_t lane = 0; lane < queries_.count; lane += L)
        store(to + key * pitch_ + lane, splat<V>(values[key * stride]));
  }

  // Even a NaN, as stock's fused kernels do: the later keys may be memory not yet written.
  void hide_later_keys(A* scores) const {
    for (int64_t key = queries_.first + 1; key < keys_; ++key) {
      const V earlier = splat<V>(std::min(key - queries_.first, kStrip));
      for (int64_t lane = 0; lane < queries_.count; lane += L) {
        A* const at = scores + key * pitch_ + lane;
        store(at, iota<V>() + static_cast<A>(lane) < earlier ? splat<V>(-INFINITY) : load(at));
      }
    }
  }

  void softmax(A* scores) const {
    // Weights below this would be subnormal, or make products that are, and those are slow.
    constexpr A kNegligible = sizeof(A) == 4 ? -80 : -690;
    A top[kStrip], gain[kStrip];
    reduce(
        top, -INFINITY, [](V a, V b) { return maths::at_least(a, b); },
        [&](int64_t at, int64_t) { return load(scores + at); });
    for (int64_t i = 0; i < queries_.count; ++i) top[i] = top[i] == -INFINITY ? 0 : top[i];
    sum(gain, [&](int64_t at, int64_t lane) {
      const V x = load(scores + at) - load(top + lane);
      const auto power = maths::exponential(maths::at_least(x, splat<V>(kNegligible)));
      const V weight = x < kNegligible ? V{} : power.value();
      return store(scores + at, weight), weight;
    });
    for (int64_t i = 0; i < queries_.count; ++i) gain[i] = gain[i] == 0 ? 0 : 1 / gain[i];
    each([&](int64_t at, int64_t lane) {
      store(scores + at, load(scores + at) * load(gain + lane));
    });
  }

  // Takes from `values` their mean under `weights`, and with `kWeighs` multiplies by those.
  template <bool kWeighs>
  void centre(A* values, const A* weights) const {
    A mean[kStrip];
    sum(mean, [&](int64_t at, int64_t) { return load(values + at) * load(weights + at); });
    each([&](int64_t at, int64_t lane) {
      const V centred = load(values + at) - load(mean + lane);
      store(values + at, kWeighs ? centred * load(weights + at) : centred);
    });
  }

  // 0 for a dropped weight, and what makes up for that for a kept one.
  void draw_dropout(A* factors, int64_t seed, double dropout) const {
    using Words = Vec<std::uint32_t, L>;
    const V least = splat<V>(ceil(dropout * 0x1p24)),
            kept = splat<V>(dropout < 1 ? 1 / (1 - dropout) : 0);
    for (int64_t lane = 0; lane < queries_.count; lane += L) {
      const Words query =
          draw(splat<Words>(seed), iota<Words>() + splat<Words>(queries_.first + lane));
      for (int64_t key = 0; key < keys_; ++key) {
        const auto drawn = bit_cast<Vec<std::int32_t, L>>(draw(query, splat<Words>(key)) >> 8);
        store(factors + key * pitch_ + lane, convert<V>(drawn) >= least ? kept : V{});
      }
    }
  }

 private:
  // Calls body(offset, lane).
  template <class Body>
  TORCHNNX_INLINE void each(Body body) const {
    const int64_t pitch = pitch_, end = keys_ * pitch, lanes = queries_.count;
    for (int64_t row = 0; row < end; row += pitch)
      for (int64_t lane = 0; lane < lanes; lane += L) body(row + lane, lane);
  }

  template <class Merge, class Term>
  TORCHNNX_INLINE void reduce(A* totals, A start, Merge merge, Term term) const {
    std::fill_n(totals, kStrip, start);
    const int64_t pitch = pitch_;
    for (int64_t first = 0; first < keys_; first += kSumKeys) {
      const int64_t end = std::min(first + kSumKeys, keys_) * pitch;
      for (int64_t lane = 0; lane < queries_.count; lane += L) {
        V total = splat<V>(start);
        for (int64_t row = first * pitch; row < end; row += pitch)
          total = merge(total, term(row + lane, lane));
        store(totals + lane, merge(load(totals + lane), total));
      }
    }
  }

  template <class Term>
  TORCHNNX_INLINE void sum(A* totals, Term term) const {
    reduce(totals, 0, [](V a, V b) { return a + b; }, term);
  }

  int64_t keys_;
  Range queries_;
  int64_t pitch_;
};

}  // namespace torchnnx::TORCHNNX_ISA::attention
