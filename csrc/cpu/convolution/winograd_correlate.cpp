// The forward pass and the data gradient by Winograd's transforms.
#include "cpu/common/product.h"
#include "cpu/convolution/result_tile.h"
#include "cpu/convolution/winograd.h"
#include "cpu/convolution/winograd_zeros.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::convolution::winograd {
namespace {

// A task is one tile of 2x2 squares and one block of outputs. For each phase it transforms the
// squares' inputs, and then runs one product per factor and panel.
template <class A, int R>
struct Schedule {
  static constexpr int64_t L = kLanes<A>, kFactors = (R + 1) * (R + 1), kPartTerms = kShortSum;

  const Correlation& c;
  const int threads;
  const Plan plan = padded(c.plan);
  const int64_t inputs = c.inputs(), outputs = c.outputs(), taps = c.weight.pixels();
  const int64_t panel = L * panel_columns(Form::scalar_by_vector, ceil_div(outputs, L));
  const int64_t chunk = std::min(inputs, kPartTerms);  // of the inputs, to a stage
  const int64_t most_terms = inputs * plan[1].step * plan[2].step;
  int64_t output_block = even_part(outputs, kOutputBlock, panel);
  const Tiling tiling = make_tiling();
  const StageLayout layout{plan, c.source, tiling.size, chunk, Arrangement::channels_last};
  std::vector<std::vector<Patch<R>>> patches;  // of each phase

  Schedule(const Correlation& correlation, int threads) : c(correlation), threads(threads) {
    while (threads > 1 && tasks() < 2 * threads && output_block > kFewOutputs)
      output_block = round_up(ceil_div<int64_t>(output_block, 2), panel);
    for (int64_t i = 0; i < c.phase_count(); ++i)
      patches.push_back(patches_of<R>(layout, c.phase(i), c.weight));
  }

  Tiling make_tiling() const {
    // Many squares to a pass over the weights, but the factors and the results should stay in L2.
    const int64_t per_square = kFactors * most_terms + 4 * c.phase_count() * output_block;
    for (int64_t squares =
             std::clamp<int64_t>(tile_elements() / per_square, kFewSquares, 2 * kFewSquares);
         ; squares /= 2) {
      const Tiling candidate = tiling_of_squares(c.source.batch(), plan, squares);
      if (threads == 1 || candidate.count() * ceil_div(outputs, kFewOutputs) >= 2 * threads ||
          squares < kFewSquares / 2)
        return candidate;
    }
  }

  int64_t tasks() const { return tiling.count() * c.groups * ceil_div(outputs, output_block); }
  int64_t panel_width(int64_t output) const {
    return round_up(std::min(panel, outputs - output), L);
  }
  // The terms of a sum are [part of the inputs][patch][input]; a part is one short sum.
  int64_t part() const { return kPartTerms / patches[0].size(); }
  // The transformed weights are [group][panel][phase][factor][term][output]. A cache line between
  // factors keeps a transform's stores out of each other's cache sets.
  int64_t factor_step(int64_t terms) const { return terms * panel + 64 / sizeof(A); }
  int64_t panel_number(int64_t group, int64_t output) const {
    return group * ceil_div(outputs, panel) + output / panel;
  }
  int64_t packed_offset(int64_t group, int64_t output, int64_t phase) const {
    return (panel_number(group, output) * c.phase_count() + phase) * kFactors *
           factor_step(most_terms);
  }

  int64_t spare_elements() const { return kPackedInputs * taps * panel; }

  int64_t weight_offset(int64_t group, int64_t output, int64_t input) const {
    return group * c.group_stride + output * c.weight.stride[0] + input * c.weight.stride[1];
  }
  Span outputs_from(int64_t output) const {
    return {std::min(panel, outputs - output), c.weight.stride[0], 1};
  }

