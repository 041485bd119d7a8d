#include "cpu/convolution/scatter.h"

#include <utility>

#include "cpu/common/product.h"
#include "cpu/convolution/correlation.h"
#include "cpu/convolution/lanes.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

using namespace tuning::scatter;

// The outermost axis of x that can be cut into bands.
int banded_axis(const Window& window) {
  int axis = 0;
  while (axis < kAxes - 1 && window.axis[axis].input == 1) ++axis;
  return axis;
}

// A task owns some samples and channels of x, or a band of those. It takes a block of taps at a
// time and, within that, the windows in order, so an element's sum follows the blocks, and those
// the geometry alone.
struct Blocks {
  int64_t channels;
  PerAxis taps;

  Blocks(const Window& window, int64_t inputs, int64_t outputs) {
    // A row of taps is added in one run, with its channels if it is short.
    const WindowAxis& row = window.axis[kAxes - 1];
    const bool is_long = row.dilation == 1 && row.kernel >= kLongRow;
    channels = is_long ? 1 : even_part(inputs, kMostChannels);
    int64_t room = std::clamp(kPanelElements / outputs, kMostChannels, kMostColumns) / channels;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      taps[axis] = even_part(window.axis[axis].kernel, room);
      room /= taps[axis];
    }
  }

  // Whether a task's part of x is laid out like its sums: channels last, without gaps.
  template <class A>
  bool sums_in(const View& x) const {
    return size_of(x.dtype) == sizeof(A) &&
           (channels == 1 ? x.is_contiguous() : channels == x.channels() && x.is_channels_last());
  }
};

template <class A>
class Scatterer {
 public:
  Scatterer(const Window& window, const View& y, const View& weight, const View& x,
            const Blocks& blocks, int64_t outputs, int64_t samples)
      : window_(window),
        y_(y),
        weight_(weight),
        x_(x),
        blocks_(blocks),
        outputs_(outputs),
        cotangent_(samples * outputs * y.pixels()),
        buffer_(in_place_ ? 0 : samples * x.pixels() * blocks.channels) {
    for (int64_t i = 0; i < kRows; ++i) product_rows_[i] = i * pitch_;
    for (int64_t o = 0; o < outputs; ++o) depth_.push_back(o * y.pixels());
  }

  // `inputs` count from the group's first channel, which is `first_input` of x.
  void run(Range samples, int64_t group, int64_t first_input, Range inputs, Range band,
           const A* bias) {
    band_ = band;
    channels_ = inputs.count;
    const Point windows{samples.count, y_.size[2], y_.size[3], y_.size[4]};
    Point strides = dense_strides(windows, 1);
    strides[0] *= outputs_;
    read_box(y_, offset_of(y_, {samples.first}, group * outputs_), cotangent_.data(),
             box_of(y_, windows, outputs_, strides, y_.pixels()));

    const Point image{samples.count, x_.size[2], x_.size[3], x_.size[4]};
    const int64_t channel = first_input + inputs.first;
    strides_ = dense_strides(image, channels_);
    const int64_t corner = offset_of(x_, {samples.first}, channel);
    sums_ = in_place_ ? x_.as<A>() + corner : buffer_.data();
    if (in_place_) strides_[0] = x_.stride[0];
    const int64_t slice = strides_[1 + banded_];
    for (int64_t sample = 0; sample < samples.count; ++sample)
      repeat(bias + channel, sums_ + sample * strides_[0] + band.first * slice, band.count * slice);

    int64_t blocks = 1;
    for (int a = 0; a < kAxes; ++a) blocks *= ceil_div(window_.axis[a].kernel, blocks_.taps[a]);
    for (int64_t block = 0; block < blocks; ++block) {
      int64_t digits = block;
      for (int a = kAxes - 1; a >= 0; --a)
        taps_[a] = take_block(digits, window_.axis[a].kernel, blocks_.taps[a]);
      if (!reaches_band()) continue;
      pack(group, inputs.first);
      const int64_t count = volume(windows);
      if (outputs_ <= kFewOutputs)
        with_constant<kFewOutputs>(outputs_,
                                   [&](auto few) { add_directly<decltype(few)::value>(count); });
      else
        for (int64_t first = 0; first < count; first += kRows)
          add_windows({first, std::min(kRows, count - first)});
    }
    if (!in_place_) write_box(x_, corner, sums_, box_of(x_, image, channels_, strides_, 1));
  }

 private:
  static constexpr int64_t L = kLanes<A>;

  bool reaches_band() const {
    const WindowAxis& axis = window_.axis[banded_];
    const Range taps = taps_[banded_];
    return axis.source(0, taps.first) < band_.first + band_.count &&
           axis.source(axis.output - 1, taps.first + taps.count - 1) >= band_.first;
  }

