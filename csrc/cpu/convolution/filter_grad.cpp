#include "cpu/convolution/filter_grad.h"

#include <optional>

#include "cpu/convolution/lanes.h"
#include "cpu/convolution/product.h"
#include "cpu/convolution/slabs.h"
#include "cpu/convolution/unstaged.h"
#include "cpu/transpose.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

// Whether some tap reads what another reads one position later.
bool has_series(const AxisPlan& axis) {
  const int64_t count = axis.taps.size();
  return count > 1 && axis.step % (axis.taps[1].offset - axis.taps[0].offset) == 0 &&
         axis.taps.back().offset - axis.taps[0].offset >= axis.step;
}

template <class A>
struct Schedule {
  static constexpr int64_t L = kLanes<A>;
  const Plan& plan;
  const int64_t layer_groups;
  const View &x, &y, &weight;
  const Lanes lanes;
  // A depthwise layer with its groups in the lanes counts as one group with many outputs.
  const bool diagonal = lanes == Lanes::groups, planar = lanes == Lanes::pixels;
  const int64_t groups = diagonal ? 1 : layer_groups;
  const int64_t inputs = weight.size[1], outputs = y.channels() / groups, taps = weight.pixels();
  const Form form = diagonal ? Form::diagonal
                    : planar ? Form::vector_by_vector
                             : Form::scalar_by_vector;
  const bool unstaged =
      diagonal && needs_no_stage<A>(plan, taps, x) && needs_no_stage<A>(plan, taps, y);
  const int64_t column = planar ? 1 : L;  // outputs to a column of the product
  const bool slides =
      ((diagonal && taps > 9) || (planar && outputs == 1)) && y.size[3] >= 3 && has_series(plan[1]);
  const int64_t panel = column * (slides ? ceil_div(outputs, column)
                                         : panel_columns(form, ceil_div(outputs, column)));
  const bool waits_for_memory = looks_ahead(lanes, x);

  const int64_t input_block =
      even_part(inputs, std::max<int64_t>(std::min<int64_t>(planar ? 16 : 256, 576 / taps), 1),
                taps <= 36    ? 16
                : taps <= 144 ? 4
                              : 1);
  const int64_t output_block = even_part(outputs,
                                         planar                 ? 16
                                         : taps > 576           ? 1
                                         : unstaged             ? 256
                                         : diagonal && taps > 9 ? 32
                                                                : 128,
                                         slides ? column : panel);
  const int64_t group_block = group_block_size();
  const int64_t staged_channels = unstaged   ? 0
                                  : diagonal ? output_block
                                             : group_block * input_block;
  const int64_t y_block = (group_block - 1) * outputs + round_up(output_block, column);
  const Tiling tiling = bounded_tiling(plan, x, tile_positions(), planar ? L : 1, staged_channels);
  const StageLayout layout{plan, x, tiling.size, staged_channels, arrangement()};

  const WeightBlocks blocks{weight,      groups,       group_block,
                            input_block, output_block, round_up(output_block, column)};

  int64_t group_block_size() const {
    if (input_block < inputs || output_block < outputs || taps > 576) return 1;
    const bool interleaved = runs_along_channels(x) || runs_along_channels(y);
    const int64_t channels =
        interleaved ? 16
                    : std::min<int64_t>(1024 / std::max<int64_t>(y.batch() * y.pixels(), 1), 16);
    return even_part(
        groups, std::max<int64_t>(std::min(channels / std::min(inputs, outputs), 64 / outputs), 1));
  }

  // In a planar stage the sum runs along memory, which is worth a transposition unless the GEMM
  // reads each element only once.
  Arrangement arrangement() const {
    // A copy gains nothing for long rows, or for elements that one panel reads once.
    const bool streams = (x.stride[4] == 1 && x.size[4] >= 16) || (taps == 1 && outputs <= panel);
    if (lanes == Lanes::channels && streams && is_readable_in_place(plan, x))
      return Arrangement::in_place;
    const bool planar_is_better = !runs_along_channels(x) || (taps > 1 && inputs >= 8);
    if (lanes == Lanes::channels && planar_is_better && x.size[4] >= 4) return Arrangement::planar;
    return arrangement_for(lanes, x, staged_channels);
  }

  // The tile's part of a panel, and of a block of rows, share the L1 cache.
  int64_t tile_positions() const {
    if (planar) return std::min<int64_t>(4096, 16384 / y_block);
    if (slides) return 1024;
    return lanes == Lanes::channels && runs_along_channels(x) &&
                   arrangement() != Arrangement::planar
               ? 128
               : 256;
  }

