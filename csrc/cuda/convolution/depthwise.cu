#include "cuda/chunks.h"
#include "cuda/convolution/depthwise.h"

namespace torchnnx::cuda {
namespace {

constexpr int kSide = 4;  // of a thread's tile of outputs

template <int Side>
using Square = Array<Array<float, Side>, Side>;

TORCHNNX_DEVICE bool is_below(int position, int limit) {
  return static_cast<unsigned>(position) < static_cast<unsigned>(limit);
}

// Where a tile begins.
struct Corner {
  int n, c, h, w;
};

// A tensor whose rows have unit stride, and fall into aligned packs of Access elements.
template <class T, int Access>
struct Images {
  T* data;
  int batch_stride, channel_stride, row_stride, height, width;

  explicit Images(const View& view)
      : data(view.as<T>()),
        batch_stride(view.stride[0]),
        channel_stride(view.stride[1]),
        row_stride(view.stride[3]),
        height(view.size[3]),
        width(view.size[4]) {}

  // A tile and the Margin around it, where the corner's row is that of the margin. Columns outside
  // the image read as zero. Rows outside it repeat its edge, and are for the caller to skip.
  template <int Margin>
  TORCHNNX_DEVICE Square<kSide + 2 * Margin> read(const Corner& corner) const {
    Square<kSide + 2 * Margin> square;
    TORCHNNX_UNROLL
    for (int row = 0; row < kSide + 2 * Margin; ++row) {
      const T* const from = at(corner, std::min(std::max(corner.h + row, 0), height - 1));
      const auto read_columns = [&](auto access, int first, int count) {
        TORCHNNX_UNROLL
        for (int column = first; column < first + count; column += access) {
          Pack<float, access> pack{};
          if (has_column(corner, column)) pack = load<access>(from + column);
          TORCHNNX_UNROLL
          for (int i = 0; i < access; ++i) square[row][Margin + column + i] = pack[i];
        }
      };
      constexpr std::integral_constant<int, (1 < Margin && Margin < Access ? Margin : 1)> kNarrow;
      read_columns(kNarrow, -Margin, Margin);
      read_columns(std::integral_constant<int, Access>{}, 0, kSide);
      read_columns(kNarrow, kSide, Margin);
    }
    return square;
  }

  TORCHNNX_DEVICE void write(const Corner& corner, const Square<kSide>& tile) const {
    TORCHNNX_UNROLL
    for (int row = 0; row < kSide; ++row) {
      if (row > 0 && corner.h + row >= height) continue;
      T* const to = at(corner, corner.h + row);
      TORCHNNX_UNROLL
      for (int column = 0; column < kSide; column += Access) {
        Pack<float, Access> pack;
        TORCHNNX_UNROLL
        for (int i = 0; i < Access; ++i) pack[i] = tile[row][column + i];
        if (has_column(corner, column)) store(to + column, pack);
      }
    }
  }

  // Under "same" padding, whole packs mean that no tile overhangs a row.
  TORCHNNX_DEVICE bool has_column(const Corner& corner, int column) const {
    return (Access == kSide && is_below(column, kSide)) || is_below(corner.w + column, width);
  }

 private:
  TORCHNNX_DEVICE T* at(const Corner& corner, int h) const {
    return data + (corner.n * batch_stride + corner.c * channel_stride + corner.w + h * row_stride);
  }
};

// Numbers the tiles of a batch of planes, and finds the input under each.
template <int Taps>
class Tiles {
 public:
  static constexpr int kMargin = Taps / 2;

  explicit Tiles(const Window& window)
      : across_(ceil_div<int64_t>(window.axis[2].output, kSide)),
        down_(ceil_div<int64_t>(window.axis[1].output, kSide)),
        top_(window.axis[1].low),
        left_(window.axis[2].low - kMargin) {}

  int64_t per_plane() const { return int64_t{across_.divisor()} * down_.divisor(); }