  void repeat(const A* pixel, A* to, int64_t count) const {
    if (count > 0) std::copy_n(pixel, channels_, to);
    for (int64_t done = channels_; done < count; done *= 2)
      std::copy_n(to, std::min(done, count - done), to + done);
  }

  // The block's weights, as [output][tap][channel].
  void pack(int64_t group, int64_t input) {
    const Point size{1, taps_[0].count, taps_[1].count, taps_[2].count};
    in_panel_ = dense_strides(size, channels_);
    columns_ = ceil_div(in_panel_[0], L);
    for (int64_t o = 0; o < outputs_; ++o)
      store(&panel_[o * pitch_ + (columns_ - 1) * L], Vec<A>{});
    const Point origin{group * outputs_, taps_[0].first, taps_[1].first, taps_[2].first};
    read_box(weight_, offset_of(weight_, origin, input), panel_.data(),
             box_of(weight_, {outputs_, size[1], size[2], size[3]}, channels_,
                    {pitch_, in_panel_[1], in_panel_[2], in_panel_[3]}, 1));
  }

  // Where a window's cotangents begin.
  int64_t cotangent_of(int64_t window) const {
    return window / y_.pixels() * outputs_ * y_.pixels() + window % y_.pixels();
  }

  // So short a product is not worth storing. Its chains are those of `multiply`.
  template <int kOutputs>
  void add_directly(int64_t windows) {
    const A* const panel = panel_.data();
    const int64_t pitch = pitch_;
    for (int64_t window = 0; window < windows; ++window) {
      A factors[kOutputs];
      for (int o = 0; o < kOutputs; ++o) factors[o] = cotangent_[cotangent_of(window) + depth_[o]];
      add_window(window, [=](int64_t at, auto sum) {
        using V = decltype(sum);
        TORCHNNX_UNROLL
        for (int o = 0; o < kOutputs; ++o)
          sum = fma(splat<V>(factors[o]), load<A, kWidth<V>>(panel + o * pitch + at), sum);
        return sum;
      });
    }
  }

  void add_windows(Range windows) {
    const int64_t step = panel_columns(Form::scalar_by_vector, columns_);
    int64_t rows[kRows];
    for (int64_t i = 0; i < windows.count; ++i) rows[i] = cotangent_of(windows.first + i);
    Product<A> p;
    p.table = cotangent_.data();
    p.rows = rows;
    p.row_count = windows.count;
    p.result_rows = product_rows_;
    p.panel_step = pitch_;
    for (int64_t column = 0; column < columns_; column += step)
      for (int64_t o = 0; o < outputs_; o += tuned::kChainLength) {
        p.depth = &depth_[o];
        p.depth_count = std::min(tuned::kChainLength, outputs_ - o);
        p.panel = &panel_[o * pitch_ + column * L];
        p.columns = static_cast<int>(std::min(step, columns_ - column));
        p.result = &products_[column * L];
        p.start = o == 0 ? kZeros<A> : nullptr;
        multiply(Form::scalar_by_vector, p);
      }
    for (int64_t i = 0; i < windows.count; ++i)
      add_window(windows.first + i, [terms = &products_[i * pitch_]](int64_t at, auto zeros) {
        return load<A, kWidth<decltype(zeros)>>(terms + at);
      });
  }

  // terms(place in the panel's row, a vector of zeros) gives as many as that vector has lanes.
  template <class Terms>
  void add_window(int64_t index, const Terms terms) {
    int64_t count[kAxes], step[kAxes], at = 0, first_term = 0;
    for (int a = kAxes - 1; a >= 0; --a) {
      const WindowAxis& axis = window_.axis[a];
      const int64_t o = take_block(index, axis.output, 1).first;
      const Range owned = a == banded_ ? band_ : Range{0, axis.input};
      const TapRange real = taps_within(axis, o, owned.first, owned.first + owned.count);
      const int64_t first = std::max(real.begin, taps_[a].first);
      count[a] = std::min(real.end, taps_[a].first + taps_[a].count) - first;
      if (count[a] <= 0) return;
      step[a] = count[a] > 1 ? axis.dilation * strides_[1 + a] : channels_;
      at += axis.source(o, first) * strides_[1 + a];
      first_term += (first - taps_[a].first) * in_panel_[1 + a];
    }
    const int64_t run = step[2] == channels_ ? std::exchange(count[2], 1) * channels_ : channels_;
    A* const corner = &sums_[index * strides_[0] + at];
    for (int64_t d = 0; d < count[0]; ++d)
      for (int64_t h = 0; h < count[1]; ++h)
        for (int64_t w = 0; w < count[2]; ++w)
          add_run(corner + d * step[0] + h * step[1] + w * step[2], terms,
                  first_term + dot({0, d, h, w}, in_panel_), run);
  }

