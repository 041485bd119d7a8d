// Runs a correlation's schedule.
#include "cpu/convolution/result_tile.h"
#include "cpu/convolution/schedule.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

// One thread's buffers, and its offset lists for the last size of tile that it met.
template <class A>
class Worker {
 public:
  Worker(const Schedule<A>& schedule, const A* packed, const A* bias)
      : s(schedule), shared_packed_(packed), bias_(bias) {
    if (!s.unpadded) return;
    planes_.emplace(c.source, s.tiling, s.output_block, s.copies_planes);
    for (const Chain& chain : s.chains)
      unpadded_.emplace_back(c.plan, c.source, c.weight, chain.taps);
  }

  void run(int64_t index) {
    const Task task = s.task(index);
    lookahead_.restart();
    if (s.waits_for_memory && index + 1 < s.tasks()) look_ahead_to(s.task(index + 1), task);
    const Tile covered = c.covered_by(task.tile);
    if (covered.size != listed_for_) list_rows(covered.size);
    const Range channels = s.result_channels(task);
    const int64_t offset = offset_of(c.result, covered.origin, channels.first);
    A* const sums = in_place_ ? tile_.sums_in_place() + offset : tile_.data();

    s.unpadded ? multiply_unpadded(task, covered.size, sums) : multiply_staged(task, sums);
    if (!in_place_)
      tile_.write(covered, channels.first, channels.count);
    else if (c.epilogue.activation)
      tile_.activate_in_place(covered, channels.first, channels.count);
  }

 private:
  static constexpr int64_t L = kLanes<A>;

  // Where a chain's rows end in the lists. In a sliding product each stands for a whole column.
  struct Listed {
    int64_t end;
    Slide slide;
  };

  void look_ahead_to(const Task& next, const Task& current) {
    const Range first = s.source_channels(next, 0);
    if (next.tile.origin != current.tile.origin ||
        first.first != s.source_channels(current, 0).first)
      look_ahead(lookahead_, c.source, source_of(c.plan, next.tile),
                 {first.first, s.chunks > 1 ? s.inputs : first.count});
    if (s.slides)
      look_ahead(lookahead_, c.result, c.covered_by(next.tile), s.result_channels(next));
  }

  void list_rows(const Point& covered) {
    listed_for_ = covered;
    in_place_ = s.writes_in_place(covered[3]);
    sliding_ = s.slides && covered[2] >= 3 * c.plan[1].phases;
    sum_channel_stride_ = in_place_ ? c.result.stride[1] : tile_.channel_stride();
    rows_.clear();
    sum_rows_.clear();
    listed_.clear();
    if (s.unpadded) return;
    for (const Chain& chain : s.chains) {
      Point size = covered, from = s.layout.strides;
      Point to = in_place_ ? strides_of(c.result) : tile_.strides();
      int64_t origin = 0;
      for (int axis = 0; axis < kAxes; ++axis) {
        const int64_t phases = c.plan[axis].phases;
        size[1 + axis] = ceil_div(covered[1 + axis] - chain.phase[axis], phases);
        if (s.planar && axis == 2) {
          origin += chain.phase[axis] * round_up(s.tiling.size[3], L);
        } else {
          origin += chain.phase[axis] * to[1 + axis];
          to[1 + axis] *= phases;
        }
      }
      if (s.planar) size[3] = ceil_div(size[3], L), from[3] = to[3] = L;
      const Slide slide{chain.runs.data(), size[2], from[2], to[2]};
      if (sliding_) size[2] = 1;
      append_offsets(rows_, 0, size, from);
      append_offsets(sum_rows_, origin, size, to);
      const int64_t end = rows_.size();
      listed_.push_back({end, slide});
      // In place, a row's last vector overlaps the one before it and repeats its values.
      if (const int64_t excess = size[3] * L - covered[3]; s.planar && in_place_ && excess)
        for (int64_t i = end - volume(size) + size[3] - 1; i < end; i += size[3])
          rows_[i] -= excess, sum_rows_[i] -= excess;
    }
  }

  void multiply_unpadded(const Task& task, const Point& covered, A* sums) {
    const auto [output, width] = task.outputs;  // a depthwise block is one panel
    const A* weights = panel(0, output, 0);
    const int64_t pitch = s.panel_width(output);
    const Pixels<const A> source = planes_->read(task.tile, task.outputs);
    for (std::size_t i = 0; i < s.chains.size(); ++i) {
      const Chain& chain = s.chains[i];
      Tile positions = task.tile;
      Pixels<A> result{sums, in_place_ ? strides_of(c.result) : tile_.strides()};
      for (int axis = 0; axis < kAxes; ++axis) {
        const int64_t phases = c.plan[axis].phases;
        positions.size[1 + axis] = ceil_div(covered[1 + axis] - chain.phase[axis], phases);
        result.data += chain.phase[axis] * result.strides[1 + axis];
        result.strides[1 + axis] *= phases;
      }
      unpadded_[i].multiply(positions, s.copies_planes ? pitch : width, source, weights, pitch,
                            bias_ + output, result);
      weights += chain.taps.size() * pitch;
    }
  }