  // The corner's `n` counts planes.
  TORCHNNX_DEVICE Corner operator[](int number) const {
    const int w = across_.split_off(number), h = down_.split_off(number);
    return {number, 0, h * kSide, w * kSide};
  }

  // Calls visit(row, column, tap, value) for each output of the tile and each of its taps, in
  // increasing order. As in the general kernels, that includes padding only along the rows.
  template <class Input, class Visit>
  TORCHNNX_DEVICE void walk(const Input& input, Corner corner, Visit&& visit) const {
    corner.h -= top_;
    corner.w -= left_;
    const auto values = input.template read<kMargin>(corner);
    TORCHNNX_UNROLL
    for (int h = 0; h < kSide + Taps - 1; ++h) {
      if (!is_below(corner.h + h, input.height)) continue;
      TORCHNNX_UNROLL
      for (int row = 0; row < kSide; ++row) {
        if (!is_below(h - row, Taps)) continue;
        TORCHNNX_UNROLL
        for (int i = 0; i < Taps * kSide; ++i) {
          const int kw = i / kSide, column = i % kSide;
          visit(row, column, (h - row) * Taps + kw, values[h][column + kw]);
        }
      }
    }
  }

 private:
  Divider<int> across_, down_;
  int top_, left_;
};

// Read in place, which saves the launch that packs them.
template <class T, int Taps>
struct Weights {
  const T* data;
  int channel_stride, offset[Taps * Taps];

  explicit Weights(const Filters& filters)
      : data(static_cast<const T*>(filters.data)), channel_stride(filters.group_stride) {
    for (int tap = 0; tap < Taps * Taps; ++tap)
      offset[tap] = tap / Taps * filters.tap_stride[1] + tap % Taps * filters.tap_stride[2];
  }
};

template <class T, int Taps, int Access>
TORCHNNX_KERNEL_FOR(2)
void filter_tiles(Tiles<Taps> tiles, int count, Divider<int> channels,
                  Images<const T, Access> source, Weights<T, Taps> weights, PerChannel<T> bias,
                  Images<T, Access> result) {
  for (int item : GridStride<int>(count)) {
    Corner corner = tiles[item];
    corner.c = channels.split_off(corner.n);
    const int own = corner.c * weights.channel_stride;
    Array<float, Taps * Taps> filter;
    TORCHNNX_UNROLL
    for (int tap = 0; tap < Taps * Taps; ++tap)
      filter[tap] = static_cast<float>(weights.data[own + weights.offset[tap]]);
    const float shift = bias.exists() ? bias[corner.c] : -0.0f;  // which changes no sum
    Square<kSide> sums{};
    tiles.walk(source, corner, [&](int row, int column, int tap, float value) {
      sums[row][column] = multiply_add(value, filter[tap], sums[row][column]);
    });
    TORCHNNX_UNROLL
    for (int i = 0; i < kSide * kSide; ++i) sums[i / kSide][i % kSide] += shift;
    result.write(corner, sums);
  }
}

// The largest tiles would spill if they were read by element and left room for a second block.
template <class T, int Taps, int Access>
TORCHNNX_KERNEL_FOR(Taps == 5 && Access == 1 ? 1 : 2)
void correlate_tiles(Chunks chunks, Tiles<Taps> tiles, Images<const T, Access> x,
                     Images<const T, Access> y, Totals<T> totals) {
  chunks.for_each_job<int>([&](const Chunks::Job<int>& job) {
    Array<float, Taps * Taps> sums{};
    TORCHNNX_NO_UNROLL
    for (int position = job.first; position < job.end; position += chunks.rows()) {
      Corner corner = tiles[position];
      corner.c = job.output;
      const Square<kSide> cotangent = y.template read<0>(corner);
      tiles.walk(x, corner, [&](int row, int column, int tap, float value) {
        if ((row == 0 || corner.h + row < y.height) && y.has_column(corner, column))
          sums[tap] = multiply_add(value, cotangent[row][column], sums[tap]);
      });
    }
    chunks.sum(job, sums, [&](int channel, int tap, float total) {
      totals.write(job.chunk, channel * Taps * Taps + tap, total);
    });
  });
}

// Calls body(T{}, taps, access) if there are kernels for the layer, and returns whether it did.
template <class Body>
bool with_tiles(const Window& window, const Groups& groups, const View& input, const View& output,
                Body&& body) {
  const auto& [depth, height, width] = window.axis;
  const int64_t taps = width.kernel;
  const auto is_plain = [taps](const WindowAxis& axis) {
    return axis.kernel == taps && axis.stride == 1 && axis.dilation == 1;
  };
  const bool is_flat = depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.low == 0;
  const auto has_rows = [](const View& view) { return view.numel() > 0 && view.stride[4] == 1; };
  if (groups.sources != 1 || groups.results != 1 || (taps != 3 && taps != 5) || !is_flat ||
      !is_plain(height) || !is_plain(width) || !has_rows(input) || !has_rows(output) ||
      input.dtype == DType::float64 || reach_of(window, {input, output}) >= kNarrowLimit)
    return false;
  const bool packs = width.low == taps / 2 && width.input == width.output &&
                     packs_rows(input, kSide) && packs_rows(output, kSide);
  with_float_type(input.dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      const auto with_taps = [&](auto constant) {
        packs ? body(element, constant, std::integral_constant<int, kSide>{})
              : body(element, constant, std::integral_constant<int, 1>{});
      };
      taps == 3 ? with_taps(std::integral_constant<int, 3>{})
                : with_taps(std::integral_constant<int, 5>{});
    }
  });
  return true;
}

}  // namespace

