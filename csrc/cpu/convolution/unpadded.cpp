#include "cpu/convolution/unpadded.h"

#include "cpu/convolution/run.h"
#include "cpu/convolution/stage.h"
#include "cpu/streaming.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

constexpr int kMostHeight = 8, kLongestUnpaddedRun = 3;

// Neighbouring columns of positions whose runs meet the same padding.
template <class A>
struct Stretch {
  struct Run {
    const A* from;  // its first row that is not padding
    unsigned real;  // a bit for each such row
    int length;
    bool is_newest;  // no run has read its column for an earlier position
  };
  Run runs[kMostUnpaddedTaps];
  int run_count;
  int64_t width, channels, row_step, column_step;
  int64_t columns_ahead;  // to fetch, or 0
};

template <class A>
struct RowsBetweenZeros {
  Rows<A> real_rows;
  unsigned real;

  TORCHNNX_INLINE Vec<A> operator()(int row) {
    return __builtin_expect(real >> row & 1, 1) ? real_rows(row) : Vec<A>{};
  }
};

// The processor's prefetcher does not keep up with this many rows.
template <int Height, class A>
TORCHNNX_INLINE void fetch(const A* from, int64_t row_step, int64_t ahead, int64_t channel) {
  if (ahead == 0 || channel * sizeof(A) % 64 >= kVectorBytes) return;
  TORCHNNX_UNROLL
  for (int i = 0; i < Height; ++i) prefetch(from, (ahead + i * row_step) * sizeof(A));
}

// Calls body(a constant length, its rows, its first tap) for each run of one vector of a column.
template <int Height, class A, class Body>
TORCHNNX_INLINE void for_each_run(const Stretch<A>& s, int64_t column, int64_t channel, Body body) {
  const int64_t offset = column * s.column_step + channel;
  for (int i = 0, tap = 0; i < s.run_count; tap += s.runs[i++].length) {
    const auto& run = s.runs[i];
    with_constant<kLongestUnpaddedRun>(run.length, [&](auto length) TORCHNNX_INLINED {
      if (run.is_newest)
        fetch<Height + length - 1>(run.from + offset, s.row_step, s.columns_ahead * s.column_step,
                                   channel);
      body(length, RowsBetweenZeros<A>{{run.from + offset, s.row_step}, run.real}, tap);
    });
  }
}

template <int Height, class A>
__attribute__((noinline)) void multiply_stretch(const Stretch<A>& s, const A* weights,
                                                int64_t pitch, const A* start, Pixels<A> result) {
  const int64_t row_step = result.strides[2], column_step = result.strides[3];
  for (int64_t column = 0; column < s.width; ++column)
    for (int64_t next = 0; next < s.channels; next += kLanes<A>) {
      const int64_t c = std::min(next, s.channels - kLanes<A>);
      Vec<A> sums[Height];
      TORCHNNX_UNROLL
      for (int i = 0; i < Height; ++i) sums[i] = Vec<A>{};
      for_each_run<Height>(s, column, c, [&](auto length, auto rows, int tap) TORCHNNX_INLINED {
        add_run<length, false>(sums, rows, weights + tap * pitch + c, pitch);
      });
      A* to = result.data + column * column_step + c;
      fetch<Height>(to, row_step, s.columns_ahead * column_step, c);
      const Vec<A> addend = load(start + c);
      TORCHNNX_UNROLL
      for (int i = 0; i < Height; ++i, to += row_step) store(to, sums[i] + addend);
    }
}

template <int Height, class A>
__attribute__((noinline)) void sum_stretch(const Stretch<A>& s, Pixels<const A> y, A* sums,
                                           const int64_t* sum_rows) {
  const int64_t row_step = y.strides[2], column_step = y.strides[3];
  for (int64_t column = 0; column < s.width; ++column)
    for (int64_t next = 0; next < s.channels; next += kLanes<A>) {
      const int64_t c = std::min(next, s.channels - kLanes<A>);
      Rows<A> y_rows{y.data + column * column_step + c, row_step};
      fetch<Height>(y_rows.from, row_step, s.columns_ahead * column_step, c);
      Vec<A> held[Height];
      TORCHNNX_UNROLL
      for (int i = 0; i < Height; ++i) held[i] = y_rows(i);
      for_each_run<Height>(s, column, c, [&](auto length, auto rows, int tap) TORCHNNX_INLINED {
        sum_run<length>(held, rows, sums + next, sum_rows + tap);
      });
    }
}

