// Runs the sweeps of a normalization over its tiles.
#include <optional>

#include "cpu/common/copy.h"
#include "cpu/common/sums.h"
#include "cpu/normalization/sweeps.h"

namespace torchnnx::TORCHNNX_ISA::normalization {
namespace {

using passes::kFields;
using passes::kMostSums;

// The parameters as the lanes read them, and the sums for their gradients.
template <class A>
class Parameters {
 public:
  Parameters(const Normalization& op, const NormTiling& tiling)
      : op_(op),
        repeat_(repeat_of(op, tiling)),
        count_(op.columns / repeat_ * tiling.folded_rows),
        slabs_(op.sums_parameters() ? tiling.slabs * tiling.parts_with_own_sums() : 0),
        spread_(kParameters * count_),
        sums_(slabs_, 2 * count_) {
    const void* const given[] = {op.weight, op.bias, op.weight_direction, op.bias_direction};
    const A* zeros = nullptr;
    for (int i = 0; i < kParameters; ++i) {
      const A* const values = static_cast<const A*>(given[i]);
      A* const own = &spread_[i * count_];
      if (values && count_ == op.parameters())
        values_[i] = values;
      else if (values)
        values_[i] = spread(values, own);
      else if (i == kWeight)
        values_[i] = std::fill_n(own, count_, A{1}) - count_;
      else
        values_[i] = zeros = zeros ? zeros : std::fill_n(own, count_, A{}) - count_;
    }
    if (slabs_ > 0) std::fill(sums_[0], sums_[slabs_], A{});
  }

  void describe(Patch<A>& patch, int64_t slab) const {
    patch.repeat = repeat_;
    std::copy_n(values_, kParameters, patch.parameters);
    patch.parameter_sums = {slabs_ > 0 ? sums_[slab] : nullptr, count_};
  }

  void write_gradients(const Context& context) const {
    if (slabs_ == 0) return;
    const A* totals = sums_.add_up(context);
    const int64_t parameters = op_.parameters(), lanes = op_.repeat / repeat_;
    for (void* const result : {op_.weight_gradient, op_.bias_gradient}) {
      for (int64_t i = 0; result && i < parameters; ++i) {
        A sum = 0;
        for (int64_t first = i * lanes; first < count_; first += parameters * lanes)
          for (int64_t lane = first; lane < first + lanes; ++lane) sum += totals[lane];
        static_cast<A*>(result)[i] = sum;
      }
      totals += count_;
    }
  }

 private:
  static int64_t repeat_of(const Normalization& op, const NormTiling& tiling) {
    if (op.form >= NormForm::softmax) return op.columns;
    if (tiling.lanes != Lanes::in_parameter) return 1;
    return op.repeat >= tuning::normalization::kLongRepeat ? op.repeat : op.columns;
  }

  const A* spread(const A* values, A* to) const {
    for (A* lane = to; lane < to + count_;)
      for (int64_t i = 0; i < op_.parameters(); ++i)
        lane = std::fill_n(lane, op_.repeat, values[i]);
    return to;
  }

  const Normalization& op_;
  int64_t repeat_, count_, slabs_;
  cpu::Scratch<A> spread_;
  SlabSums<A> sums_;
  const A* values_[kParameters];
};

// What is known of each group of a tile, and the sums of each of its parts.
template <class A>
class Tables {
 public:
  Tables(const Normalization& op, const NormTiling& tiling, int64_t tiles)
      : op_(op),
        pitch_(round_up<int64_t>(tiling.tile_blocks * tiling.tile_groups + kLanes<A>, kLanes<A>)),
        rows_(kFields + tiling.parts * kMostSums),
        memory_(tiles * rows_ * pitch_) {
    std::fill_n(memory_.data(), tiles * rows_ * pitch_, A{});
  }

  Rows<A> groups(int64_t table) const { return {&memory_[table * rows_ * pitch_], pitch_}; }
  Rows<A> sums(int64_t table, int64_t part) const {
    return {groups(table)[kFields + part * kMostSums], pitch_};
  }
  static int64_t count(const Tile& tile) { return tile.blocks.count * tile.groups.count; }

  void read(int64_t table, const Tile& tile) const {
    const Rows<A> known = groups(table);
    if (op_.mode != NormMode::value) {
      for (int i = 0; op_.statistics && i < kMean; ++i)
        std::copy_n(stored(tile)[i], count(tile), known[i]);
    } else if (op_.form == NormForm::fixed) {
      const passes::Constants<A> constants(op_);
      for (int64_t at = 0; at < count(tile); ++at) {
        passes::Group<A> group;
        group[kMean] = stored(tile)[kMean][at];
        group[kVariance] = stored(tile)[kVariance][at];
        passes::complete_fixed(group, constants);
        for (int i = 0; i < kStatistics; ++i) known[i][at] = group[i];
      }
    }
  }

