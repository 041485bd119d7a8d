// im2col and col2im, as one strided copy or sum per tap and row.
#include "core/columns.h"

#include <algorithm>

#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "cpu/transpose.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

using namespace tuning::columns;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// The outputs whose `tap` reads one of `inputs`.
Range readers(const WindowAxis& axis, int64_t tap, Range inputs, Range outputs) {
  const auto first_from = [&](int64_t i) {
    return std::clamp(ceil_div(i - axis.source(0, tap), axis.stride), outputs.begin, outputs.end);
  };
  return {first_from(inputs.begin), first_from(inputs.end)};
}

// An image of the window's `field` sizes, cut into boxes that are each one stretch of memory.
class Boxes {
 public:
  Boxes(const Window& window, int64_t WindowAxis::* field) {
    int64_t room = kBoxElements;
    for (int a = kAxes - 1; a >= 0; --a) {
      size_[a] = window.axis[a].*field;
      counts_[a] = ceil_div(size_[a], std::max<int64_t>(room, 1));
      step_[a] = ceil_div(size_[a], counts_[a]);
      counts_[a] = ceil_div(size_[a], step_[a]);
      room /= size_[a];
    }
  }

  int64_t count() const { return counts_[0] * counts_[1] * counts_[2]; }

  // Returns the offset of the box's corner.
  int64_t get(int64_t index, Range (&box)[kAxes]) const {
    for (int a = kAxes - 1; a >= 0; index /= counts_[a--]) {
      const int64_t begin = index % counts_[a] * step_[a];
      box[a] = {begin, std::min(begin + step_[a], size_[a])};
    }
    return (box[0].begin * size_[1] + box[1].begin) * size_[2] + box[2].begin;
  }

 private:
  int64_t size_[kAxes], step_[kAxes], counts_[kAxes];
};

// The rows of one tap that pair an input in one box with an output in another.
struct Overlap {
  int64_t tap;
  int64_t input, output;  // offsets of the first pair, each in its whole image
  int64_t count[kAxes];
};

// Finds them once for a pair of boxes, and keeps them for the planes that follow.
class Overlaps {
 public:
  Overlaps(const Window& window, bool lists_all)
      : window_(window), list_(window.taps()), lists_all_(lists_all) {}

  void find(int64_t box, const Range (&inputs)[kAxes], const Range (&outputs)[kAxes]) {
    if (std::exchange(box_, box) == box) return;
    const auto& [depth, height, width] = window_.axis;
    Overlap* next = list_.data();
    for (int64_t i = 0; i < depth.kernel; ++i) {
      const Range d = readers(depth, i, inputs[0], outputs[0]);
      for (int64_t j = 0; j < height.kernel; ++j) {
        const Range h = readers(height, j, inputs[1], outputs[1]);
        if (!lists_all_ && (d.size() == 0 || h.size() == 0)) continue;
        for (int64_t k = 0; k < width.kernel; ++k, ++next) {
          const Range w = readers(width, k, inputs[2], outputs[2]);
          *next = {(i * height.kernel + j) * width.kernel + k, 0, 0, {}};
          if (d.size() == 0 || h.size() == 0 || w.size() == 0) continue;
          const int64_t row = depth.source(d.begin, i) * height.input + height.source(h.begin, j);
          *next = {next->tap,
                   row * width.input + width.source(w.begin, k),
                   (d.begin * height.output + h.begin) * width.output + w.begin,
                   {d.size(), h.size(), w.size()}};
        }
      }
    }
    end_ = next;
  }

  const Overlap* begin() const { return list_.data(); }
  const Overlap* end() const { return end_; }

 private:
  const Window& window_;
  cpu::Scratch<Overlap> list_;
  const bool lists_all_;  // or may leave out taps without a pair
  const Overlap* end_ = nullptr;
  int64_t box_ = -1;
};

// Calls body(input offset, output offset) for each row.
template <class Body>
TORCHNNX_INLINE void for_each_row(const Window& window, const Overlap& overlap, Body&& body) {
  const WindowAxis depth = window.axis[0], height = window.axis[1], width = window.axis[2];
  for (int64_t d = 0; d < overlap.count[0]; ++d)
    for (int64_t h = 0, rows = overlap.count[1]; h < rows; ++h)
      body(overlap.input + (d * depth.stride * height.input + h * height.stride) * width.input,
           overlap.output + (d * height.output + h) * width.output);
}

// Short rows fall through to ever narrower vectors.
template <int N, class T>
TORCHNNX_INLINE void copy_row(T* to, const T* from, int64_t count, int64_t step) {
  if constexpr (N * sizeof(T) >= 8 && N > 1) {
    if (count < N || step > 2) return copy_row<N / 2>(to, from, count, step);
    for (int64_t next = 0; next < count; next += N) {
      const int64_t i = std::min(next, count - N);
      store(to + i, step == 1 ? load<T, N>(from + i)
                              : shuffle<EveryOther>(load<T, N>(from + 2 * i),
                                                    load<T, N>(from + 2 * i + N - 1)));
    }
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * step];
  }
}

