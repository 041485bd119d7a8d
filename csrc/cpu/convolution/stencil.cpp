#include "cpu/convolution/stencil.h"

#include <optional>

#include "cpu/activation/activator.h"
#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

constexpr int kSide = 3, kRows = 4;  // the rows of a block share their loads

bool is_stencil(const Plan& plan, int64_t groups, const View& source, const View& result) {
  for (int axis = 0; axis < kAxes; ++axis) {
    const AxisPlan& along = plan[axis];
    const int reach = axis == 0 ? 0 : kSide / 2;
    if (along.step != 1 || along.phases != 1 || along.source != along.result ||
        along.taps.size() != 2u * reach + 1 || along.taps.front().offset != -reach ||
        along.taps.back().offset != reach)
      return false;
  }
  const int64_t lanes = source.dtype == DType::float64 ? kLanes<double> : kLanes<float>;
  return source.channels() == groups && result.channels() == groups && source.size[2] == 1 &&
         source.size[4] > lanes && source.is_contiguous() && result.is_contiguous();
}

// The neighbours of a vector at the end of a row, from that vector and one of zeros.
template <int Side>
struct Shift {
  static constexpr int source(int i, int n) { return i + Side < 0 ? n : i + Side; }
};

template <class T>
struct Plane {
  using V = Vec<Accumulator<T>>;
  static constexpr int L = kWidth<V>;

  const T *data, *zeros;
  int64_t height, width;

  // Calls add(row of the block, tap's row, tap's column, source) down each column of the window in
  // turn, between begin(x) and end(x), for each vector of a block. The last overlaps its neighbour.
  template <int Rows, bool FromRight = false, class Begin, class Add, class End>
  TORCHNNX_INLINE void for_each_term(int64_t top, Begin begin, Add add, End end) const {
    const T* rows[Rows + kSide - 1];
    TORCHNNX_UNROLL
    for (int i = 0; i < Rows + kSide - 1; ++i)
      rows[i] = top + i < 1 || top + i > height ? zeros : data + (top + i - 1) * width;
    const auto at = [&](int64_t x, auto edge) TORCHNNX_INLINED {
      begin(x);
      TORCHNNX_UNROLL
      for (int turn = 0; turn < kSide; ++turn) {
        const int column = FromRight ? kSide - 1 - turn : turn;
        TORCHNNX_UNROLL
        for (int i = 0; i < Rows + kSide - 1; ++i) {
          const V value = edge && column - 1 == edge ? shuffle<Shift<edge>>(load(rows[i] + x), V{})
                                                     : load(rows[i] + x + column - 1);
          if (column == 0 && i >= kSide - 1) prefetch(rows[i] + x, tuned::kStencilBytesAhead);
          TORCHNNX_UNROLL
          for (int tap = 0; tap < kSide; ++tap)
            if (i - tap >= 0 && i - tap < Rows) add(i - tap, tap, column, value);
        }
      }
      end(x);
    };
    at(0, std::integral_constant<int, -1>{});
    for (int64_t x = L; x < width - L; x += L) at(x, std::integral_constant<int, 0>{});
    at(width - L, std::integral_constant<int, 1>{});
  }
};

// Calls body(rows, top) on whole blocks, and then on single rows.
template <class Body>
TORCHNNX_INLINE void for_each_row_block(Range rows, Body body) {
  int64_t top = rows.first;
  const int64_t end = top + rows.count;
  for (; top + kRows <= end; top += kRows) body(std::integral_constant<int, kRows>{}, top);
  for (; top < end; ++top) body(std::integral_constant<int, 1>{}, top);
}

template <class T>
struct ZeroRow : cpu::Scratch<T> {
  explicit ZeroRow(int64_t width) : cpu::Scratch<T>(width) {
    std::fill_n(this->data(), width, T{});
  }
};

int64_t band_rows(const View& view) {
  return round_up<int64_t>(ceil_div(tuned::kStencilBandPixels, view.size[4]), kRows);
}

template <class T, bool FromRight, class A = Accumulator<T>>
__attribute__((flatten)) void correlate_band(const Plane<T> plane, Range rows,
                                             const A (&filter)[kSide][kSide], A bias, T* result) {
  using V = Vec<A>;
  V weights[kSide][kSide];
  TORCHNNX_UNROLL
  for (int i = 0; i < kSide * kSide; ++i)
    weights[i / kSide][i % kSide] = splat<V>(filter[i / kSide][i % kSide]);
  for_each_row_block(rows, [&](auto count, int64_t top) {
    V sums[count];
    plane.template for_each_term<count, FromRight>(
        top,
        [&](int64_t) {
          TORCHNNX_UNROLL
          for (int i = 0; i < count.value; ++i) sums[i] = V{};
        },
        [&](int i, int row, int column, V value) {
          sums[i] = fma(value, weights[row][column], sums[i]);
        },
        [&](int64_t x) {
          TORCHNNX_UNROLL
          for (int i = 0; i < count.value; ++i) {
            T* const to = result + (top + i) * plane.width + x;
            prefetch(to, tuned::kStencilBytesAhead);
            store(to, sums[i] + bias);
          }
        });
  });
}