  template <int N = L, class Terms>
  static TORCHNNX_INLINE void add_run(A* sums, const Terms& terms, int64_t first, int64_t count) {
    int64_t i = 0;
    for (; i + N <= count; i += N)
      store(sums + i, load<A, N>(sums + i) + terms(first + i, Vec<A, N>{}));
    if constexpr (N > 1) add_run<(N > 4 ? 4 : 1)>(sums + i, terms, first + i, count - i);
  }

  const Window& window_;
  const View &y_, &weight_, &x_;
  const Blocks& blocks_;
  const int64_t outputs_;
  const int banded_ = banded_axis(window_);
  const bool in_place_ = blocks_.sums_in<A>(x_);
  const int64_t pitch_ = pitch_for<A>(
      round_up(blocks_.channels * blocks_.taps[0] * blocks_.taps[1] * blocks_.taps[2], L));
  const cpu::Scratch<A> cotangent_, buffer_, panel_{outputs_ * pitch_}, products_{kRows * pitch_};
  std::vector<int64_t> depth_;
  int64_t product_rows_[kRows];

  A* sums_ = nullptr;
  int64_t channels_ = 0, columns_ = 0;
  Range band_, taps_[kAxes];
  Point strides_, in_panel_;  // of a pixel in the sums, and of a tap in the panel
};

}  // namespace

bool scattering_pays(const Window& window, int64_t outputs) {
  if (outputs == 0) return false;
  double padded = 1, phases = 1;  // the positions that a correlation takes for each window
  for (const WindowAxis& axis : window.axis) {
    if (axis.output == 0) return false;
    const int64_t stride = stride_of_phases(axis);
    padded *= 1.0 * ceil_div(axis.input, stride) / axis.output;
    phases *= std::min(stride, axis.input);
  }
  return phases > kMostPhases || padded > kLeastPadding * (1 + kAddingCost / outputs);
}

template <class A>
void scatter(const Context& context, const Convolution& convolution, const View& y,
             const View& weight, const View& bias, const View& x) {
  const int64_t groups = convolution.groups, inputs = x.channels() / groups,
                outputs = y.channels() / groups;
  Blocks blocks(convolution.window, inputs, outputs);
  // One channel at a time would be copied element by element.
  if (blocks.channels == 1 && runs_along_channels(x))
    blocks.channels = even_part(inputs, tuned::kWideInputs);
  // Large planes go fewer at a time. The blocks of taps stay, and with them the order of the sums.
  while (blocks.channels > 1 && !blocks.sums_in<A>(x) &&
         x.pixels() * blocks.channels > kMostBufferBytes / int64_t{sizeof(A)})
    blocks.channels = ceil_div<int64_t>(blocks.channels, 2);
  const int64_t parts = groups * ceil_div(inputs, blocks.channels);
  // Enough samples to pay for packing the weights, as memory and the threads allow.
  const int64_t per_sample = x.pixels() * blocks.channels + y.pixels() * outputs;
  const int64_t samples = even_part(
      x.batch(), std::min({ceil_div(kEnoughWindows, y.pixels()), kTaskElements / per_sample,
                           ceil_div<int64_t>(x.batch() * parts, context.threads)}));
  const ChannelValues<A> biases(bias, x.channels());
  const double cycles = x.numel() + 1.0 * y.numel() * inputs * weight.pixels() / kLanes<A>;
  const int64_t tasks = parts * ceil_div(x.batch(), samples);
  const int64_t length = convolution.window.axis[banded_axis(convolution.window)].input;
  const int64_t bands = blocks.sums_in<A>(x)
                            ? ceil_div<int64_t>(cpu::useful_threads(context, length, cycles), tasks)
                            : 1;
  cpu::parallel(context, tasks * bands, cycles, [&](cpu::TaskQueue& queue) {
    Scatterer<A> scatterer(convolution.window, y, weight, x, blocks, outputs, samples);
    queue.for_each([&](int64_t task) {
      const Range band = part_of(length, bands, take_block(task, bands, 1).first);
      const Range channels = take_block(task, inputs, blocks.channels);
      const int64_t group = take_block(task, groups, 1).first;
      scatterer.run(take_block(task, x.batch(), samples), group, group * inputs, channels, band,
                    biases.data());
    });
  });
}

template void scatter<float>(const Context&, const Convolution&, const View&, const View&,
                             const View&, const View&);
template void scatter<double>(const Context&, const Convolution&, const View&, const View&,
                              const View&, const View&);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
