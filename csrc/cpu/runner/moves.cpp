// The interpreter's loads, stores and conversions.
#include "cpu/common/copy.h"
#include "cpu/runner/loops.h"

namespace torchnnx::TORCHNNX_ISA::runner {
namespace {

// The lanes of a vector that holds either type.
template <class From, class To>
constexpr int kBoth = std::min(kLanes<Accumulator<From>>, kLanes<Accumulator<To>>);

template <class To, class From>
TORCHNNX_INLINE To converted(From value) {
  return static_cast<To>(static_cast<Accumulator<To>>(static_cast<Accumulator<From>>(value)));
}

// At least a vector of elements. The last one overlaps the one before it.
template <class From, class To>
TORCHNNX_INLINE void convert_run(const From* from, To* to, int64_t count) {
  constexpr int N = kBoth<From, To>;
  const auto step = [&](int64_t i) TORCHNNX_INLINED {
    if constexpr (sizeof(From) == 1 && std::is_floating_point_v<To>)  // a step at a time is quicker
      store(to + i, convert<Vec<To, N>>(convert<Vec<int, N>>(load<From, N>(from + i))));
    else
      store(to + i, convert<Vec<Accumulator<To>, N>>(load<From, N>(from + i)));
  };
  for (int64_t i = 0; i < count - N; i += N) step(i);
  step(count - N);
}

struct Strides {
  int64_t row, column;
};

template <class From, class To>
TORCHNNX_INLINE void copy_plane(const From* from, Strides in, To* to, Strides out, int64_t rows,
                                int64_t columns) {
  constexpr int N = kBoth<From, To>;
  if (columns >= N && out.column == 1 && in.column == 1) {
    for (; rows > 0; --rows, from += in.row, to += out.row) convert_run(from, to, columns);
  } else if (columns >= N && out.column == 1 && in.column == 0) {
    for (; rows > 0; --rows, from += in.row, to += out.row) {
      const auto value = splat<Vec<Accumulator<To>, N>>(converted<Accumulator<To>>(*from));
      for (int64_t i = 0; i < columns - N; i += N) store(to + i, value);
      store(to + columns - N, value);
    }
  } else {
    if (rows > columns)
      std::swap(rows, columns), std::swap(in.row, in.column), std::swap(out.row, out.column);
    for (; rows > 0; --rows, from += in.row, to += out.row)
      for (int64_t i = 0; i < columns; ++i) to[i * out.column] = converted<To>(from[i * in.column]);
  }
}

// T is stored, and A is the row's type.
template <bool kReads, class T, class A>
void move(void* tensor, void* row, const Plane& plane) {
  const auto [rows, columns, row_stride, column_stride] = plane;
  if constexpr (std::is_same_v<T, A> && std::is_floating_point_v<T>) {
    if (row_stride == 1 && column_stride > 1 && std::min(rows, columns) >= 4) {
      const View view{tensor, sizeof(T) == 8 ? DType::float64 : DType::float32};
      const Box box{Span{columns, column_stride, 1}, Span{rows, 1, columns}};
      if constexpr (kReads) return read_box(view, 0, static_cast<A*>(row), box);
      return write_box(view, 0, static_cast<const A*>(row), box);
    }
  }
  const Strides strides{row_stride, column_stride}, dense{columns, 1};
  if constexpr (kReads)
    copy_plane(static_cast<const T*>(tensor), strides, static_cast<A*>(row), dense, rows, columns);
  else
    copy_plane(static_cast<const A*>(row), dense, static_cast<T*>(tensor), strides, rows, columns);
}

template <class T>
using RowOf = std::conditional_t<std::is_integral_v<T>, int64_t, Accumulator<T>>;

template <bool kReads>
Move move_of(DType dtype) {
  if (dtype == DType::boolean) return move<kReads, std::uint8_t, float>;
  return with_any_type(dtype, [](auto stored) -> Move {
    return move<kReads, decltype(stored), RowOf<decltype(stored)>>;
  });
}

template <class From, class To>
void convert_row(void* to, const void* from, const void*, const void*, int64_t count) {
  convert_run(static_cast<const From*>(from), static_cast<To*>(to), count);
}

template <class From>
Loop converting_from(DType to) {
  if (to == DType::int64) return convert_row<From, int64_t>;
  return to == DType::float64 ? convert_row<From, double> : convert_row<From, float>;
}

template <class T>
void round_row(void* to, const void* from, const void*, const void*, int64_t count) {
  using A = RowOf<T>;
  constexpr int N = kLanes<A>;
  for (int64_t next = 0; next < count; next += N) {
    const int64_t i = std::min(next, count - N);
    T narrow[N];
    convert_run(static_cast<const A*>(from) + i, narrow, N);
    convert_run(narrow, static_cast<A*>(to) + i, N);
  }
}

}  // namespace

Move reading_move(DType dtype) { return move_of<true>(dtype); }
Move writing_move(DType dtype) { return move_of<false>(dtype); }

Loop converting_loop(DType from, DType to) {
  if (from == DType::int64) return converting_from<int64_t>(to);
  return from == DType::float64 ? converting_from<double>(to) : converting_from<float>(to);
}

Loop rounding_loop(DType dtype) {
  return with_any_type(dtype, [](auto stored) -> Loop { return round_row<decltype(stored)>; });
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
