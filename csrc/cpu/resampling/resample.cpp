// A line of the result runs along the last axis. It is a blend of the input's lines, to which that
// axis's map is applied. A task is a piece of some lines.
#include <memory>
#include <vector>

#include "cpu/common/copy.h"
#include "cpu/resampling/along_line.h"
#include "cpu/resampling/line_taps.h"
#include "cpu/resampling/padding.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::resampling {
namespace {

using namespace tuning::resampling;

// A part of a line, and the positions that it reads.
struct Piece {
  Range outputs, inputs;
};

// Of an axis that is not padded, whose outputs read the inputs in order.
template <class A>
Range read_in_order(const SampledAxis& axis, bool transposed, Range written) {
  const AxisTaps<A> taps(axis);
  const int64_t last = written.first + written.count - 1;
  if (!transposed) {
    const int64_t first = taps.row(written.first).first;
    return {first, taps.row(last).end - first};
  }
  const int64_t first = taps.readers(written.first).first;
  const auto readers = taps.readers(last);
  return {first, readers.first + readers.count - first};
}

template <class A>
Range read_in_any_order(const AxisMap<A>& map, Range written) {
  int64_t low = map.inputs, high = 0;
  const int64_t end = written.first + written.count;
  for (int64_t output = written.first, count, source; output < end; output += count) {
    count = std::min(map.end_of_alike(output), end) - output;
    const Taps<A> taps = Taps<A>::of(map, output, source);
    for (int64_t tap = 0; tap < taps.count; ++tap)
      low = std::min(low, taps.sources[tap]), high = std::max(high, taps.sources[tap] + count);
  }
  return high > low ? Range{low, high - low} : Range{0, 0};
}

template <class T>
class Job {
  using A = Accumulator<T>;
  static constexpr int64_t L = kLanes<A>;

 public:
  Job(const Context& context, const Resampling& op) : context_(context), op_(op) {}

  void run() {
    if (goes_along_lines(op_)) return along_lines();
    map_.emplace(op_.axis[2], op_.transposed);
    if (op_.axis[2].is_padded()) return pad();
    inner_ < L&& lines_ >= L / 2 ? across_lines() : line_by_line();
  }

 private:
  // Into pieces of about so many elements.
  void cut_lines(int64_t elements) {
    const int64_t outputs = op_.written(2), longest = std::max(op_.read(2), outputs);
    const int64_t wanted = ceil_div(longest * inner_, elements);
    const int64_t count = std::clamp<int64_t>(wanted, 1, ceil_div(outputs, kLeastOutputs));
    const auto piece_of = [&](Range own) {
      return Piece{own, op_.axis[2].is_padded()
                            ? read_in_any_order(*map_, own)
                            : read_in_order<A>(op_.axis[2], op_.transposed, own)};
    };
    int64_t read = 0;
    for (int64_t i = 0; i < count; ++i)
      read += pieces_.emplace_back(piece_of(part_of(outputs, count, i))).inputs.count;
    // The pieces of a map that wraps around would each read most of the line.
    if (read > 4 * longest) pieces_ = {piece_of({0, outputs})};
    for (const Piece& piece : pieces_) {
      most_in_ = std::max(most_in_, piece.inputs.count * inner_);
      most_out_ = std::max(most_out_, piece.outputs.count * inner_);
    }
  }

  int64_t lines_holding(int64_t elements) const { return ceil_div(elements, most_in_ + most_out_); }

  // Each thread calls make_worker(), and then worker(piece, lines, taps) for its tasks.
  template <class MakeWorker>
  void share_out(int64_t lines_to_a_task, MakeWorker make_worker) const {
    const int64_t pieces = pieces_.size();
    const double elements =
        1.0 * op_.outer * op_.read(0) * op_.read(1) * in_pitch_ + 1.0 * lines_ * out_pitch_;
    cpu::parallel(context_, ceil_div(lines_, lines_to_a_task) * pieces, elements,
                  [&](cpu::TaskQueue& queue) {
                    const auto worker = make_worker();
                    LineTaps<A> taps(depth_, height_);
                    queue.for_each([&](int64_t task) {
                      const Piece& piece = pieces_[take_block(task, pieces, 1).first];
                      const Range lines = take_block(task, lines_, lines_to_a_task);
                      taps.seek(lines.first);
                      worker(piece, lines, taps);
                    });
                  });
  }

  const T* input(int64_t line, const Piece& piece) const {
    return static_cast<const T*>(op_.x) + line * in_pitch_ + piece.inputs.first * inner_;
  }
  T* output(int64_t line, const Piece& piece) const {
    return static_cast<T*>(op_.result) + line * out_pitch_ + piece.outputs.first * inner_;
  }

  // Calls apply(to, from) for the piece of each line. `from` is x itself where nothing is blended.
  template <class Apply>
  void each_blend(const Piece& piece, Range lines, LineTaps<A>& line_taps, A* blend,
                  Apply apply) const {
    for (int64_t i = 0, first; i < lines.count; ++i) {
      const Taps<A> taps = line_taps.next(first);
      if (taps.is_copy()) {
        apply(output(lines.first + i, piece), input(first + *taps.sources, piece));
      } else {
        combine(blend, input(first, piece), 0, in_pitch_, taps, piece.inputs.count * inner_, A{});
        apply(output(lines.first + i, piece), blend);
      }
    }
  }

  // The lanes are the elements of a position.
  void line_by_line() {
    cut_lines(kLineElements);
    share_out(lines_holding(kTaskElements), [&] {
      return [&, blend = cpu::Scratch<A>(most_in_)](const Piece& piece, Range lines,
                                                    LineTaps<A>& taps) {
        each_blend(piece, lines, taps, blend.data(), [&](T* to, const auto* from) {
          apply_map(to, from, piece.inputs.first, *map_, piece.outputs, inner_);
        });
      };
    });
  }