  // Transforms one panel's part that begins at `input`, for the given phases, but for the patches
  // that it adds to `masked`.
  void pack(int64_t group, int64_t output, int64_t input, Range phases, A* packed, int64_t step,
            A* spare, MaskedPatches<A, R>& masked) const {
    const int64_t width = panel_width(output), in_part = std::min(part(), inputs - input);
    for (int64_t first = 0; first < in_part; first += kPackedInputs) {
      const int64_t count = std::min(kPackedInputs, in_part - first);
      c.read_weights(weight_offset(group, output, input + first), count, outputs_from(output),
                     width, spare);
      for (int64_t phase = 0; phase < phases.count; ++phase) {
        A* to = packed + phase * kFactors * step + first * width;
        for (const Patch<R>& patch : patches[phases.first + phase]) {
          for (int64_t i = 0; i < count; ++i)
            for (int64_t j = 0; j < width; j += L) {
              A* const from = spare + i * taps * width + j;
              const auto read = [&](int h, int w) { return load(from + patch.taps[h][w] * width); };
              if (any(partly_zero<R>(read)))
                set_aside({phases.first + phase, patch.offset, input + first + i, output + j, {}},
                          patch, from, width, masked);
              transform_square<R>(
                  read, [](const auto& line) { return weight_factors<R>(line); },
                  [&](int h, int w, Vec<A> value) {
                    store(to + (h * (R + 1) + w) * step + i * width + j, value);
                  });
            }
          to += in_part * width;
        }
      }
    }
  }
};

// The weights of all panels, transformed once for all tiles. Both are null if each task does that.
template <class A, int R>
struct SharedWeights {
  const A* packed;
  const MaskedPatches<A, R>* masked;  // of each panel
};

template <class A, int R>
class Worker {
 public:
  Worker(const Schedule<A, R>& schedule, SharedWeights<A, R> shared, const A* bias,
         std::atomic<bool>* failed)
      : s(schedule), shared_(shared), bias_(bias), failed_(failed) {
    for (int64_t input = 0; input < s.inputs; input += s.part())
      append_offsets(depth_, input / s.part() * part_step_,
                     {1, 1, s.most_terms / s.inputs, std::min(s.part(), s.inputs - input)},
                     {0, 0, s.part(), 1});
    append_offsets(factor_rows_, 0, {1, 1, 1, most_squares_}, {0, 0, 0, s.kPartTerms});
    append_offsets(product_rows_, 0, {1, 1, 1, most_squares_}, {0, 0, 0, s.panel});
  }

  void run(int64_t task) {
    const Range outputs = take_block(task, s.outputs, s.output_block);
    const int64_t group = take_block(task, c.groups, 1).first;
    const Tile tile = s.tiling[task];
    list_squares(in_stage_, s.plan, tile.size, s.layout.strides);
    list_squares(in_tile_, s.plan, tile.size, result_steps());
    for (int64_t phase = 0; phase < c.phase_count(); ++phase) {
      transform_inputs(tile, group, phase);
      A* const sums = sums_of(phase);
      for (int64_t done = 0; done < outputs.count; done += s.panel) {
        const int64_t output = outputs.first + done;
        multiply_factors(group, output, phase);
        transform_products(tile, s.panel_width(output), bias_ + group * s.outputs + output,
                           sums + done);
      }
    }
    if (!masked_.empty()) add_masked_patches(tile, group, outputs.first);
    tile_.write(c.covered_by(tile), group * s.outputs + outputs.first, outputs.count);
  }

 private:
  static constexpr int64_t L = kLanes<A>, kFactors = Schedule<A, R>::kFactors;

  Point result_steps() const {
    const Point& strides = tile_.strides();
    return {strides[0], strides[1] * c.plan[0].phases, strides[2] * c.plan[1].phases,
            strides[3] * c.plan[2].phases};
  }

  A* sums_of(int64_t phase) const {
    const PerAxis index = c.phase(phase);
    return tile_.data() + dot({0, index[0], index[1], index[2]}, tile_.strides());
  }

  void transform_inputs(const Tile& tile, int64_t group, int64_t phase) {
    const std::vector<Patch<R>>& patches = s.patches[phase];
    const int64_t part = s.part();
    for (int64_t first = 0; first < s.inputs; first += s.chunk) {
      const int64_t count = std::min(s.chunk, s.inputs - first);
      if (phase == 0 || s.chunk < s.inputs)
        staged_ = stage_.load(tile, {group * s.inputs + first, count});
      for (int64_t done = 0; done < count; done += part) {
        A* to = factors_.data() + (first + done) / part * part_step_;
        for (int64_t square : in_stage_)
          for (const Patch<R>& patch : patches) {
            transform_pixels<R + 1, R>(
                staged_ + square + patch.offset + done, stage_steps_, std::min(part, count - done),
                [](const auto& line) { return input_factors<R>(line); }, to, factor_step_);
            to += part;
          }
      }
    }
  }

