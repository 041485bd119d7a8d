// A line of the result runs along the last axis. It is a blend of the input's lines, to which that
// axis's map is applied. Where a position has too few elements for a vector, lines become the
// lanes.
#include <vector>

#include "cpu/common/copy.h"
#include "cpu/resampling/combine.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::resampling {
namespace {

using namespace tuning::resampling;

void check(const AxisMap& map) {
  const int64_t rows = map.outputs - map.plain;
  if (rows == 0) return;
  const auto is_input = [&](int64_t source) { return source >= 0 && source < map.inputs; };
  if (map.starts[0] < 0 || !std::is_sorted(map.starts, map.starts + rows + 1) ||
      map.starts[rows] > map.taps ||
      !std::all_of(map.sources + map.starts[0], map.sources + map.starts[rows], is_input))
    throw std::invalid_argument("resample: a map holds an index out of range");
}

// A part of a line, and the positions that it reads.
struct Piece {
  Range outputs, inputs;

  Piece(const AxisMap& map, Range own) : outputs(own) {
    int64_t low = map.inputs, high = 0;
    const auto reach = [&](int64_t first, int64_t end) {
      low = std::min(low, first), high = std::max(high, end);
    };
    for (int64_t output = own.first, end = own.first + own.count; output < end; ++output) {
      if (map.is_plain(output)) {
        const int64_t last = std::min(end, map.first_plain + map.plain) - 1;
        reach(map.source_of_plain(output), map.source_of_plain(last) + 1);
        output = last;
        continue;
      }
      const int64_t* const start = map.starts + map.row_of(output);
      for (int64_t tap = start[0]; tap < start[1]; ++tap)
        reach(map.sources[tap], map.sources[tap] + 1);
    }
    inputs = high > low ? Range{low, high - low} : Range{0, 0};
  }
};

std::vector<Piece> pieces_of(const AxisMap& map, int64_t run) {
  const int64_t wanted = ceil_div(std::max(map.inputs, map.outputs) * run, kLineElements);
  const int64_t count = std::clamp<int64_t>(wanted, 1, ceil_div(map.outputs, kLeastOutputs));
  std::vector<Piece> pieces;
  int64_t read = 0;
  for (int64_t i = 0; i < count; ++i)
    read += pieces.emplace_back(map, part_of(map.outputs, count, i)).inputs.count;
  // The pieces of a map that wraps around would each read most of the line.
  if (read > 4 * std::max(map.inputs, map.outputs)) return {Piece(map, {0, map.outputs})};
  return pieces;
}

// The input's lines that make one line of the result after another.
template <class A>
class LineTaps {
 public:
  explicit LineTaps(const Resampling& op) : depth_(op.axis[0]), height_(op.axis[1]) {}

  void seek(int64_t line) {
    y_ = line % height_.outputs, line /= height_.outputs;
    z_ = line % depth_.outputs, plane_ = line / depth_.outputs * depth_.inputs;
  }

  // The sources count from the line `first`.
  TORCHNNX_INLINE Taps<A> next(int64_t& first) {
    const Taps<A> deep = along(depth_, z_, plain_[0]);
    Taps<A> taps = along(height_, y_, plain_[1]);
    first = plane_ * height_.inputs;
    if (deep.count == 1 && *deep.weights == 1)
      first += *deep.sources * height_.inputs;
    else
      taps = product(deep, taps);
    if (++y_ == height_.outputs && (y_ = 0, ++z_ == depth_.outputs))
      z_ = 0, plane_ += depth_.inputs;
    return taps;
  }

 private:
  static TORCHNNX_INLINE Taps<A> along(const AxisMap& map, int64_t output, int64_t& source) {
    static constexpr A kOne = 1;
    if (!map.is_plain(output)) return Taps<A>::listed(map, output);
    source = map.source_of_plain(output);
    return {&source, &kOne, 1};
  }

  Taps<A> product(Taps<A> deep, Taps<A> high) {
    sources_.clear(), weights_.clear();
    for (int64_t i = 0; i < deep.count; ++i) {
      for (int64_t j = 0; j < high.count; ++j) {
        sources_.push_back(deep.sources[i] * height_.inputs + high.sources[j]);
        weights_.push_back(deep.weights[i] * high.weights[j]);
      }
    }
    return {sources_.data(), weights_.data(), deep.count * high.count};
  }

  const AxisMap depth_, height_;
  int64_t plane_ = 0, z_ = 0, y_ = 0, plain_[2] = {};
  std::vector<int64_t> sources_;
  std::vector<A> weights_;
};

template <class T>
class Job {
  using A = Accumulator<T>;
  static constexpr int64_t L = kLanes<A>;