  void along_lines() {
    cut_lines(kTaskElements);
    const bool back = op_.transposed;
    share_out(std::max(lines_holding(kTaskElements), kLinesToAPiece), [&] {
      return [&, blend = cpu::Scratch<A>(most_in_),
              own = std::make_unique<PieceTaps<A>>(op_.axis[2], back ? most_in_ : most_out_,
                                                   back ? most_out_ : 0)](
                 const Piece& piece, Range lines, LineTaps<A>& taps) {
        own->compute(back ? piece.inputs : piece.outputs);
        each_blend(piece, lines, taps, blend.data(), [&](T* to, const auto* from) {
          back ? own->scatter(to, from, piece.outputs) : own->gather(to, from - piece.inputs.first);
        });
      };
    });
  }

  // A position has too few elements for a vector, so the lanes are lines.
  void across_lines() {
    const int64_t lanes = std::min(round_up(lines_, L), 4 * L);
    cut_lines(kLineElements / lanes);
    share_out(round_up(lines_holding(kTaskElements), lanes), [&] {
      return [&, buffer = cpu::Scratch<A>(lanes * (2 * most_in_ + most_out_))](
                 const Piece& piece, Range lines, LineTaps<A>& taps) {
        for (int64_t done = 0; done < lines.count; done += lanes)
          in_lanes(piece, {lines.first + done, std::min(lanes, lines.count - done)}, lanes, taps,
                   buffer.data());
      };
    });
  }

  void in_lanes(const Piece& piece, Range lines, int64_t lanes, LineTaps<A>& line_taps,
                A* blends) const {
    const int64_t in = piece.inputs.count * inner_, out = piece.outputs.count * inner_;
    A *const turned = blends + lanes * most_in_, *const mapped = turned + lanes * most_in_;
    for (int64_t i = 0, first; i < lines.count; ++i) {
      const Taps<A> taps = line_taps.next(first);
      combine(blends + i * in, input(first, piece), 0, in_pitch_, taps, in, A{});
    }
    if (lines.count < lanes) std::fill_n(turned, lanes * in, A{});
    const View blended{blends, sizeof(A) == 8 ? DType::float64 : DType::float32};
    if (in > 0) read_box(blended, 0, turned, {Span{in, 1, lanes}, Span{lines.count, in, 1}});
    apply_map(mapped, turned, piece.inputs.first, *map_, piece.outputs, inner_ * lanes);
    write_box({output(lines.first, piece), op_.dtype}, 0, mapped,
              {Span{out, 1, lanes}, Span{lines.count, out_pitch_, 1}});
  }

  // Lines with the same taps are padded together: the neighbours within a large plane, or the same
  // line of many small planes.
  void pad() {
    cut_lines(kLineElements);
    const int64_t plane = op_.written(0) * op_.written(1),
                  wanted = lines_holding(2 * kLineElements);
    const bool across_planes = plane == 1 || wanted >= kFewestPlanes * plane;
    const int64_t most_lines = across_planes ? wanted / plane * plane : wanted;
    share_out(most_lines, [&] {
      return [&, blends = cpu::Scratch<A>(most_lines * most_in_)](const Piece& piece, Range lines,
                                                                  LineTaps<A>& line_taps) {
        for (int64_t i = 0, first, passed; i < (across_planes ? plane : lines.count); i += passed) {
          passed = across_planes ? 1 : std::min(line_taps.alike_ahead(), lines.count - i);
          const Taps<A> taps = line_taps.next(first, passed);
          const Lines alike = across_planes
                                  ? Lines{lines.count / plane,
                                          op_.read(0) * op_.read(1) * in_pitch_, plane * out_pitch_}
                                  : Lines{passed, in_pitch_, out_pitch_};
          pad_alike(piece, output(lines.first + i, piece), input(first, piece), taps, alike,
                    blends.data());
        }
      };
    });
  }

  void pad_alike(const Piece& piece, T* to, const T* from, Taps<A> taps, Lines lines,
                 A* blends) const {
    const int64_t in = piece.inputs.count * inner_, origin = piece.inputs.first * inner_;
    const A fill = static_cast<A>(op_.fill);
    if (taps.count == 0)
      return add_in_lines(to, from, 0, taps, piece.outputs.count * inner_, lines, fill);
    if (taps.count == 1)
      return pad_lines(to, from + *taps.sources * in_pitch_ - origin, *map_, piece.outputs, inner_,
                       lines, fill);
    add_in_lines(blends, from, in_pitch_, taps, in, {lines.count, lines.from_step, in}, fill);
    pad_lines(to, blends - origin, *map_, piece.outputs, inner_, {lines.count, in, lines.to_step},
              fill);
  }

  const Context& context_;
  const Resampling& op_;
  const AxisMap<A> depth_{op_.axis[0], op_.transposed}, height_{op_.axis[1], op_.transposed};
  const int64_t inner_ = op_.inner, lines_ = op_.outer * op_.written(0) * op_.written(1);
  const int64_t in_pitch_ = op_.read(2) * inner_, out_pitch_ = op_.written(2) * inner_;
  std::optional<AxisMap<A>> map_;  // of the last axis
  std::vector<Piece> pieces_;
  int64_t most_in_ = 0, most_out_ = 0;  // elements of a piece
};

}  // namespace

void resample(const Context& context, const Resampling& op) {
  with_float_type(op.dtype, [&](auto type) { Job<decltype(type)>(context, op).run(); });
}

}  // namespace torchnnx::TORCHNNX_ISA::resampling