// With a step of 2 this also adds 0 to the element after each, which `to` must have room for.
template <int N, class T, class A>
TORCHNNX_INLINE void add_row(A* to, const T* from, int64_t count, int64_t step) {
  if constexpr (N * sizeof(A) >= 16) {
    if (step == 1)
      for (; count >= N; count -= N, from += N, to += N)
        store(to, load<A, N>(to) + load<T, N>(from));
    if (step == 2)
      for (; count >= N; count -= N, from += N, to += 2 * N) {
        const Vec<A, N> values = load<T, N>(from);
        store(to, load<A, N>(to) + shuffle<Zip<0>>(values, Vec<A, N>{}));
        store(to + N, load<A, N>(to + N) + shuffle<Zip<1>>(values, Vec<A, N>{}));
      }
    add_row<N / 2>(to, from, count, step);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * step] += static_cast<A>(from[i]);
  }
}

// Runs body(plane, the box's offset, its elements, its overlaps) for each box of one side.
template <class Body>
void for_each_box(const Context& context, const Window& window, const View& x, const View& columns,
                  int64_t WindowAxis::* field, Body&& body) {
  const Boxes boxes(window, field);
  const int64_t planes = x.batch() * x.channels();
  // So that small boxes share their set-up, a task takes a few planes.
  const int64_t tasks = ceil_div(planes, kPlanesPerTask) * boxes.count();
  cpu::parallel(context, tasks, x.numel() + columns.numel(), [&](cpu::TaskQueue& queue) {
    Overlaps overlaps(window, field == &WindowAxis::output);
    queue.for_each([&](int64_t task) {
      Range box[kAxes], inputs[kAxes], outputs[kAxes];
      const int64_t index = task % boxes.count(), offset = boxes.get(index, box);
      for (int a = 0; a < kAxes; ++a) {
        inputs[a] = field == &WindowAxis::input ? box[a] : Range{0, window.axis[a].input};
        outputs[a] = field == &WindowAxis::output ? box[a] : Range{0, window.axis[a].output};
      }
      overlaps.find(index, inputs, outputs);
      const int64_t first = task / boxes.count() * kPlanesPerTask;
      for (int64_t plane = first; plane < std::min(planes, first + kPlanesPerTask); ++plane)
        body(plane, offset, box[0].size() * box[1].size() * box[2].size(), overlaps);
    });
  });
}

// T is an integer of the elements' size.
template <class T>
void copy_to_columns(const Context& context, const Window& window, const View& x,
                     const View& columns) {
  const int64_t step = window.axis[2].stride;
  const auto fill = [&](int64_t plane, int64_t offset, int64_t size, const Overlaps& overlaps) {
    const T* image = x.as<T>() + plane * x.pixels();
    for (const Overlap& overlap : overlaps) {
      T* row = columns.as<T>() + (plane * window.taps() + overlap.tap) * columns.pixels();
      const int64_t count = overlap.count[2];
      int64_t written = offset;
      const auto pad_until = [&](int64_t end) {
        if (end == written + 1) return void(row[written] = 0);
        if (end > written) std::fill(row + written, row + end, 0);
      };
      for_each_row(window, overlap, [&](int64_t input, int64_t output) {
        pad_until(output);
        copy_row<kLanes<T>>(row + output, image + input, count, step);
        written = output + count;
      });
      pad_until(offset + size);
    }
  };
  for_each_box(context, window, x, columns, &WindowAxis::output, fill);
}

template <class T>
void sum_columns(const Context& context, const Window& window, const View& columns, const View& x) {
  using A = Accumulator<T>;
  constexpr int N = kLanes<A>;
  const int64_t step = window.axis[2].stride;
  const auto sum = [&](int64_t plane, int64_t offset, int64_t size, const Overlaps& overlaps) {
    A total[kBoxElements + N];
    std::fill_n(total, size + 1, 0);
    for (const Overlap& overlap : overlaps) {
      const T* row = columns.as<T>() + (plane * window.taps() + overlap.tap) * columns.pixels();
      const int64_t count = overlap.count[2];
      for_each_row(window, overlap, [&](int64_t input, int64_t output) {
        add_row<N>(total + (input - offset), row + output, count, step);
      });
    }
    T* to = x.as<T>() + plane * x.pixels() + offset;
    int64_t i = 0;
    for (; i + N <= size; i += N) store(to + i, load(total + i));
    for (; i < size; ++i) to[i] = static_cast<T>(total[i]);
  };
  for_each_box(context, window, x, columns, &WindowAxis::input, sum);
}

}  // namespace

void columns::im2col(const Context& context, const Window& window, const View& x,
                     const View& columns) {
  const auto is_whole = [](const WindowAxis& axis) {
    return axis.output == 1 && axis.low == 0 && axis.dilation == 1 && axis.kernel == axis.input;
  };
  if (std::all_of(window.axis, window.axis + kAxes, is_whole))
    return cpu::parallel_copy(context, columns.data, x.data, x.numel() * size_of(x.dtype));
  switch (size_of(x.dtype)) {
    case 2: return copy_to_columns<std::int16_t>(context, window, x, columns);
    case 4: return copy_to_columns<std::int32_t>(context, window, x, columns);
    default: return copy_to_columns<std::int64_t>(context, window, x, columns);
  }
}

void columns::col2im(const Context& context, const Window& window, const View& columns,
                     const View& x) {
  with_float_type(
      x.dtype, [&](auto element) { sum_columns<decltype(element)>(context, window, columns, x); });
}

}  // namespace torchnnx::TORCHNNX_ISA