 public:
  explicit Job(const Resampling& op)
      : op_(op),
        map_(op.axis[2]),
        lines_(op.outer * op.axis[0].outputs * op.axis[1].outputs),
        in_pitch_(map_.inputs * op.inner),
        out_pitch_(map_.outputs * op.inner),
        lanes_(op.inner < L && lines_ >= L / 2 &&
                       map_.plain < kMostlyPlain * (map_.outputs - map_.plain)
                   ? std::min(round_up(lines_, L), 4 * L)
                   : 1),
        pieces_(pieces_of(map_, op.inner * lanes_)) {
    for (const Piece& piece : pieces_) {
      most_in_ = std::max(most_in_, piece.inputs.count * op.inner);
      most_out_ = std::max(most_out_, piece.outputs.count * op.inner);
    }
  }

  void run(const Context& context) const {
    const int64_t pieces = pieces_.size();
    const int64_t group = round_up(ceil_div(kTaskElements, most_in_ + most_out_), lanes_);
    const double elements = 1.0 * op_.outer * op_.axis[0].inputs * op_.axis[1].inputs * in_pitch_ +
                            1.0 * lines_ * out_pitch_;
    cpu::parallel(context, ceil_div(lines_, group) * pieces, elements, [&](cpu::TaskQueue& queue) {
      const cpu::Scratch<A> buffer(lanes_ > 1 ? lanes_ * (2 * most_in_ + most_out_) : most_in_);
      LineTaps<A> taps(op_);
      queue.for_each([&](int64_t task) {
        const Piece& piece = pieces_[take_block(task, pieces, 1).first];
        const Range lines = take_block(task, lines_, group);
        taps.seek(lines.first);
        lanes_ > 1 ? across_lines(piece, lines, taps, buffer.data())
                   : line_by_line(piece, lines, taps, buffer.data());
      });
    });
  }

 private:
  const T* input(int64_t line, const Piece& piece) const {
    return static_cast<const T*>(op_.x) + line * in_pitch_ + piece.inputs.first * op_.inner;
  }

  void line_by_line(const Piece& piece, Range lines, LineTaps<A>& line_taps, A* blend) const {
    const int64_t inner = op_.inner, origin = piece.inputs.first;
    const A fill = static_cast<A>(op_.fill);
    T* to = static_cast<T*>(op_.result) + lines.first * out_pitch_ + piece.outputs.first * inner;
    for (int64_t i = 0, first; i < lines.count; ++i, to += out_pitch_) {
      const Taps<A> taps = line_taps.next(first);
      if (taps.count == 1 && *taps.weights == 1) {
        apply_map(to, input(first + *taps.sources, piece), origin, map_, piece.outputs, inner,
                  fill);
      } else {
        combine(blend, input(first, piece), 0, in_pitch_, taps, piece.inputs.count * inner, fill);
        apply_map(to, blend, origin, map_, piece.outputs, inner, fill);
      }
    }
  }

  void across_lines(const Piece& piece, Range lines, LineTaps<A>& line_taps, A* blends) const {
    const int64_t inner = op_.inner, in = piece.inputs.count * inner,
                  out = piece.outputs.count * inner;
    const A fill = static_cast<A>(op_.fill);
    A *const turned = blends + lanes_ * most_in_, *const mapped = turned + lanes_ * most_in_;
    for (int64_t done = 0; done < lines.count; done += lanes_) {
      const int64_t count = std::min(lanes_, lines.count - done);
      for (int64_t i = 0, first; i < count; ++i) {
        const Taps<A> taps = line_taps.next(first);
        combine(blends + i * in, input(first, piece), 0, in_pitch_, taps, in, fill);
      }
      if (count < lanes_) std::fill_n(turned, lanes_ * in, A{});
      const View blended{blends, sizeof(A) == 8 ? DType::float64 : DType::float32};
      if (in > 0) read_box(blended, 0, turned, {Span{in, 1, lanes_}, Span{count, in, 1}});
      apply_map(mapped, turned, piece.inputs.first, map_, piece.outputs, inner * lanes_, fill);
      write_box({op_.result, op_.dtype},
                (lines.first + done) * out_pitch_ + piece.outputs.first * inner, mapped,
                {Span{out, 1, lanes_}, Span{count, out_pitch_, 1}});
    }
  }

  const Resampling& op_;
  const AxisMap& map_;
  int64_t lines_, in_pitch_, out_pitch_, lanes_;
  std::vector<Piece> pieces_;
  int64_t most_in_ = 0, most_out_ = 0;
};

}  // namespace

void resample(const Context& context, const Resampling& op) {
  for (const AxisMap& map : op.axis) check(map);
  with_float_type(op.dtype, [&](auto type) { Job<decltype(type)>(op).run(context); });
}

}  // namespace torchnnx::TORCHNNX_ISA::resampling
