// Each window's mean, and the transpose of that.
#include <algorithm>

#include "core/pooling.h"
#include "cpu/pooling/sweep.h"

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

template <class A>
struct Sum {
  const A* from;
  A* to;
  A divisor;
  bool streams;

  template <class G, int N = G::kSize>
  TORCHNNX_INLINE void operator()(const G& group) const {
    Vec<A> total[N] = {};
    for (const Tap& tap : group.taps) {
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) total[i] += group.source(i, tap).read(from);
    }
    if (divisor != 1) {
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) total[i] /= divisor;
    }
    group.put(to, total, streams);
  }
};

template <class A>
void sum_taps(Tile& tile, const A* source, Strides source_strides, A* result, A divisor,
              bool streams) {
  Pass passes[kAxes];
  const int count = tile.separated_passes(passes);
  passes[0].source = source_strides;
  for (int i = 0; i < count; ++i) {
    const bool last = i == count - 1;
    A* target = last ? result : tile.temporary<A>(passes[i].target_pixels);
    sweep<A>(tile, passes[i], Sum<A>{source, target, last ? divisor : 1, last && streams});
    source = target;
  }
}

// One axis's factor in the divisor of output o.
template <class A>
A factor(const Window& window, const Divisor& divisor, int axis, int64_t o) {
  if (divisor.fixed) return static_cast<A>(axis == 0 ? divisor.fixed : 1);
  return static_cast<A>(std::max<int64_t>(1, divisor.count(window.axis[axis], o)));
}

// The divisor of all the tile's windows, or 0 if they may differ.
template <class A>
A common_divisor(const Tile& tile, const Divisor& divisor) {
  A product = 1;
  for (int a = 0; a < kAxes; ++a) {
    const WindowAxis& axis = tile.window().axis[a];
    const Span outputs = tile.span(kOutput, a);
    for (int64_t o : {outputs.begin, outputs.end - 1})
      if (!divisor.fixed && divisor.count(axis, o) < axis.kernel) return 0;
    product *= factor<A>(tile.window(), divisor, a, outputs.begin);
  }
  return product;
}

// Divides each of the tile's outputs by its window's divisor.
template <class A>
void divide(const Tile& tile, const Divisor& divisor, const A* from, A* to, Strides to_strides) {
  const Strides from_strides = tile.strides(kOutput);
  const int64_t width = tile.width(), columns = tile.span(kOutput, 2).size();
  const auto count = [&](int a, int64_t o) {
    return factor<A>(tile.window(), divisor, a, tile.span(kOutput, a).begin + o);
  };
  const cpu::Scratch<A> column_counts(columns);
  for (int64_t w = 0; w < columns; ++w) column_counts[w] = count(2, w);
  for (int64_t d = 0; d < tile.span(kOutput, 0).size(); ++d)
    for (int64_t h = 0; h < tile.span(kOutput, 1).size(); ++h) {
      const A rows = count(0, d) * count(1, h);
      for (int64_t w = 0; w < columns; ++w) {
        const auto by = splat<Vec<A>>(rows * column_counts[w]);
        const A* source = from + from_strides.offset(d, h, w);
        A* target = to + to_strides.offset(d, h, w);
        int64_t lane = 0;
        for (; lane + kLanes<A> <= width; lane += kLanes<A>)
          store(target + lane, load(source + lane) / by);
        for (; lane < width; ++lane) target[lane] = source[lane] / by[0];
      }
    }
}

template <class A>
void find_means(Tile& tile, const Divisor& divisor, const View& x, const View& y) {
  A* means = tile.write<A>(y, kOutput);
  const A common = common_divisor<A>(tile, divisor);
  sum_taps(tile, tile.read<A>(x, kInput), tile.strides(kInput), means, common == 0 ? 1 : common,
           false);
  if (common == 0) divide(tile, divisor, means, means, tile.strides(kOutput));
}

template <class A>
void spread(Tile& tile, const Divisor& divisor, const View& y, const View& x) {
  A* shares = tile.temporary<A>(tile.pixels(kOutput));
  divide(tile, divisor, tile.read<A>(y, kOutput), shares, tile.dense_strides(kOutput));
  const bool streams = tile.stream_to(x);
  sum_taps(tile, shares, tile.dense_strides(kOutput), tile.write<A>(x, kInput), A{1}, streams);
}

}  // namespace

void meanpool(const Context& context, const Window& window, const Divisor& divisor, const View& x,
              const View& y) {
  const auto body = x.dtype == DType::float64 ? find_means<double> : find_means<float>;
  for_each_tile(context, window, x, y, Direction::forward,
                [&](Tile& tile) { body(tile, divisor, x, y); });
}

void meanpool_transpose(const Context& context, const Window& window, const Divisor& divisor,
                        const View& y, const View& x) {
  const auto body = x.dtype == DType::float64 ? spread<double> : spread<float>;
  for_each_tile(context, window, x, y, Direction::spread,
                [&](Tile& tile) { body(tile, divisor, y, x); });
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
