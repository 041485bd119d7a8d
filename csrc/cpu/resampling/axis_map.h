// An axis's taps, or their transpose, listed for one call.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "core/resampling/taps.h"
#include "cpu/common/blocks.h"
#include "cpu/scratch.h"

namespace torchnnx::TORCHNNX_ISA::resampling {

// Here `inputs` are what the kernel reads and `outputs` what it writes, in a transpose too.
template <class A>
struct AxisMap {
  int64_t inputs, outputs;
  // These outputs are copies of consecutive inputs, like the middle of a padded axis.
  int64_t first_plain = 0, plain = 0, plain_source = 0;
  // The others are listed: row i has the taps from starts[i] to starts[i + 1]. Where `starts` is
  // null, none has any.
  int64_t *starts = nullptr, *sources = nullptr;
  A* weights = nullptr;

  AxisMap(const SampledAxis& axis, bool transposed)
      : AxisMap(axis, plain_inputs(axis, transposed), transposed) {}

  TORCHNNX_INLINE bool is_plain(int64_t output) const {
    return output >= first_plain && output < first_plain + plain;
  }
  TORCHNNX_INLINE int64_t source_of_plain(int64_t output) const {
    return output - first_plain + plain_source;
  }
  TORCHNNX_INLINE int64_t row_of(int64_t output) const {
    return output < first_plain ? output : output - plain;
  }
  // The end of the outputs from this one on that are one copy, or one fill.
  TORCHNNX_INLINE int64_t end_of_alike(int64_t output) const {
    if (is_plain(output)) return first_plain + plain;
    return starts ? output + 1 : output < first_plain ? first_plain : outputs;
  }

 private:
  AxisMap(const SampledAxis& axis, Range copied, bool transposed)
      : inputs(axis.inputs),
        outputs(axis.outputs),
        first_plain(copied.count > 0 ? copied.first + axis.low : 0),
        plain(copied.count),
        plain_source(copied.first) {
    if (transposed) std::swap(inputs, outputs), std::swap(first_plain, plain_source);
    if (axis.mode == Sampling::constant) return;
    if (transposed)
      transpose(AxisMap(axis, copied, false));
    else
      list(axis);
  }

  int64_t output_of(int64_t row) const { return row < first_plain ? row : row + plain; }

  // Of the axis's own inputs. Each goes to one output as it is; in a transpose, to no other.
  static Range plain_inputs(const SampledAxis& axis, bool transposed) {
    if (!axis.is_padded()) return {0, 0};
    const int64_t high = axis.outputs - axis.inputs - axis.low, widest = std::max(axis.low, high);
    int64_t before = std::max<int64_t>(-axis.low, 0), after = std::max<int64_t>(-high, 0);
    if (transposed && axis.mode != Sampling::constant && widest > 0)
      before = after =
          std::max(before, after) + (axis.mode == Sampling::replicate ? 1 : widest + 1);
    return before + after < axis.inputs ? Range{before, axis.inputs - before - after} : Range{0, 0};
  }

  void allocate_taps(int64_t count) {
    sources = source_memory_.emplace(count).data();
    weights = weight_memory_.emplace(count).data();
  }

  void list(const SampledAxis& axis) {
    const AxisTaps<A> taps(axis);
    const int64_t rows = outputs - plain;
    const cpu::Scratch<typename AxisTaps<A>::Row> all(rows);
    starts = start_memory_.emplace(rows + 1).data();
    for (int64_t i = 0, tap = starts[0] = 0; i < rows; ++i) {
      all[i] = taps.row(output_of(i));
      starts[i + 1] = tap += all[i].end - all[i].first;
    }
    allocate_taps(starts[rows]);
    for (int64_t i = 0; i < rows; ++i) {
      const auto row = all[i];
      A total = 0;
      for (int64_t input = row.first, tap = starts[i]; input < row.end; ++input, ++tap)
        sources[tap] = input, total += weights[tap] = taps.weight(row, input);
      if (axis.is_antialiased() && total != 0)
        for (int64_t tap = starts[i]; tap < starts[i + 1]; ++tap) weights[tap] /= total;
    }
  }

  // A counting sort of the list, which keeps each row's taps in the order of their sources.
  void transpose(const AxisMap& forward) {
    const int64_t rows = outputs - plain, listed = inputs - plain, taps = forward.starts[listed];
    starts = start_memory_.emplace(rows + 2).data();
    std::fill_n(starts, rows + 2, 0);
    for (int64_t tap = 0; tap < taps; ++tap) ++starts[row_of(forward.sources[tap]) + 2];
    std::partial_sum(starts, starts + rows + 2, starts);
    allocate_taps(taps);
    for (int64_t i = 0; i < listed; ++i)
      for (int64_t tap = forward.starts[i]; tap < forward.starts[i + 1]; ++tap) {
        const int64_t place = starts[row_of(forward.sources[tap]) + 1]++;
        sources[place] = forward.output_of(i), weights[place] = forward.weights[tap];
      }
  }

  std::optional<cpu::Scratch<int64_t>> start_memory_, source_memory_;
  std::optional<cpu::Scratch<A>> weight_memory_;
};

}  // namespace torchnnx::TORCHNNX_ISA::resampling