  void write(int64_t table, const Tile& tile) const {
    for (int i = 0; op_.mode == NormMode::value && i < kStatistics; ++i)
      std::copy_n(groups(table)[i], count(tile), stored(tile)[i]);
  }

 private:
  Rows<A> stored(const Tile& tile) const {
    const int64_t first = tile.blocks.first * op_.groups() + tile.groups.first;
    return {static_cast<A*>(op_.statistics) + first, op_.blocks * op_.groups()};
  }

  const Normalization& op_;
  int64_t pitch_, rows_;
  cpu::Scratch<A> memory_;
};

// One thread's view of a tile. Half types, absent operands and exponentials live in its buffers.
template <class A>
class Worker {
 public:
  Worker(const Normalization& op, const NormTiling& tiling, const Sweeps<A>& sweeps)
      : op_(op),
        tiling_(tiling),
        sweeps_(sweeps),
        tensors_{const_cast<void*>(op.x),
                 const_cast<void*>(op.cotangent),
                 const_cast<void*>(op.direction),
                 op.value,
                 op.gradient,
                 nullptr},
        patch{{}, 0, tiling.folded_rows, passes::Constants<A>(op), {}, 1, {}, {}, {}, {}, {}} {
    const bool pulls = op.mode == NormMode::pullback || op.mode == NormMode::second;
    const bool pushes = op.mode == NormMode::pushforward || op.mode == NormMode::second;
    const bool used[] = {true,   pulls,
                         pushes, pushes || !pulls,
                         pulls,  op.form == NormForm::softmax || op.form == NormForm::log_softmax};
    for (int i = 0; i < kOperands; ++i) {
      if (!used[i] || (tensors_[i] && size_of(op.dtype) == sizeof(A))) continue;
      buffers_[i].emplace(tiling.tile_elements());
      if (!tensors_[i] && i < kValue) std::fill_n(buffers_[i]->data(), tiling.tile_elements(), A{});
    }
    if (tiling.lanes != Lanes::across_groups) return;
    const int64_t pitch = tiling.folded_rows * tiling.tile_groups * op.width + kLanes<A>;
    patch.spare = {spare_.emplace((kFields + kMostSums) * pitch).data(), pitch};
    std::fill(patch.spare[0], patch.spare[kFields], A{});
  }

  void enter(const Tile& tile, Rows<A> groups, Rows<A> sums) {
    patch.tile = tile;
    patch.groups = groups;
    patch.sums = sums;
    patch.first_column = tile.groups.first * op_.width + tile.within.first;
    corner_ = (tile.blocks.first * op_.rows + tile.rows.first) * op_.columns + patch.first_column;
    const int64_t columns = tile.groups.count * tile.within.count;
    box_ = {Span{columns, 1, 1}, Span{tile.blocks.count * tile.rows.count, op_.columns, columns}};
    for (int i = 0; i < kOperands; ++i) {
      patch.operands[i] = buffers_[i] ? Rows<A>{buffers_[i]->data(), columns}
                          : tensors_[i]
                              ? Rows<A>{static_cast<A*>(tensors_[i]) + corner_, op_.columns}
                              : patch.operands[kX];
      if (buffers_[i] && tensors_[i] && i < kValue)
        read_box({tensors_[i], op_.dtype}, corner_, buffers_[i]->data(), box_);
    }
    has_exponentials_ = false;
  }

  void run(const Sweep<A>& sweep) {
    if (sweep.reads_exponential && !has_exponentials_) run(sweeps_.exponentials);
    plan_prefetching(!sweep.finish);
    sweep.run(patch);
    has_exponentials_ |= sweep.writes_exponential;
    for (const int i : {kValue, kGradient})
      if (!sweep.finish && buffers_[i] && tensors_[i])
        write_box({tensors_[i], op_.dtype}, corner_, buffers_[i]->data(), box_);
  }

 private:
  // Memory would be idle while a pass reads a tile from the cache. So the last pass fetches the
  // next tile's operands, and those before it this tile's results. A part only streams through.
  // Where the last-level cache may hold it all, fetching only crowds the first level.
  void plan_prefetching(bool is_last) {
    const bool streams = tiling_.parts > 1;
    if (!streams && !is_large_) return;
    const int64_t next_tile =
        tiling_.group_tiles > 1 ? tiling_.tile_groups * op_.width : tiling_.tile_elements();
    for (int i = 0; i < kExponential; ++i) {
      const bool is_result = i >= kValue;
      const bool fetches = streams ? is_last || !is_result : is_last != is_result;
      const int64_t elements = streams     ? tuning::normalization::kElementsAhead
                               : is_result ? 0
                                           : next_tile;
      const auto address = [&](int operand) {
        return reinterpret_cast<std::intptr_t>(patch.operands[operand].data);
      };
      patch.ahead[i] =
          fetches && !buffers_[i] ? address(i) - address(kX) + elements * sizeof(A) : 0;
    }
  }