  const A* panel(int64_t group, int64_t output, int64_t input) {
    if (shared_packed_) return shared_packed_ + s.packed_offset(group, output, input);
    s.pack(group, output, input, packed_.data(), spare_.data());
    return packed_.data();
  }

  void multiply_staged(const Task& task, A* sums) {
    const A* staged = nullptr;
    for (int64_t input = 0; input < s.chunks * s.chunk; input += s.chunk) {
      staged = input % s.staged_inputs == 0 ? stage_.load(task.tile, s.source_channels(task, input))
                                            : staged + s.chunk * s.layout.channel_stride;
      for (int64_t g = 0; g < task.groups.count; ++g)
        multiply_chunk(staged + g * s.inputs * s.layout.channel_stride, task.groups.first + g,
                       task.outputs, input, sums + g * s.outputs * sum_channel_stride_);
    }
  }

  void multiply_chunk(const A* staged, int64_t group, Range outputs, int64_t input, A* sums) {
    for (int64_t done = 0; done < outputs.count; done += s.panel) {
      const int64_t output = outputs.first + done, width = s.panel_width(output);
      Product<A> p;
      p.lookahead = lookahead_.is_idle() ? nullptr : &lookahead_;
      p.table = staged;
      p.panel = panel(group, output, input);
      p.panel_step = width;
      p.columns = static_cast<int>(s.planar ? width : width / L);
      p.result = sums + done * sum_channel_stride_;
      p.result_column_step = sum_channel_stride_;
      p.start = input == 0 ? bias_ + group * s.outputs + output : nullptr;
      for (std::size_t i = 0; i < s.chains.size(); ++i) {
        const int64_t begin = i ? listed_[i - 1].end : 0;
        p.rows = rows_.data() + begin;
        p.result_rows = sum_rows_.data() + begin;
        p.row_count = listed_[i].end - begin;
        p.depth = s.chains[i].depth.data();
        p.depth_count = s.chunk_width(input) * s.chains[i].taps.size();
        if (sliding_)
          multiply_sliding(s.form, p, listed_[i].slide);
        else
          multiply(s.form, p);
        p.panel += p.depth_count * width;
      }
    }
  }

  const Schedule<A>& s;
  const Correlation& c = s.c;
  const A *shared_packed_, *bias_;

  Stage<A> stage_{s.layout};
  ResultTile<A> tile_{c, s.tiling.size,
                      (s.group_block - 1) * s.outputs + round_up(s.output_block, s.column),
                      s.planar};
  cpu::Scratch<A> packed_{shared_packed_ ? 0 : s.chunk * s.taps * s.panel};
  cpu::Scratch<A> spare_{shared_packed_ ? 0 : s.spare_elements()};

  std::optional<Planes<A>> planes_;
  std::vector<Unpadded<A>> unpadded_;  // by chain
  Lookahead lookahead_;
  Point listed_for_{};
  bool in_place_ = false, sliding_ = false;
  int64_t sum_channel_stride_ = 0;
  std::vector<int64_t> rows_, sum_rows_;
  std::vector<Listed> listed_;
};

}  // namespace

template <class A>
void correlate(const Context& context, const Correlation& c) {
  const Schedule<A> s(context, c);
  const ChannelValues<A> bias(c.bias, c.result.channels());

  // With few tiles, packing a panel just before its use is cheaper than a pass over all of them.
  const int64_t packed_elements = s.packed_offset(s.groups, 0, 0);
  const bool shared = (s.tiling.count() > 2 || s.depthwise) &&
                      packed_elements * sizeof(A) <= tuned::kMostSharedBytes;
  const cpu::Scratch<A> packed(shared ? packed_elements : 0);
  cpu::parallel(context, shared ? s.groups * s.panels() : 0, packed_elements,
                [&](cpu::TaskQueue& queue) {
                  const cpu::Scratch<A> spare(s.spare_elements());
                  queue.for_each([&](int64_t task) {
                    const int64_t output = take_block(task, s.outputs, s.panel).first, group = task;
                    for (int64_t input = 0; input < s.inputs; input += s.chunk)
                      s.pack(group, output, input,
                             packed.data() + s.packed_offset(group, output, input), spare.data());
                  });
                });

  cpu::parallel(context, s.tasks(), s.cycles, [&](cpu::TaskQueue& queue) {
    Worker<A> worker(s, packed.data(), bias.data());
    queue.for_each([&](int64_t task) { worker.run(task); });
  });
}

template void correlate<float>(const Context&, const Correlation&);
template void correlate<double>(const Context&, const Correlation&);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