int64_t offset_of_tap(const AxisPlan& axis, int64_t index) {
  return std::find_if(axis.taps.begin(), axis.taps.end(),
                      [&](const Tap& tap) { return tap.index == index; })
      ->offset;
}

}  // namespace

Tiling unpadded_tiling(int64_t batch, const Plan& plan, int64_t positions, bool copies) {
  Tiling tiling{batch, plan, positions, {1, 1, plan[1].taps.size() > 1 ? kMostHeight : 1, 1}};
  if (!copies) return tiling;
  tiling.size = tiling.total;
  tiling.size[0] =
      even_part(batch, tuned::kCopiedPixels /
                           std::clamp<int64_t>(larger_plane(plan), 1, tuned::kCopiedPixels));
  tiling.counts = {ceil_div(batch, tiling.size[0]), 1, 1, 1};
  return tiling;
}

template <class A>
Planes<A>::Planes(const View& tensor, const Tiling& tiling, int64_t channels, bool copies)
    : tensor_(tensor),
      copies_(copies),
      strides_(dense_strides({1, tensor.size[2], tensor.size[3], tensor.size[4]},
                             pitch_for<A>(round_up<int64_t>(channels, kLanes<A>)))),
      copy_(copies ? tiling.size[0] * strides_[0] : 0) {
  if (copies && tensor.channels() % kLanes<A>)
    std::fill_n(copy_.data(), tiling.size[0] * strides_[0], A{});
}

template <class A>
Pixels<const A> Planes<A>::read(const Tile& tile, Range channels) const {
  const int64_t offset = offset_of(tensor_, {tile.origin[0], 0, 0, 0}, channels.first);
  if (!copies_) return {tensor_.as<A>() + offset, strides_of(tensor_)};
  const Point size = {tile.size[0], tensor_.size[2], tensor_.size[3], tensor_.size[4]};
  read_box(tensor_, offset, copy_.data(), box_of(tensor_, size, channels.count, strides_, 1));
  return {copy_.data(), strides_};
}

template <class A>
Unpadded<A>::Unpadded(const Plan& plan, const View& source, const View& weight,
                      const std::vector<int64_t>& taps)
    : plan_(plan),
      taps_(taps),
      waits_for_memory_(needs_no_copy<A>(plan, source) &&
                        larger_plane(plan) * source.batch() * source.channels() * sizeof(A) >
                            tuned::kCachedUnpaddedBytes) {
  const int64_t height = weight.size[3], width = weight.size[4];
  PerAxis below{};
  for (int64_t tap : taps) {
    const PerAxis offset = {offset_of_tap(plan[0], tap / width / height),
                            offset_of_tap(plan[1], tap / width % height),
                            offset_of_tap(plan[2], tap % width)};
    if (runs_.empty() || offset != below || runs_.back().length == kLongestUnpaddedRun)
      runs_.push_back({offset, 0});
    ++runs_.back().length;
    below = {offset[0], offset[1] + plan[1].step, offset[2]};
  }
}