bool filter_depthwise(const Context& context, const Filtering& call) {
  const Filters& filters = call.filters;
  const int64_t channels = filters.groups.count;
  const int64_t reach = channels * filters.group_stride +
                        call.window.axis[1].kernel * std::abs(filters.tap_stride[1]) +
                        call.window.axis[2].kernel * std::abs(filters.tap_stride[2]);
  if (call.epilogue.activation || call.epilogue.pre_activation || reach >= kNarrowLimit)
    return false;
  const auto run = [&](auto element, auto taps, auto access) {
    using T = decltype(element);
    constexpr int kTaps = decltype(taps)::value, kAccess = decltype(access)::value;
    const Tiles<kTaps> tiles(call.window);
    const int count = call.result.batch() * channels * tiles.per_plane();
    launch(context, filter_tiles<T, kTaps, kAccess>, grid_for(count), tiles, count,
           Divider<int>(channels), Images<const T, kAccess>(call.source),
           Weights<T, kTaps>(filters), PerChannel<T>(call.bias), Images<T, kAccess>(call.result));
  };
  return with_tiles(call.window, filters.groups, call.source, call.result, run);
}

bool depthwise_filter_grad(const Context& context, const Window& window, const Groups& groups,
                           const View& x, const View& y, const View& weight) {
  if (!weight.is_contiguous() || weight.numel() >= kNarrowLimit) return false;
  return with_tiles(window, groups, x, y, [&](auto element, auto taps, auto access) {
    using T = decltype(element);
    constexpr int kTaps = decltype(taps)::value, kAccess = decltype(access)::value;
    const Tiles<kTaps> tiles(window);
    const Chunks chunks(groups.count, 1, y.batch() * tiles.per_plane(), false, kSide);
    const Totals<T> totals(context, chunks, weight.data, weight.numel());
    launch(context, correlate_tiles<T, kTaps, kAccess>, chunks.grid<float, kTaps * kTaps>(), chunks,
           tiles, Images<const T, kAccess>(x), Images<const T, kAccess>(y), totals);
    totals.finish(context, weight.dtype);
  });
}

}  // namespace torchnnx::cuda
