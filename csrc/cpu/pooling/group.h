// The target vectors that a rule computes at once, and how it reads and writes their operands.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/pooling/lanes.h"
#include "cpu/streaming.h"

namespace torchnnx::TORCHNNX_ISA::pooling {

struct Tap {
  int64_t offset;  // from the first tap's source
  int64_t number;
};

struct Taps {
  const Tap *first, *last;

  const Tap* begin() const { return first; }
  const Tap* end() const { return last; }
  bool empty() const { return first == last; }
};

// Where a vector's lanes are in an operand: side by side.
struct Adjacent {
  int64_t offset;

  template <class A>
  TORCHNNX_INLINE Vec<A> read(const A* from) const {
    return load(from + offset);
  }
  template <class A>
  TORCHNNX_INLINE void write(A* to, Vec<A> value) const {
    store(to + offset, value);
  }
  template <class A, class W>
  TORCHNNX_INLINE Numbers<A> read_winners(const W* from) const {
    return load_winners<A>(from + offset);
  }
  template <class A, class W>
  TORCHNNX_INLINE void write_winners(W* to, Numbers<A> numbers) const {
    store_winners<A>(to + offset, numbers);
  }
};

// The same for `count` lanes that are `step` apart. Any further lanes mean nothing.
struct Spaced {
  int64_t offset, step, count;

  template <class A>
  TORCHNNX_INLINE Vec<A> read(const A* from) const {
    if (is_whole<A>()) return Adjacent{offset}.read(from);
    if (detail::kCanMask<A, kLanes<A>> && step == 1) return load_first(from + offset, count);
    return gathered<Vec<A>>(from);
  }
  template <class A>
  TORCHNNX_INLINE void write(A* to, Vec<A> value) const {
    is_whole<A>() ? Adjacent{offset}.write(to, value) : scatter(to, value);
  }
  template <class A, class W>
  TORCHNNX_INLINE Numbers<A> read_winners(const W* from) const {
    return is_whole<A>() ? Adjacent{offset}.read_winners<A>(from) : gathered<Numbers<A>>(from);
  }
  template <class A, class W>
  TORCHNNX_INLINE void write_winners(W* to, Numbers<A> numbers) const {
    is_whole<A>() ? Adjacent{offset}.write_winners<A>(to, numbers) : scatter(to, numbers);
  }

 private:
  template <class A>
  TORCHNNX_INLINE bool is_whole() const {
    return step == 1 && count == kLanes<A>;
  }
  template <class V, class T, std::size_t... I>
  TORCHNNX_INLINE V gathered(const T* from, std::index_sequence<I...>) const {
    return V{static_cast<Lane<V>>(from[std::min<int64_t>(I, count - 1) * step])...};
  }
  template <class V, class T>
  TORCHNNX_INLINE V gathered(const T* from) const {
    return gathered<V>(from + offset, std::make_index_sequence<kWidth<V>>{});
  }
  template <class T, class V>
  TORCHNNX_INLINE void scatter(T* to, V value) const {
    for (int64_t i = 0; i < count; ++i) to[offset + i * step] = static_cast<T>(value[i]);
  }
};

// N target vectors, as element offsets into the operands of either side. A nonzero `Step` is both
// steps, known early enough to become part of the addresses.
template <int N, int Step = 0>
struct Group {
  static constexpr int kSize = N;
  int64_t first_source, first_target, source_step, target_step;
  Taps taps;

  TORCHNNX_INLINE Adjacent source(int i, const Tap& tap) const {
    return {first_source + tap.offset + i * (Step ? Step : source_step)};
  }
  TORCHNNX_INLINE Adjacent target(int i) const {
    return {first_target + i * (Step ? Step : target_step)};
  }
  TORCHNNX_INLINE Group<1> member(int i) const {
    return {first_source + i * source_step, target(i).offset, 0, 0, taps};
  }

  // Only adjacent vectors fill whole cache lines, without which streaming is slow.
  template <class A>
  TORCHNNX_INLINE void put(A* result, const Vec<A> (&values)[N], bool streams) const {
    if (Step && streams) {
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) stream(result + target(i).offset, values[i]);
    } else {
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) target(i).write(result, values[i]);
    }
  }
};

// One vector whose lanes are the targets along some axis of an unstaged tensor.
struct SpacedGroup {
  static constexpr int kSize = 1;
  Spaced sources, targets;
  Taps taps;

  TORCHNNX_INLINE Spaced source(int, const Tap& tap) const {
    return {sources.offset + tap.offset, sources.step, sources.count};
  }
  TORCHNNX_INLINE Spaced target(int) const { return targets; }
  TORCHNNX_INLINE SpacedGroup member(int) const { return *this; }

  template <class A>
  TORCHNNX_INLINE void put(A* result, const Vec<A> (&values)[1], bool) const {
    targets.write(result, values[0]);
  }
};

}  // namespace torchnnx::TORCHNNX_ISA::pooling
