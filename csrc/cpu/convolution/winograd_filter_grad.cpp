// The filter gradient by Winograd's transforms: one sum over the squares for each factor.
#include "cpu/common/product.h"
#include "cpu/convolution/slabs.h"
#include "cpu/convolution/winograd.h"
#include "cpu/convolution/winograd_zeros.h"

namespace torchnnx::TORCHNNX_ISA::convolution::winograd {
namespace {

// Reads y pixel for pixel, and zeros where the squares overhang it.
Plan plan_of_cotangent(const Plan& plan, const View& y) {
  Plan identity;
  for (int axis = 0; axis < kAxes; ++axis)
    identity[axis] = {y.size[2 + axis], plan[axis].result, 1, 1, {{0, 0, 0}}};
  return identity;
}

template <class A, int R>
struct Schedule {
  static constexpr int64_t L = kLanes<A>, kFactors = (R + 1) * (R + 1);

  const Plan plan;
  const int64_t groups;
  const View &x, &y, &weight;
  const int64_t inputs = weight.size[1], outputs = weight.size[0] / groups;
  const int64_t panel = L * panel_columns(Form::scalar_by_vector, ceil_div(outputs, L));
  const int64_t input_block = even_part(inputs, kFilterBlockTerms * R * R / weight.pixels(), 16);
  const int64_t output_block = even_part(outputs, tuned::kOutputBlock, panel);
  const WeightBlocks blocks{weight,      groups,       1,
                            input_block, output_block, round_up(output_block, L)};
  const Tiling tiling = tiling_of_squares(x.batch(), plan, kFilterSquares);
  const Plan y_plan = plan_of_cotangent(plan, y);
  const StageLayout x_layout{plan, x, tiling.size, input_block, Arrangement::channels_last};
  const StageLayout y_layout{y_plan, y, tiling.size, output_block, Arrangement::channels_last};
  const std::vector<Patch<R>> patches = patches_of<R>(x_layout, {}, weight);
};

template <class A, int R>
class Worker {
 public:
  Worker(const Schedule<A, R>& schedule, std::atomic<bool>& failed) : s(schedule), failed_(failed) {
    append_offsets(depth_, 0, {1, 1, 1, most_squares_}, {0, 0, 0, x_pitch_});
  }

  void sum_slab(const Slab& slab, const Slab&, A* sums) {
    const auto& [b, tiles] = slab;
    const Point terms = {1, 1, static_cast<int64_t>(s.patches.size()), b.inputs.count};
    rows_.clear();
    sum_rows_.clear();
    append_offsets(rows_, 0, terms, {0, 0, patch_pitch_, 1});
    append_offsets(sum_rows_, 0, terms, dense_strides(terms, s.panel));
    idle_.restart(b.inputs.count, b.outputs.count);
    for (int64_t i = 0; i < tiles.count; ++i) {
      transform_tile(b, s.tiling[tiles.first + i]);
      multiply_factors(b, i == 0);
    }
    transform_sums(b, sums);
    idle_.zero_their_sums(sums, s.weight.pixels(), s.blocks.pitch);
  }

 private:
  static constexpr int64_t L = kLanes<A>, kFactors = Schedule<A, R>::kFactors;

  void transform_tile(const Block& b, const Tile& tile) {
    const A* x = x_stage_.load(tile, {b.groups.first * s.inputs + b.inputs.first, b.inputs.count});
    list_squares(x_squares_, s.plan, tile.size, s.x_layout.strides);
    for (std::size_t i = 0; i < x_squares_.size(); ++i)
      for (std::size_t patch = 0; patch < s.patches.size(); ++patch)
        transform_pixels<R + 1, R>(
            x + x_squares_[i] + s.patches[patch].offset, x_steps_, b.inputs.count,
            [](const auto& line) { return input_factors<R>(line); },
            &x_factors_[i * x_pitch_ + patch * patch_pitch_], x_step_);

    const A* y =
        y_stage_.load(tile, {b.groups.first * s.outputs + b.outputs.first, b.outputs.count});
    list_squares(y_squares_, s.plan, tile.size, s.y_layout.strides);
    for (int64_t output = 0; output < b.outputs.count; output += s.panel)
      for (std::size_t i = 0; i < y_squares_.size(); ++i)
        transform_pixels<2, R>(
            y + y_squares_[i] + output, y_steps_, std::min(s.panel, b.outputs.count - output),
            [](const auto& line) { return cotangent_factors<R>(line); },
            &y_factors_[output * most_squares_ + i * s.panel], y_step_);

    idle_.look_at({x, x_squares_, x_steps_}, {y, y_squares_, y_steps_});
  }