  const Normalization& op_;
  const NormTiling& tiling_;
  const Sweeps<A>& sweeps_;
  void* tensors_[kOperands];
  std::optional<cpu::Scratch<A>> buffers_[kOperands], spare_;
  const bool is_large_ = op_.blocks * op_.rows * op_.columns * size_of(op_.dtype) >=
                         tuning::normalization::fetched_bytes();
  int64_t corner_ = 0;
  Box box_;
  bool has_exponentials_ = false;

 public:
  Patch<A> patch;
};

template <class A>
class Job {
 public:
  Job(const Context& context, const Normalization& op)
      : context_(context),
        op_(op),
        tiling_(op),
        sweeps_(op, tiling_.lanes),
        parameters_(op, tiling_) {}

  void run() const {
    tiling_.parts == 1 ? tile_by_tile() : pass_by_pass();
    parameters_.write_gradients(context_);
  }

 private:
  // Calls body(worker, tile, its number, its part) everywhere, with `prepare()` made once a thread.
  template <class Prepare, class Body>
  void for_each_part(Prepare prepare, Body body) const {
    const NormTiling& tiling = tiling_;
    const double cycles =
        tuning::normalization::kCyclesPerElement * op_.blocks * op_.rows * op_.columns;
    const int64_t tasks = tiling.slabs * tiling.group_tiles * tiling.parts;
    cpu::parallel(context_, tasks, cycles, [&](cpu::TaskQueue& queue) {
      Worker<A> worker(op_, tiling, sweeps_);
      const auto& tables = prepare();
      queue.for_each([&](int64_t task) {
        const int64_t part = take_block(task, tiling.parts, 1).first;
        const int64_t group_tile = take_block(task, tiling.group_tiles, 1).first, slab = task;
        const int64_t own = tiling.parts_with_own_sums();
        parameters_.describe(worker.patch, slab * own + part % own);
        const Range tiles = part_of(tiling.block_tiles, tiling.slabs, slab);
        for (int64_t i = tiles.first; i < tiles.first + tiles.count; ++i)
          body(worker, tables, tiling.tile(i, group_tile, part),
               i * tiling.group_tiles + group_tile, part);
      });
    });
  }

  void tile_by_tile() const {
    const auto own_table = [&] { return Tables<A>(op_, tiling_, 1); };
    for_each_part(own_table, [&](auto& worker, auto& tables, const Tile& tile, int64_t, int64_t) {
      tables.read(0, tile);
      worker.enter(tile, tables.groups(0), tables.sums(0, 0));
      for (int i = 0; i < sweeps_.count; ++i) {
        const Sweep<A>& sweep = sweeps_.in_order[i];
        worker.run(sweep);
        if (sweep.finish)
          sweep.finish(tables.groups(0), tables.sums(0, 0), tables.count(tile),
                       worker.patch.constants);
      }
      tables.write(0, tile);
    });
  }

  void pass_by_pass() const {
    const int64_t tiles = tiling_.block_tiles * tiling_.group_tiles, parts = tiling_.parts;
    const Tables<A> tables(op_, tiling_, tiles);
    const auto shared_tables = [&]() -> const Tables<A>& { return tables; };
    const auto tile_at = [&](int64_t number) {
      return tiling_.tile(number / tiling_.group_tiles, number % tiling_.group_tiles, 0);
    };
    for (int64_t number = 0; number < tiles; ++number) tables.read(number, tile_at(number));
    for (int i = 0; i < sweeps_.count; ++i) {
      const Sweep<A>& sweep = sweeps_.in_order[i];
      for_each_part(shared_tables,
                    [&](auto& worker, auto&, auto tile, int64_t number, int64_t part) {
                      worker.enter(tile, tables.groups(number), tables.sums(number, part));
                      worker.run(sweep);
                    });
      for (int64_t number = 0; sweep.finish && number < tiles; ++number) {
        const int64_t count = tables.count(tile_at(number));
        for (int64_t step = 1; step < parts; step *= 2)
          for (int64_t part = 0; part + step < parts; part += 2 * step)
            sweep.merge(tables.sums(number, part), tables.sums(number, part + step), count);
        sweep.finish(tables.groups(number), tables.sums(number, 0), count,
                     passes::Constants<A>(op_));
      }
    }
    for (int64_t number = 0; number < tiles; ++number) tables.write(number, tile_at(number));
  }

  const Context& context_;
  const Normalization& op_;
  NormTiling tiling_;
  Sweeps<A> sweeps_;
  Parameters<A> parameters_;
};

}  // namespace

void normalize(const Context& context, const Normalization& op) {
  op.dtype == DType::float64 ? Job<double>(context, op).run() : Job<float>(context, op).run();
}

}  // namespace torchnnx::TORCHNNX_ISA::normalization