  // Weights that are not shared are transformed a part at a time, which then stays in cache.
  void multiply_factors(int64_t group, int64_t output, int64_t phase) {
    const int64_t width = s.panel_width(output), patches = s.patches[phase].size();
    Product<A> p;
    p.rows = factor_rows_.data();
    p.row_count = in_stage_.size();
    p.panel_step = width;
    p.columns = static_cast<int>(width / L);
    p.result_rows = product_rows_.data();
    p.short_chains = true;
    const auto add_terms = [&](int64_t factor, const A* panel, int64_t first, int64_t count) {
      p.table = factors_.data() + factor * factor_step_;
      p.depth = depth_.data() + first;
      p.depth_count = std::min(count, s.most_terms - first);
      p.panel = panel;
      p.result = products_.data() + factor * product_step_;
      p.start = first == 0 ? kZeros<A> : nullptr;
      multiply(Form::scalar_by_vector, p);
    };
    if (shared_.packed) {
      for (const MaskedPatch<A, R>& patch : shared_.masked[s.panel_number(group, output)])
        if (patch.phase == phase) masked_.push_back(patch);
      const A* packed = shared_.packed + s.packed_offset(group, output, phase);
      const int64_t count = even_part(s.most_terms, kPanelDepth, kShortSum);
      for (int64_t factor = 0; factor < kFactors; ++factor, packed += s.factor_step(s.most_terms))
        for (int64_t first = 0; first < s.most_terms; first += count)
          add_terms(factor, packed + first * width, first, count);
      return;
    }
    const int64_t step = s.factor_step(s.kPartTerms);
    p.lookahead = &lookahead_;
    for (int64_t input = 0; input < s.inputs; input += s.part()) {
      s.pack(group, output, input, {phase, 1}, packed_.data(), step, spare_.data(), masked_);
      const bool is_last = input + s.part() >= s.inputs;
      look_ahead_to(group, is_last ? output + s.panel : output, is_last ? 0 : input + s.part());
      for (int64_t factor = 0; factor < kFactors; ++factor)
        add_terms(factor, packed_.data() + factor * step, input * patches, s.kPartTerms);
    }
  }

  void look_ahead_to(int64_t group, int64_t output, int64_t input) {
    lookahead_.restart();
    if (output < s.outputs)
      look_ahead(lookahead_, c.weight, s.weight_offset(group, output, input),
                 box_of_weights(c.weight, std::min(s.part(), s.inputs - input),
                                s.outputs_from(output), 1));
  }

  void transform_products(const Tile& tile, int64_t width, const A* bias, A* sums) {
    const Point steps = within_square(s.plan, result_steps());
    const int64_t per_sample = in_tile_.size() / tile.size[0], step = product_step_;
    for (int64_t sample = 0; sample < tile.size[0]; ++sample) {
      Vec<A> probe{};  // stays zero while every sum is finite
      for (int64_t square = sample * per_sample; square < (sample + 1) * per_sample; ++square)
        for (int64_t j = 0; j < width; j += L) {
          const A* from = products_.data() + square * s.panel + j;
          A* to = sums + in_tile_[square] + j;
          const Vec<A> start = load(bias + j);
          Vec<A> total{};
          transform_square<R + 1>(
              [&](int h, int w) { return load(from + (h * (R + 1) + w) * step); },
              [](const auto& line) { return results<R>(line); },
              [&](int h, int w, Vec<A> value) {
                total += value;
                store(to + h * steps[2] + w * steps[3], value + start);
              });
          probe += total - total;
        }
      for (int lane = 0; lane < L; ++lane)
        if (probe[lane] != 0)
          failed_[tile.origin[0] + sample].store(true, std::memory_order_relaxed);
    }
  }

  void add_masked_patches(const Tile& tile, int64_t group, int64_t first_output) {
    const Point steps = within_square(s.plan, result_steps());
    for (int64_t first = 0; first < s.inputs; first += s.chunk) {
      bool is_staged = s.chunk == s.inputs;
      for (const MaskedPatch<A, R>& patch : masked_) {
        if (patch.input < first || patch.input >= first + s.chunk) continue;
        if (!std::exchange(is_staged, true))
          staged_ =
              stage_.load(tile, {group * s.inputs + first, std::min(s.chunk, s.inputs - first)});
        const A* const from = staged_ + patch.offset + (patch.input - first);
        A* const sums = sums_of(patch.phase) + (patch.output - first_output);
        for (std::size_t square = 0; square < in_stage_.size(); ++square)
          patch.add(from + in_stage_[square], stage_steps_, sums + in_tile_[square], steps);
      }
    }
    masked_.clear();
  }