// Calls body(a constant height, the stretch, its first position within the tile).
template <class A>
template <class Body>
void Unpadded<A>::for_each_stretch(const Tile& positions, int64_t channels, Pixels<const A> source,
                                   Body body) const {
  const AxisPlan &down = plan_[1], &across = plan_[2];
  const Point &origin = positions.origin, &size = positions.size;
  if (volume(size) == 0) return;
  // The positions for which an offset is inside the source, counted from `first`.
  const auto inside = [](const AxisPlan& axis, int64_t offset, int64_t first) {
    return std::pair(ceil_div(-offset, axis.step) - first,
                     ceil_div(axis.source - offset, axis.step) - first);
  };
  Stretch<A> s;
  s.run_count = static_cast<int>(runs_.size());
  s.channels = channels;
  // A step beyond the source is never taken, and could overflow.
  s.row_step = std::min(down.step, down.source) * source.strides[2];
  s.column_step = std::min(across.step, across.source) * source.strides[3];
  s.columns_ahead =
      waits_for_memory_ ? ceil_div<int64_t>(tuned::kUnpaddedBytesAhead, sizeof(A) * channels) : 0;
  std::pair<int64_t, int64_t> rows[kMostUnpaddedTaps], columns[kMostUnpaddedTaps];
  for (int i = 0; i < s.run_count; ++i) {
    rows[i] = inside(down, runs_[i].offset[1], origin[2]);
    columns[i] = inside(across, runs_[i].offset[2], origin[3]);
    s.runs[i].length = runs_[i].length;
    s.runs[i].is_newest = runs_[i].offset[2] + across.step > across.taps.back().offset;
  }
  const auto describe = [&](const Point& at, int64_t height) {
    s.width = size[3] - at[3];
    for (int i = 0; i < s.run_count; ++i) {
      const PerAxis& offset = runs_[i].offset;
      const auto [left, right] = columns[i];
      const int64_t first = std::max<int64_t>(rows[i].first - at[2], 0),
                    end = std::min(rows[i].second - at[2], height + runs_[i].length - 1);
      const Point corner = {at[0], (origin[1] + at[1]) * plan_[0].step + offset[0],
                            (origin[2] + at[2] + first) * down.step + offset[1],
                            (origin[3] + at[3]) * across.step + offset[2]};
      const bool is_real = corner[1] >= 0 && corner[1] < plan_[0].source && first < end &&
                           at[3] >= left && at[3] < right;
      s.runs[i].real = is_real ? (1u << end) - (1u << first) : 0;
      s.runs[i].from = is_real ? source.from(corner).data : source.data;
      if (at[3] < right) s.width = std::min(s.width, (at[3] < left ? left : right) - at[3]);
    }
  };
  for (int64_t n = 0; n < size[0]; ++n)
    for (int64_t d = 0; d < size[1]; ++d) {
      const auto sweep = [&](auto height, int64_t top) {
        for (Point at = {n, d, top, 0}; at[3] < size[3]; at[3] += s.width) {
          describe(at, height);
          body(height, s, at);
        }
      };
      // A stride multiplies the rows that are read at once, and memory serves a few rows faster.
      if (waits_for_memory_ && down.step > 1)
        for_each_block<kMostHeight / 2>(size[2], sweep);
      else
        for_each_block<kMostHeight>(size[2], sweep);
    }
}

template <class A>
void Unpadded<A>::multiply(const Tile& positions, int64_t channels, Pixels<const A> source,
                           const A* weights, int64_t pitch, const A* start,
                           Pixels<A> result) const {
  for_each_stretch(positions, channels, source,
                   [&](auto height, const Stretch<A>& s, const Point& at) {
                     multiply_stretch<height>(s, weights, pitch, start, result.from(at));
                   });
}

template <class A>
void Unpadded<A>::add_products(const Tile& positions, int64_t channels, Pixels<const A> source,
                               Pixels<const A> y, A* sums, int64_t pitch) const {
  int64_t sum_rows[kMostUnpaddedTaps];
  for (std::size_t i = 0; i < taps_.size(); ++i) sum_rows[i] = taps_[i] * pitch;
  for_each_stretch(positions, channels, source,
                   [&](auto height, const Stretch<A>& s, const Point& at) {
                     sum_stretch<height>(s, y.from(at), sums, sum_rows);
                   });
}

template class Planes<float>;
template class Planes<double>;
template class Unpadded<float>;
template class Unpadded<double>;

}  // namespace torchnnx::TORCHNNX_ISA::convolution