template <class T, class A = Accumulator<T>>
void correlate_planes(const Context& context, const Correlation& c) {
  const int64_t height = c.result.size[3], width = c.result.size[4], band = band_rows(c.result);
  const ZeroRow<T> zeros(width);
  const ChannelValues<A> bias(c.bias, c.groups), parameter(c.epilogue.parameter, c.groups);
  T* const y = c.result.as<T>();
  T* const z = c.epilogue.pre_activation ? static_cast<T*>(c.epilogue.pre_activation) : y;
  // Columns are added in the filter's order, which the data gradient mirrors.
  const auto run_band =
      c.plan[2].taps[0].index ? correlate_band<T, true> : correlate_band<T, false>;
  const int64_t tasks = c.result.batch() * c.groups * ceil_div(height, band);
  cpu::parallel_for(context, tasks, c.result.numel(), [&](int64_t begin, int64_t end) {
    std::optional<Activator<A>> activator;
    if (c.epilogue.activation) activator.emplace(c.epilogue.activation);
    for (int64_t task = begin; task < end; ++task) {
      int64_t plane = task;
      const Range rows = take_block(plane, height, band);
      const int64_t channel = plane % c.groups, offset = plane * height * width;
      A filter[kSide][kSide];
      for (int i = 0; i < kSide; ++i)
        for (int j = 0; j < kSide; ++j)
          filter[i][j] = static_cast<A>(
              c.weight
                  .as<T>()[channel * c.group_stride + c.plan[0].taps[0].index * c.weight.stride[2] +
                           c.plan[1].taps[i].index * c.weight.stride[3] +
                           c.plan[2].taps[j].index * c.weight.stride[4]]);
      run_band({c.source.as<T>() + offset, zeros.data(), height, width}, rows, filter,
               bias[channel], z + offset);
      if constexpr (std::is_same_v<T, A>) {
        if (!activator) continue;
        if (c.epilogue.parameter.data) activator->first = parameter[channel];
        const int64_t first = offset + rows.first * width;
        (*activator)({y + first, z + first}, rows.count* width);
      }
    }
  });
}

// Adds a band's products to a total for each tap and lane.
template <class T, class A = Accumulator<T>>
__attribute__((flatten)) void add_band(const Plane<T> plane, Range rows, const T* y,
                                       double (&totals)[kSide * kSide][kLanes<A>]) {
  using V = Vec<A>;
  V sums[kSide * kSide] = {};
  for_each_row_block(rows, [&](auto count, int64_t top) {
    V cotangent[count];
    Mask<V> is_new;
    int64_t done = 0;
    plane.template for_each_term<count>(
        top,
        [&](int64_t x) {
          is_new = iota<Mask<V>>() >= splat<Mask<V>>(done - x);
          TORCHNNX_UNROLL
          for (int i = 0; i < count.value; ++i) {
            const T* const from = y + (top + i) * plane.width + x;
            prefetch(from, tuned::kStencilBytesAhead);
            cotangent[i] = load(from);
          }
        },
        [&](int i, int row, int column, V value) {
          V& sum = sums[row * kSide + column];
          sum = is_new ? fma(value, cotangent[i], sum) : sum;
        },
        [&](int64_t x) { done = x + kLanes<A>; });
  });
  TORCHNNX_UNROLL
  for (int tap = 0; tap < kSide * kSide; ++tap) {
    A lanes[kLanes<A>];
    store(lanes, sums[tap]);
    for (int i = 0; i < kLanes<A>; i += kLanes<double>)
      store(totals[tap] + i,
            load(totals[tap] + i) + convert<Vec<double>>(load<A, kLanes<double>>(lanes + i)));
  }
}

template <class T, class A = Accumulator<T>>
void sum_planes(const Context& context, const View& x, const View& y, const View& weight) {
  const int64_t height = x.size[3], width = x.size[4], band = band_rows(x);
  const ZeroRow<T> zeros(width);
  cpu::parallel_for(context, x.channels(), x.numel(), [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      double totals[kSide * kSide][kLanes<A>] = {};
      for (int64_t sample = 0; sample < x.batch(); ++sample) {
        const int64_t offset = (sample * x.channels() + channel) * height * width;
        for (int64_t top = 0; top < height; top += band)
          add_band<T>({x.as<T>() + offset, zeros.data(), height, width},
                      {top, std::min(band, height - top)}, y.as<T>() + offset, totals);
      }
      for (int tap = 0; tap < kSide * kSide; ++tap) {
        double total = 0;
        for (const double lane : totals[tap]) total += lane;
        weight.as<T>()[channel * weight.stride[0] + tap / kSide * weight.stride[3] +
                       tap % kSide * weight.stride[4]] = static_cast<T>(static_cast<A>(total));
      }
    }
  });
}

}  // namespace

bool correlate_stencil(const Context& context, const Correlation& c) {
  const bool would_round_twice = c.epilogue.activation && size_of(c.result.dtype) == 2;
  if (c.algorithm == Algorithm::im2col || would_round_twice ||
      !is_stencil(c.plan, c.groups, c.source, c.result))
    return false;
  with_float_type(c.result.dtype, [&](auto each) { correlate_planes<decltype(each)>(context, c); });
  return true;
}

bool stencil_filter_gradient(const Context& context, const Plan& plan, int64_t groups,
                             const View& x, const View& y, const View& weight) {
  if (groups < tuned::kFewestStencilChannels || x.size[4] > tuned::kStencilBandPixels ||
      !is_stencil(plan, groups, x, y))
    return false;
  with_float_type(x.dtype, [&](auto each) { sum_planes<decltype(each)>(context, x, y, weight); });
  return true;
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