  const Schedule<A, R>& s;
  const Correlation& c = s.c;
  const SharedWeights<A, R> shared_;
  const A* bias_;
  std::atomic<bool>* failed_;

  const int64_t most_squares_ = volume(s.tiling.size) / 4;
  // The inputs' factors are [factor][part][square][patch][input].
  const int64_t part_step_ = most_squares_ * s.kPartTerms;
  const int64_t factor_step_ = pitch_for<A>(ceil_div(s.inputs, s.part()) * part_step_);
  const int64_t product_step_ = pitch_for<A>(most_squares_ * s.panel);
  const Point stage_steps_ = within_square(s.plan, s.layout.strides);
  Stage<A> stage_{s.layout};
  ResultTile<A> tile_{c, s.tiling.size, s.output_block, false};
  cpu::Scratch<A> factors_{kFactors * factor_step_}, products_{kFactors * product_step_};
  cpu::Scratch<A> packed_{shared_.packed ? 0 : kFactors * s.factor_step(s.kPartTerms)};
  cpu::Scratch<A> spare_{shared_.packed ? 0 : s.spare_elements()};

  const A* staged_ = nullptr;
  MaskedPatches<A, R> masked_;  // of the task in hand
  Lookahead lookahead_;
  std::vector<int64_t> in_stage_, in_tile_, depth_, factor_rows_, product_rows_;
};

template <class A, int R>
void run(const Context& context, const Correlation& c, std::atomic<bool>* failed) {
  const double cycles =
      0.3 * c.result.numel() * c.inputs() * c.weight.pixels() / c.phase_count() / kLanes<A>;
  const Schedule<A, R> s(c, cpu::useful_threads(context, c.result.numel(), cycles));
  const ChannelValues<A> bias(c.bias, c.result.channels());

  const int64_t packed_elements = s.packed_offset(c.groups, 0, 0);
  const bool shared =
      s.tiling.count() > 1 && packed_elements * sizeof(A) <= tuned::kMostSharedBytes;
  const cpu::Scratch<A> packed(shared ? packed_elements : 0);
  std::vector<MaskedPatches<A, R>> masked(shared ? s.panel_number(c.groups, 0) : 0);
  cpu::parallel(context, masked.size(), packed_elements, [&](cpu::TaskQueue& queue) {
    const cpu::Scratch<A> spare(s.spare_elements());
    queue.for_each([&](int64_t task) {
      const int64_t output = take_block(task, s.outputs, s.panel).first, group = task;
      A* to = packed.data() + s.packed_offset(group, output, 0);
      for (int64_t input = 0; input < s.inputs;
           input += s.part(), to += s.kPartTerms * s.panel_width(output))
        s.pack(group, output, input, {0, c.phase_count()}, to, s.factor_step(s.most_terms),
               spare.data(), masked[s.panel_number(group, output)]);
    });
  });

  cpu::parallel(context, s.tasks(), cycles, [&](cpu::TaskQueue& queue) {
    Worker<A, R> worker(s, {packed.data(), masked.data()}, bias.data(), failed);
    queue.for_each([&](int64_t task) { worker.run(task); });
  });
}

Correlation samples_of(Correlation c, int64_t first, int64_t count) {
  const auto advance = [&](void*& data, const View& view) {
    if (data) data = static_cast<char*>(data) + first * view.stride[0] * size_of(view.dtype);
  };
  advance(c.source.data, c.source);
  advance(c.result.data, c.result);
  advance(c.epilogue.pre_activation, c.result);
  c.source.size[0] = c.result.size[0] = count;
  return c;
}

}  // namespace

template <class A>
void correlate(const Context& context, const Correlation& c, int side) {
  const int64_t batch = c.result.batch();
  std::vector<std::atomic<bool>> failed(batch);
  (side == 2 ? run<A, 2> : run<A, 3>)(context, c, failed.data());
  for (int64_t first = 0, end; first < batch; first = end + 1) {
    for (end = first; end < batch && failed[end];) ++end;
    if (end > first) convolution::correlate<A>(context, samples_of(c, first, end - first));
  }
}

template void correlate<float>(const Context&, const Correlation&, int);
template void correlate<double>(const Context&, const Correlation&, int);

}  // namespace torchnnx::TORCHNNX_ISA::convolution::winograd
