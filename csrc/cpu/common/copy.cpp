#include "cpu/common/copy.h"

#include <algorithm>

#include "cpu/common/tuning.h"
#include "cpu/transpose.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

struct Axis {
  int64_t size = 1, from = 0, to = 0;
};

// Shuffles are cheap inside a group of 16 bytes, so transposes are built from such groups,
// unless a vector is a whole cache line.
template <class T>
constexpr int kGroup = 16 / sizeof(Accumulator<T>);
template <class T>
constexpr int kTransposeWidth = std::min(kLanes<Accumulator<T>>, 2 * kGroup<T>);

template <int N, int Step, class T>
TORCHNNX_INLINE auto load_spaced(const T* from) {
  if constexpr (Step == 0) return splat<Vec<Accumulator<T>, N>>(static_cast<Accumulator<T>>(*from));
  if constexpr (Step == 1) return load<T, N>(from);
  if constexpr (Step == 2) return shuffle<EveryOther>(load<T, N>(from), load<T, N>(from + N - 1));
}

// Each of these copies the plane of axes a and b. The vector forms end on a block that overlaps
// the one before it, in place of a scalar tail.
template <class From, class To>
void copy_scalars(const From* from, To* to, Axis a, Axis b) {
  for (int64_t j = 0; j < b.size; ++j, from += b.from, to += b.to)
    for (int64_t i = 0; i < a.size; ++i)
      to[i * a.to] = static_cast<To>(static_cast<Accumulator<From>>(from[i * a.from]));
}

template <int N, int Step, class From, class To>
void copy_rows(const From* from, To* to, Axis a, Axis b) {
  const int64_t last = a.size - N;
  for (int64_t j = 0; j < b.size; ++j, from += b.from, to += b.to) {
    for (int64_t i = 0; i < last; i += N) store(to + i, load_spaced<N, Step>(from + i * Step));
    store(to + last, load_spaced<N, Step>(from + last * Step));
  }
}

// N source rows of G elements each become G rows of N elements. N is G or twice that.
template <int N, int G, int Step, class From, class To>
TORCHNNX_INLINE void transpose_block(const From* from, int64_t from_row, To* to, int64_t to_row) {
  Vec<Accumulator<From>, N> v[G];
  TORCHNNX_UNROLL
  for (int r = 0; r < G; ++r, from += from_row) {
    if constexpr (N == G)
      v[r] = load_spaced<G, Step>(from);
    else
      v[r] = join(load_spaced<G, Step>(from), load_spaced<G, Step>(from + G * from_row));
  }
  transpose(v);
  TORCHNNX_UNROLL
  for (int r = 0; r < G; ++r, to += to_row) store(to, v[r]);
}

// The destination runs along a, the source along b. The tensor's side is walked in order, a few
// rows at a time, for the prefetcher; the buffer is in cache anyway.
template <int N, int G, int Step, bool Reading, class From, class To>
void transpose_plane(const From* from, To* to, Axis a, Axis b) {
  const auto block = [&](int64_t i, int64_t j) TORCHNNX_INLINED {
    i = std::min(i, a.size - N);
    j = std::min(j, b.size - G);
    transpose_block<N, G, Step>(from + i * a.from + j * Step, a.from, to + i + j * b.to, b.to);
  };
  if constexpr (Reading) {
    for (int64_t i = 0; i < a.size; i += N)
      for (int64_t j = 0; j < b.size; j += G) block(i, j);
  } else {
    for (int64_t j = 0; j < b.size; j += G)
      for (int64_t i = 0; i < a.size; i += N) block(i, j);
  }
}

template <class From, class To>
using PlaneCopy = void (*)(const From*, To*, Axis, Axis);

// These two take the widest vectors that `size` fills.
template <int Step, class From, class To, int N = kLanes<Accumulator<From>>>
PlaneCopy<From, To> row_copy(int64_t size) {
  if constexpr (N > kGroup<From>)
    if (size < N) return row_copy<Step, From, To, N / 2>(size);
  return copy_rows<N, Step, From, To>;
}

template <int Step, bool Reading, class From, class To, int N = kTransposeWidth<From>>
PlaneCopy<From, To> transposing_copy(int64_t size) {
  if constexpr (N > kGroup<From>)
    if (size < N) return transposing_copy<Step, Reading, From, To, N / 2>(size);
  return transpose_plane<N, kGroup<From>, Step, Reading, From, To>;
}

