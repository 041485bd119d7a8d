#include "cpu/pooling/adjoining.h"

#include "cpu/pooling/lanes.h"
#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::pooling::adjoining {
namespace {

constexpr int kMostRows = 16;  // of the input, to a window

// A vector of N windows that are Width wide, on elements of type T.
template <class T, int Width, int N>
struct Windows {
  using Element = T;
  using A = Accumulator<T>;
  using V = Vec<A, N>;
  using Numbers = Mask<V>;
  static constexpr int kWidth = Width, kCount = N;

  static TORCHNNX_INLINE void read_taps(const T* from, V (&taps)[Width]) {
    prefetch(from, tuning::pooling::kBytesAhead);
    TORCHNNX_UNROLL
    for (int i = 0; i < Width; ++i) taps[i] = load<T, N>(from + i * N);
    TORCHNNX_UNROLL
    for (int round = 1; round < Width; round *= 2) {
      V sorted[Width];
      TORCHNNX_UNROLL
      for (int i = 0; i < Width / 2; ++i) {
        sorted[i] = shuffle<Unzip<0>>(taps[2 * i], taps[2 * i + 1]);
        sorted[Width / 2 + i] = shuffle<Unzip<1>>(taps[2 * i], taps[2 * i + 1]);
      }
      TORCHNNX_UNROLL
      for (int i = 0; i < Width; ++i) taps[i] = sorted[i];
    }
  }

  static TORCHNNX_INLINE void write_taps(T* to, V (&taps)[Width]) {
    prefetch(to, tuning::pooling::kBytesAhead);
    TORCHNNX_UNROLL
    for (int round = 1; round < Width; round *= 2) {
      V mixed[Width];
      TORCHNNX_UNROLL
      for (int i = 0; i < Width / 2; ++i) {
        mixed[2 * i] = shuffle<Zip<0>>(taps[i], taps[Width / 2 + i]);
        mixed[2 * i + 1] = shuffle<Zip<1>>(taps[i], taps[Width / 2 + i]);
      }
      TORCHNNX_UNROLL
      for (int i = 0; i < Width; ++i) taps[i] = mixed[i];
    }
    TORCHNNX_UNROLL
    for (int i = 0; i < Width; ++i) store(to + i * N, taps[i]);
  }

  // A narrow vector goes as the start of a whole one.
  static TORCHNNX_INLINE Numbers read_winners(const std::uint8_t* from) {
    std::uint8_t bytes[kLanes<A>] = {};
    memcpy(bytes, from, N);
    const auto whole = load_winners<A>(N == kLanes<A> ? from : bytes);
    Numbers numbers;
    memcpy(&numbers, &whole, sizeof(numbers));
    return numbers;
  }

  static TORCHNNX_INLINE void write_winners(std::uint8_t* to, Numbers numbers) {
    if constexpr (N == kLanes<A>) return store_winners<A>(to, numbers);
    store(to, convert<Vec<std::uint8_t, N>>(numbers));
  }
};

// The input rows of a window, as offsets from its first element.
struct Rows {
  int64_t offsets[kMostRows];
  int count;
};

// Calls body(Windows, rows, input offset, output offset) for vectors that cover every window. The
// last one of a row may overlap its neighbour.
template <class W, class Body>
void sweep(const Context& context, const Window& window, const View& x, const View& y, Body body) {
  const WindowAxis depth = window.axis[0], height = window.axis[1], width = window.axis[2];
  Rows rows{{}, 0};
  for (int64_t d = 0; d < depth.kernel; ++d)
    for (int64_t h = 0; h < height.kernel; ++h)
      rows.offsets[rows.count++] = (d * height.input + h) * width.input;
  const int64_t piece = tuning::pooling::kLongestPiece, pieces = ceil_div(width.output, piece);
  const int64_t tasks = y.numel() / width.output * pieces;
  cpu::parallel_for(context, tasks, 0.3 * x.numel(), [=](int64_t begin, int64_t end) {
    const Body own = body;  // so that no store seems to change what it holds
    const Rows own_rows = rows;
    int64_t row = begin / pieces, part = begin % pieces, h = row % height.output;
    int64_t d = row / height.output % depth.output, plane = row / height.output / depth.output;
    const int64_t outputs = width.output, last = outputs - W::kCount;
    for (int64_t left = end - begin; left > 0; --left) {
      const int64_t input =
          ((plane * depth.input + d * depth.kernel) * height.input + h * height.kernel) *
          width.input;
      // Pieces end a whole vector short, so that only the last one meets the overlap.
      const int64_t first = std::max<int64_t>(part * piece - W::kCount, 0);
      const int64_t stop = ++part == pieces ? outputs : part * piece - W::kCount;
      for (int64_t next = first; next < stop; next += W::kCount) {
        const int64_t at = std::min(next, last);
        own(W{}, own_rows, input + at * W::kWidth, row * outputs + at);
      }
      if (part < pieces) continue;
      part = 0, ++row;
      if (++h < height.output) continue;
      h = 0;
      if (++d == depth.output) d = 0, ++plane;
    }
  });
}

// With the widest vectors that a row fills.
template <class T, int Width, int N = kLanes<Accumulator<T>>, class Body>
bool sweep_if_filled(const Context& context, const Window& window, const View& x, const View& y,
                     Body body) {
  if (window.axis[2].output >= N)
    return sweep<Windows<T, Width, N>>(context, window, x, y, body), true;
  if constexpr (N > 4) return sweep_if_filled<T, Width, N / 2>(context, window, x, y, body);
  return false;
}

template <class Body>
bool run(const Context& context, const Window& window, const View& x, const View& y,
         const View& winners, Body body) {
  for (const WindowAxis& axis : window.axis)
    if (axis.stride != axis.kernel || axis.dilation != 1 || axis.low != 0 ||
        axis.output * axis.kernel > axis.input)
      return false;
  const int64_t width = window.axis[2].kernel;
  if (!is_floating(x.dtype) || !x.is_contiguous() || !y.is_contiguous() ||
      (width != 2 && width != 4) || window.taps() > kMostRows * width ||
      (winners.data && winners.dtype != DType::uint8))
    return false;
  return with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    return width == 2 ? sweep_if_filled<T, 2>(context, window, x, y, body)
                      : sweep_if_filled<T, 4>(context, window, x, y, body);
  });
}

}  // namespace