  void multiply_factors(const Block& b, bool is_first) {
    Product<A> p;
    p.rows = rows_.data();
    p.row_count = rows_.size();
    p.depth = depth_.data();
    p.depth_count = y_squares_.size();
    p.panel_step = s.panel;
    p.result_rows = sum_rows_.data();
    p.short_chains = true;
    p.start = is_first ? kZeros<A> : nullptr;
    for (int64_t factor = 0; factor < kFactors; ++factor)
      for (int64_t output = 0; output < b.outputs.count; output += s.panel) {
        p.table = &x_factors_[factor * x_step_];
        p.panel = &y_factors_[factor * y_step_ + output * most_squares_];
        p.columns = static_cast<int>(ceil_div(std::min(s.panel, b.outputs.count - output), L));
        p.result = &factor_sums_[factor * sum_step_ + output * most_terms_];
        multiply(Form::scalar_by_vector, p);
      }
  }

  void transform_sums(const Block& b, A* sums) {
    const int64_t taps = s.weight.pixels(), pitch = s.blocks.pitch, step = sum_step_;
    if (b.inputs.count < s.input_block || b.outputs.count < s.output_block)
      std::fill_n(sums, s.blocks.elements(), A{});
    for (int64_t output = 0; output < b.outputs.count; output += L) {
      const A* from = &factor_sums_[output / s.panel * s.panel * most_terms_ + output % s.panel];
      Vec<A> probe{};  // stays zero while every sum is finite
      for (const Patch<R>& patch : s.patches)
        for (int64_t input = 0; input < b.inputs.count; ++input, from += s.panel) {
          A* const to = sums + input * taps * pitch + output;
          Vec<A> total{};
          transform_square<R + 1>(
              [&](int h, int w) { return load(from + (h * (R + 1) + w) * step); },
              [](const auto& line) { return weight_gradients<R>(line); },
              [&](int h, int w, Vec<A> value) {
                total += value;
                store(to + patch.taps[h][w] * pitch, value);
              });
          probe += total - total;
        }
      for (int lane = 0; lane < std::min(L, b.outputs.count - output); ++lane)
        if (probe[lane] != 0) failed_.store(true, std::memory_order_relaxed);
    }
  }

  const Schedule<A, R>& s;
  std::atomic<bool>& failed_;

  // x's factors are [factor][square][patch][input]; y's are [factor][panel][square][output], and
  // their sums [factor][panel][patch][input][output].
  const int64_t most_squares_ = volume(s.tiling.size) / 4,
                patch_pitch_ = round_up(s.input_block, L);
  const int64_t most_terms_ = s.patches.size() * s.input_block,
                outputs_ = round_up(s.output_block, s.panel);
  const int64_t x_pitch_ = pitch_for<A>(s.patches.size() * patch_pitch_);
  const int64_t x_step_ = pitch_for<A>(most_squares_ * x_pitch_);
  const int64_t y_step_ = pitch_for<A>(most_squares_ * outputs_),
                sum_step_ = pitch_for<A>(most_terms_ * outputs_);
  const Point x_steps_ = within_square(s.plan, s.x_layout.strides),
              y_steps_ = within_square(s.plan, s.y_layout.strides);
  Stage<A> x_stage_{s.x_layout}, y_stage_{s.y_layout};
  cpu::Scratch<A> x_factors_{kFactors * x_step_}, y_factors_{kFactors * y_step_},
      factor_sums_{kFactors * sum_step_};
  IdleTaps<A, R> idle_{s.patches, s.input_block, s.output_block};
  std::vector<int64_t> x_squares_, y_squares_, depth_, rows_, sum_rows_;
};

template <class A, int R>
bool run(const Context& context, const Plan& plan, int64_t groups, const View& x, const View& y,
         const View& weight) {
  const Schedule<A, R> s{padded(plan), groups, x, y, weight};
  std::atomic<bool> failed{false};
  sum_in_slabs<A>(context, s.blocks, s.tiling, [&] { return Worker<A, R>(s, failed); });
  return !failed;
}

}  // namespace

template <class A>
bool filter_gradient(const Context& context, const Plan& plan, int64_t groups, const View& x,
                     const View& y, const View& weight, int side) {
  return (side == 2 ? run<A, 2> : run<A, 3>)(context, plan, groups, x, y, weight);
}

template bool filter_gradient<float>(const Context&, const Plan&, int64_t, const View&, const View&,
                                     const View&, int);
template bool filter_gradient<double>(const Context&, const Plan&, int64_t, const View&,
                                      const View&, const View&, int);

}  // namespace torchnnx::TORCHNNX_ISA::convolution::winograd