// Picks the copy for the first two axes, and moves the pair that suits it there.
template <bool Reading, class From, class To>
PlaneCopy<From, To> choose(Axis (&axes)[2 + kAxes]) {
  const Axis inner = axes[0];
  if (inner.to == 1 && inner.size >= kGroup<From>) {
    if (inner.from == 1) return row_copy<1, From, To>(inner.size);
    if constexpr (Reading) {
      if (inner.from == 0) return row_copy<0, From, To>(inner.size);
      if (inner.from == 2) return row_copy<2, From, To>(inner.size);
    }
    for (Axis* other = axes + 1; other < std::end(axes); ++other) {
      if (other->size < kGroup<From> || !(other->from == 1 || (Reading && other->from == 2)))
        continue;
      std::rotate(axes + 1, other, other + 1);
      if constexpr (Reading)
        if (axes[1].from == 2) return transposing_copy<2, Reading, From, To>(inner.size);
      if constexpr (constexpr int L = kLanes<Accumulator<From>>; kVectorBytes == 64)
        if (inner.size >= L && axes[1].size >= L)
          return transpose_plane<L, L, 1, Reading, From, To>;
      return transposing_copy<1, Reading, From, To>(inner.size);
    }
  }
  if (inner.size < 8 && axes[1].size > inner.size) std::swap(axes[0], axes[1]);
  return copy_scalars<From, To>;
}

// Orders the axes by their stride in the destination, and merges those that continue each other.
// Returns false if the box is empty.
bool simplify(const Box& box, bool reading, Axis (&axes)[2 + kAxes]) {
  int count = 0;
  for (const Span& span : box) {
    if (span.size <= 0) return false;
    if (span.size == 1) continue;
    const Axis axis = reading ? Axis{span.size, span.in_tensor, span.in_buffer}
                              : Axis{span.size, span.in_buffer, span.in_tensor};
    int place = count++;
    for (; place > 0 && axes[place - 1].to > axis.to; --place) axes[place] = axes[place - 1];
    axes[place] = axis;
  }
  for (int last = 0, next = 1; next < count; ++next) {
    const Axis axis = std::exchange(axes[next], Axis{});
    Axis& inner = axes[last];
    if (axis.from == inner.from * inner.size && axis.to == inner.to * inner.size)
      inner.size *= axis.size;
    else
      axes[++last] = axis;
  }
  return true;
}

template <bool Reading, class From, class To>
void copy(const From* from, To* to, const Box& box) {
  Axis axes[2 + kAxes];
  if (!simplify(box, Reading, axes)) return;
  const PlaneCopy<From, To> copy_plane = choose<Reading, From, To>(axes);
  const Axis &c = axes[2], &d = axes[3], &e = axes[4];
  for (int64_t k = 0; k < e.size; ++k)
    for (int64_t j = 0; j < d.size; ++j)
      for (int64_t i = 0; i < c.size; ++i)
        copy_plane(from + k * e.from + j * d.from + i * c.from, to + k * e.to + j * d.to + i * c.to,
                   axes[0], axes[1]);
}

}  // namespace

template <class A>
void read_box(const View& tensor, int64_t offset, A* buffer, const Box& box) {
  with_float_type(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<Accumulator<T>, A>)
      copy<true>(tensor.as<T>() + offset, buffer, box);
  });
}

template <class A>
void write_box(const View& tensor, int64_t offset, const A* buffer, const Box& box) {
  with_float_type(tensor.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<Accumulator<T>, A>)
      copy<false>(buffer, tensor.as<T>() + offset, box);
  });
}

void look_ahead(Lookahead& lookahead, const View& tensor, int64_t offset, Box box) {
  for (Span& span : box) span.in_buffer = span.in_tensor;
  const int64_t bytes = size_of(tensor.dtype);
  Axis axes[2 + kAxes];
  if (!simplify(box, false, axes) || axes[0].to != 1 || axes[0].size * bytes < 64) return;
  const auto& [a, b, c, d, e] = axes;
  if (b.size * c.size * d.size * e.size > tuning::streaming::kMostStretches) return;
  const char* const corner = tensor.as<char>() + offset * bytes;
  for (int64_t l = 0; l < e.size; ++l)
    for (int64_t k = 0; k < d.size; ++k)
      for (int64_t j = 0; j < c.size; ++j)
        for (int64_t i = 0; i < b.size; ++i)
          lookahead.add(reinterpret_cast<std::uintptr_t>(corner) +
                            (l * e.to + k * d.to + j * c.to + i * b.to) * bytes,
                        a.size * bytes);
}

template void read_box(const View&, int64_t, float*, const Box&);
template void read_box(const View&, int64_t, double*, const Box&);
template void write_box(const View&, int64_t, const float*, const Box&);
template void write_box(const View&, int64_t, const double*, const Box&);

}  // namespace torchnnx::TORCHNNX_ISA
