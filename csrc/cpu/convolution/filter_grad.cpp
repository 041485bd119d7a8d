#include "cpu/convolution/filter_grad.h"

#include "cpu/convolution/filter_schedule.h"
#include "cpu/convolution/unpadded.h"
#include "cpu/transpose.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

template <class A>
class Worker {
 public:
  explicit Worker(const FilterSchedule<A>& schedule) : s(schedule) {
    if (s.outputs % s.column || s.planar) std::fill_n(y_tile_.data(), y_elements(), A{});
  }

  void sum_slab(const Slab& slab, const Slab& next, A* sums) {
    const auto& [b, tiles] = slab;
    if (b.inputs.count * s.taps != static_cast<int64_t>(rows_.size())) list_rows(b.inputs.count);
    if (!starts_itself(b) && !s.planar) std::fill_n(sums, s.blocks.elements(), A{});
    if (s.planar) std::fill_n(lane_sums_.data(), 2 * s.blocks.elements() * L, A{});
    for (int64_t index = tiles.first; index < tiles.first + tiles.count; ++index) {
      const Tile tile = s.tiling[index];
      const bool is_first = index == tiles.first;
      lookahead_.restart();
      if (s.waits_for_memory && index + 1 < tiles.first + tiles.count)
        look_ahead_to(b, s.tiling[index + 1]);
      else if (s.waits_for_memory && next.tiles.count > 0)
        look_ahead_to(next.block, s.tiling[next.tiles.first]);
      const A* staged = stage_.load(tile, s.x_channels(b));
      if (!s.planar) {
        add_part(b, tile, staged, 0, sums, is_first);
        continue;
      }
      // The vector that ends a row has junk in its last lanes, so it gets sums of its own.
      Tile body = tile, end = tile;
      body.size[3] = tile.size[3] / L * L;
      end.origin[3] += body.size[3];
      end.size[3] -= body.size[3];
      if (body.size[3]) add_part(b, body, staged, 0, lane_sums_.data(), is_first);
      if (end.size[3])
        add_part(b, end, staged + body.size[3], 1, lane_sums_.data() + s.blocks.elements() * L,
                 is_first);
    }
    if (s.planar) add_lanes(sums);
  }

 private:
  static constexpr int64_t L = kLanes<A>;

  int64_t y_elements() const {
    return s.planar ? s.y_block * y_pitch_ : volume(s.tiling.size) * y_pitch_;
  }

  // Whether a block's first products set every one of its sums.
  bool starts_itself(const Block& b) const {
    return !s.planar && !s.slides && b.groups.count == s.group_block &&
           b.inputs.count == s.input_block && b.outputs.count == s.output_block;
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
                bool is_first) {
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
    p.start = is_first && starts_itself(b) ? kZeros<A> : nullptr;
    // A sliding product adds a few terms at a time, which should not meet a whole slab's sum.
    const int64_t elements = s.blocks.elements() * sum_lanes_;
    A* const total = sums;
    if (s.slides && !is_first) std::fill_n(sums = tile_sums_.data(), elements, A{});
    for (int64_t g = 0; g < b.groups.count; ++g)
      for (int64_t done = 0; done < b.outputs.count; done += s.panel) {
        p.table = staged + (s.depthwise ? done : g * s.inputs * s.layout.channel_stride);
        p.panel = y_tile_.data() + (g * s.outputs + done) * channel_stride;
        p.columns = static_cast<int>(ceil_div(std::min(s.panel, b.outputs.count - done), s.column));
        p.result = sums + (g * s.input_block * s.taps * s.blocks.pitch + done) * sum_lanes_;
        if (s.slides)
          sum_sliding(p, {runs_.data(), size[2], strides[2], 0}, y_tops_[part].data());
        else
          multiply(s.form, p);
      }
    if (sums != total) add_to(total, sums, elements);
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

  const FilterSchedule<A>& s;
  const int64_t sum_lanes_ = s.planar ? L : 1;
  const int64_t y_pitch_ = pitch_for<A>(s.planar ? volume(s.tiling.size) / s.tiling.size[3] *
                                                       round_up(s.tiling.size[3], L)
                                                 : s.y_block);
  Stage<A> stage_{s.layout};

  cpu::Scratch<A> y_tile_{y_elements()}, lane_sums_{s.planar ? 2 * s.blocks.elements() * L : 0};
  cpu::Scratch<A> tile_sums_{s.slides ? s.blocks.elements() * sum_lanes_ : 0};
  std::vector<int64_t> rows_, sum_rows_, depth_[2], y_tops_[2];
  std::vector<std::uint8_t> runs_;
  Lookahead lookahead_;
  Point listed_for_[2] = {};
};

}  // namespace

template <class A>
void filter_gradient(const Context& context, const Plan& plan, int64_t groups, const View& x,
                     const View& y, const View& weight, Algorithm algorithm) {
  const Lanes lanes = choose_lanes(algorithm, plan, groups, x, y, true);
  if (lanes == Lanes::depthwise && needs_no_padding<A>(plan, x) && needs_no_padding<A>(plan, y))
    return unpadded_filter_gradient<A>(context, plan, x, y, weight);
  const FilterSchedule<A> s{plan, groups, x, y, weight, lanes};
  sum_in_slabs<A>(context, s.blocks, s.tiling, [&] { return Worker<A>(s); });
}

template void filter_gradient<float>(const Context&, const Plan&, int64_t, const View&, const View&,
                                     const View&, Algorithm);
template void filter_gradient<double>(const Context&, const Plan&, int64_t, const View&,
                                      const View&, const View&, Algorithm);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