  Range x_channels(const Block& b) const {
    if (diagonal) return b.outputs;
    return {b.groups.first * inputs + b.inputs.first,
            (b.groups.count - 1) * inputs + b.inputs.count};
  }
  Range y_channels(const Block& b) const {
    return {b.groups.first * outputs + b.outputs.first,
            (b.groups.count - 1) * outputs + b.outputs.count};
  }
};

template <class A>
class Worker {
 public:
  explicit Worker(const Schedule<A>& schedule) : s(schedule) {
    if (s.unstaged) unstaged_.emplace(s.plan, s.x, s.weight, s.output_block);
    if (s.outputs % s.column || s.planar) std::fill_n(y_tile_.data(), y_elements(), A{});
  }

  void sum_slab(const Slab& slab, const Slab& next, A* sums) {
    const auto& [b, tiles] = slab;
    if (b.inputs.count * s.taps != static_cast<int64_t>(rows_.size())) list_rows(b.inputs.count);
    // A whole block's first products set every sum.
    const bool starts = !s.planar && !s.slides && !s.unstaged && b.groups.count == s.group_block &&
                        b.inputs.count == s.input_block && b.outputs.count == s.output_block;
    if (!starts && !s.planar) std::fill_n(sums, s.blocks.elements(), A{});
    if (s.planar) std::fill_n(lane_sums_.data(), 2 * s.blocks.elements() * L, A{});
    for (int64_t index = tiles.first; index < tiles.first + tiles.count; ++index) {
      const Tile tile = s.tiling[index];
      if (unstaged_) {
        const A* y = s.y.template as<A>() + offset_of(s.y, tile.origin, b.outputs.first);
        unstaged_->add_products(tile, b.outputs, {y, strides_of(s.y)}, sums, s.blocks.pitch);
        continue;
      }
      lookahead_.restart();
      if (s.waits_for_memory && index + 1 < tiles.first + tiles.count)
        look_ahead_to(b, s.tiling[index + 1]);
      else if (s.waits_for_memory && next.tiles.count > 0)
        look_ahead_to(next.block, s.tiling[next.tiles.first]);
      const A* staged = stage_.load(tile, s.x_channels(b));
      if (!s.planar) {
        add_part(b, tile, staged, 0, sums, starts && index == tiles.first);
        continue;
      }
      // The vector that ends a row has junk in its last lanes, so it gets sums of its own.
      Tile body = tile, end = tile;
      body.size[3] = tile.size[3] / L * L;
      end.origin[3] += body.size[3];
      end.size[3] -= body.size[3];
      if (body.size[3]) add_part(b, body, staged, 0, lane_sums_.data());
      if (end.size[3])
        add_part(b, end, staged + body.size[3], 1, lane_sums_.data() + s.blocks.elements() * L);
    }
    if (s.planar) add_lanes(sums);
  }

 private:
  static constexpr int64_t L = kLanes<A>;

  int64_t y_elements() const {
    if (s.unstaged) return 0;
    return s.planar ? s.y_block * y_pitch_ : volume(s.tiling.size) * y_pitch_;
  }

  void look_ahead_to(const Block& b, const Tile& tile) {
    look_ahead(lookahead_, s.x, source_of(s.plan, tile), s.x_channels(b));
    look_ahead(lookahead_, s.y, tile, s.y_channels(b));
  }

  // Neighbouring rows read neighbouring elements of the stage.
  void list_rows(int64_t inputs) {
    rows_.clear();
    sum_rows_.clear();
    runs_.clear();
    const auto add = [&](int64_t input, const StagedTap& tap) {
      rows_.push_back(input * s.layout.channel_stride + tap.offset);
      sum_rows_.push_back((input * s.taps + tap.index) * s.blocks.pitch * sum_lanes_);
    };
    const std::vector<StagedTap> taps = s.layout.taps(PerAxis{}, s.weight);
    if (s.slides) {
      for (int64_t input = 0; input < inputs; ++input)
        for (const StagedTap& tap : s.layout.taps_down_columns({}, s.weight, kLongestRun, runs_))
          add(input, tap);
    } else if (s.layout.arrangement == Arrangement::channels_last) {
      for (const StagedTap& tap : taps)
        for (int64_t input = 0; input < inputs; ++input) add(input, tap);
    } else {
      for (int64_t input = 0; input < inputs; ++input)
        for (const StagedTap& tap : taps) add(input, tap);
    }
  }