bool maxpool(const Context& context, const Window& window, const View& x, const View& y,
             const View& winners) {
  return run(context, window, x, y, winners,
             [from = x.data, to = y.data, found = winners.as<std::uint8_t>()](
                 auto windows, const Rows& rows, int64_t input, int64_t output)
                 __attribute__((always_inline)) {
                   using W = decltype(windows);
                   using T = typename W::Element;
                   using V = typename W::V;
                   V best = splat<V>(-std::numeric_limits<double>::infinity()), total{};
                   typename W::Numbers winner{};
                   const auto compete = [&](auto wins) TORCHNNX_INLINED {
                     typename W::Numbers number{};
                     for (int row = 0; row < rows.count; ++row) {
                       V taps[W::kWidth];
                       W::read_taps(static_cast<const T*>(from) + input + rows.offsets[row], taps);
                       TORCHNNX_UNROLL
                       for (int i = 0; i < W::kWidth; ++i, number += 1) wins(taps[i], number);
                     }
                   };
                   compete([&](V tap, auto number) {
                     const V larger = tap > best ? tap : best;
                     winner = larger > best ? number : winner;
                     best = larger, total += tap;
                   });
                   // Comparisons pass over a NaN, but the sum shows that there may be one.
                   if (__builtin_expect(any(total != total), 0))
                     compete([&](V tap, auto number) {
                       winner = tap != tap ? number : winner;
                       best = tap != tap ? tap : best;
                     });
                   store(static_cast<T*>(to) + output, best);
                   if (found) W::write_winners(found + output, winner);
                 });
}

bool gather(const Context& context, const Window& window, const View& x, const View& winners,
            const View& y) {
  return run(context, window, x, y, winners,
             [from = x.data, to = y.data, found = winners.as<std::uint8_t>()](
                 auto windows, const Rows& rows, int64_t input, int64_t output)
                 __attribute__((always_inline)) {
                   using W = decltype(windows);
                   using T = typename W::Element;
                   typename W::V chosen{};
                   auto ahead = W::read_winners(found + output);
                   for (int row = 0; row < rows.count; ++row) {
                     typename W::V taps[W::kWidth];
                     W::read_taps(static_cast<const T*>(from) + input + rows.offsets[row], taps);
                     TORCHNNX_UNROLL
                     for (int i = 0; i < W::kWidth; ++i, ahead -= 1)
                       chosen = ahead == 0 ? taps[i] : chosen;
                   }
                   store(static_cast<T*>(to) + output, chosen);
                 });
}

bool scatter(const Context& context, const Window& window, const View& y, const View& winners,
             const View& x) {
  if (y.numel() * window.taps() != x.numel()) return false;  // some inputs lie in no window
  return run(context, window, x, y, winners,
             [from = y.data, to = x.data, found = winners.as<std::uint8_t>()](
                 auto windows, const Rows& rows, int64_t input, int64_t output)
                 __attribute__((always_inline)) {
                   using W = decltype(windows);
                   using T = typename W::Element;
                   using V = typename W::V;
                   const V sum = V{} + load<T, W::kCount>(static_cast<const T*>(from) + output);
                   auto ahead = W::read_winners(found + output);
                   for (int row = 0; row < rows.count; ++row) {
                     V taps[W::kWidth];
                     TORCHNNX_UNROLL
                     for (int i = 0; i < W::kWidth; ++i, ahead -= 1)
                       taps[i] = ahead == 0 ? sum : V{};
                     W::write_taps(static_cast<T*>(to) + input + rows.offsets[row], taps);
                   }
                 });
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling::adjoining