  void add_part(const Block& b, const Tile& tile, const A* staged, int part, A* sums,
                bool starts = false) {
    Point size = tile.size, strides = s.layout.strides;
    if (s.planar) size[3] = ceil_div(size[3], L), strides[3] = L;
    const int64_t step = s.planar ? L : y_pitch_, channel_stride = s.planar ? y_pitch_ : 1;
    Point to = dense_strides(size, step);
    if (size != listed_for_[part]) {
      listed_for_[part] = size;
      const Point terms = {size[0], size[1], s.slides ? 1 : size[2], size[3]};
      depth_[part].clear();
      y_tops_[part].clear();
      append_offsets(depth_[part], 0, terms, strides);
      if (s.slides) append_offsets(y_tops_[part], 0, terms, to);
    }

    if (s.planar) to[3] = 1;
    const Range channels = s.y_channels(b);
    read_box(s.y, offset_of(s.y, tile.origin, channels.first), y_tile_.data(),
             box_of(s.y, tile.size, channels.count, to, channel_stride));

    Product<A> p;
    p.rows = rows_.data();
    p.row_count = b.inputs.count * s.taps;
    p.depth = depth_[part].data();
    p.depth_count = depth_[part].size();
    p.panel_step = s.slides ? to[2] : step;
    p.lookahead = lookahead_.is_idle() ? nullptr : &lookahead_;
    p.panel_column_step = channel_stride;
    p.result_rows = sum_rows_.data();
    p.start = starts ? kZeros<A> : nullptr;
    for (int64_t g = 0; g < b.groups.count; ++g)
      for (int64_t done = 0; done < b.outputs.count; done += s.panel) {
        p.table = staged + (s.diagonal ? done : g * s.inputs * s.layout.channel_stride);
        p.panel = y_tile_.data() + (g * s.outputs + done) * channel_stride;
        p.columns = static_cast<int>(ceil_div(std::min(s.panel, b.outputs.count - done), s.column));
        p.result = sums + (g * s.input_block * s.taps * s.blocks.pitch + done) * sum_lanes_;
        if (s.slides)
          sum_sliding(p, {runs_.data(), size[2], strides[2], 0}, y_tops_[part].data());
        else
          multiply(s.form, p);
      }
  }

  void add_lanes(A* sums) const {
    const Mask<Vec<A>> in_row = iota<Vec<A>>() < static_cast<A>(s.y.size[4] % L);
    const A *body = lane_sums_.data(), *end = body + s.blocks.elements() * L;
    const int64_t count = s.blocks.elements();
    for (int64_t first = 0; first < count; first += L) {
      Vec<A> lanes[L];
      TORCHNNX_UNROLL
      for (int i = 0; i < L; ++i) {
        const int64_t at = std::min(first + i, count - 1) * L;
        lanes[i] = load(body + at) + (in_row ? load(end + at) : Vec<A>{});
      }
      const Vec<A> totals = totals_of(lanes);
      first + L <= count ? store(sums + first, totals)
                         : store_first(sums + first, totals, count - first);
    }
  }

  const Schedule<A>& s;
  const int64_t sum_lanes_ = s.planar ? L : 1;
  const int64_t y_pitch_ = pitch_for<A>(s.planar ? volume(s.tiling.size) / s.tiling.size[3] *
                                                       round_up(s.tiling.size[3], L)
                                                 : s.y_block);
  Stage<A> stage_{s.layout};

  cpu::Scratch<A> y_tile_{y_elements()}, lane_sums_{s.planar ? 2 * s.blocks.elements() * L : 0};
  std::vector<int64_t> rows_, sum_rows_, depth_[2], y_tops_[2];
  std::vector<std::uint8_t> runs_;
  std::optional<Unstaged<A>> unstaged_;
  Lookahead lookahead_;
  Point listed_for_[2] = {};
};

}  // namespace

template <class A>
void filter_gradient(const Context& context, const Plan& plan, int64_t groups, const View& x,
                     const View& y, const View& weight, Algorithm algorithm) {
  const Schedule<A> s{plan, groups, x,
                      y,    weight, choose_lanes(algorithm, plan, groups, x, y, true)};
  sum_in_slabs<A>(context, s.blocks, s.tiling, [&] { return Worker<A>(s); });
}

template void filter_gradient<float>(const Context&, const Plan&, int64_t, const View&, const View&,
                                     const View&, Algorithm);
template void filter_gradient<double>(const Context&, const Plan&, int64_t, const View&,
                                      const View&, const View&, Algorithm);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
