#include "cpu/pooling/plan.h"

#include <algorithm>
#include <numeric>

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

void add_forward_runs(const WindowAxis& axis, AxisPlan& plan) {
  const Span inputs = plan.span[kInput], outputs = plan.span[kOutput];
  const int64_t whole_end = floor_div(axis.input + axis.low - axis.extent(), axis.stride) + 1;
  for (int64_t o = outputs.begin, count; o < outputs.end; o += count) {
    const TapRange taps = taps_within(axis, o, 0, axis.input);
    count = taps.count() == axis.kernel ? std::min(whole_end, outputs.end) - o : 1;
    const int64_t source = taps.count() > 0 ? axis.source(o, taps.begin) - inputs.begin : 0;
    Run* const last = plan.runs.empty() ? nullptr : &plan.runs.back();
    if (last && last->first_tap == taps.begin && last->taps == taps.count())
      last->count += count;  // along the border of a dilated window
    else
      plan.runs.push_back({o - outputs.begin, count, source, taps.begin, taps.count()});
  }
}

// The lowest tap with which some window, inside the output or not, reads input i; or `kernel`.
int64_t lowest_tap(const WindowAxis& axis, int64_t i, int64_t tap_period) {
  const int64_t phase = (i + axis.low) % axis.stride;
  if (axis.dilation == 1) return std::min(phase, axis.kernel);
  for (int64_t tap = 0; tap < std::min(tap_period, axis.kernel); ++tap)
    if (tap * axis.dilation % axis.stride == phase) return tap;
  return axis.kernel;
}

// Inputs one stride apart are read by the same taps, so each phase has its own runs.
void add_transposed_runs(const WindowAxis& axis, AxisPlan& plan) {
  const Span inputs = plan.span[kInput], outputs = plan.span[kOutput];
  const int64_t tap_period = -plan.number_step, output_period = plan.tap_source_step;
  for (int64_t phase = 0; phase < std::min(axis.stride, inputs.size()); ++phase) {
    const int64_t targets = ceil_div(inputs.size() - phase, axis.stride);
    const int64_t tap = lowest_tap(axis, inputs.begin + phase, tap_period);
    if (tap == axis.kernel) {
      plan.runs.push_back({phase, targets, 0, 0, 0});
      continue;
    }
    const int64_t all = ceil_div(axis.kernel - tap, tap_period);
    const int64_t first = (inputs.begin + phase + axis.low - tap * axis.dilation) / axis.stride;
    for (int64_t done = 0, count; done < targets; done += count) {
      // Term j pairs output `highest - j * output_period` with tap `tap + j * tap_period`.
      const int64_t highest = first + done;
      const int64_t begin =
          std::max<int64_t>(0, ceil_div(highest - axis.output + 1, output_period));
      const int64_t last = std::min(all - 1, floor_div(highest, output_period));
      const int64_t taps = std::max<int64_t>(0, last + 1 - begin);
      count = taps == all ? std::min(targets - done, axis.output - highest) : 1;
      Run run{phase + done * axis.stride, count, 0, 0, taps};
      if (taps > 0) {
        run.source = highest - last * output_period - outputs.begin;
        run.first_tap = tap + last * tap_period;
      }
      Run* const before = done > 0 ? &plan.runs.back() : nullptr;
      if (before && before->first_tap == run.first_tap && before->taps == taps)
        before->count += count;
      else
        plan.runs.push_back(run);
    }
  }
}

// Where windows are few and long, neighbouring inputs that lie in the same ones make fewer runs.
void add_spread_runs(const WindowAxis& axis, AxisPlan& plan) {
  const Span inputs = plan.span[kInput], outputs = plan.span[kOutput];
  for (int64_t i = inputs.begin, next; i < inputs.end; i = next) {
    const int64_t first =
        std::max<int64_t>(0, floor_div(i + axis.low - axis.kernel, axis.stride) + 1);
    const int64_t end = std::min(axis.output, (i + axis.low) / axis.stride + 1);
    next = inputs.end;
    if (first < end) next = std::min(next, axis.source(first, axis.kernel));
    if (end < axis.output) next = std::min(next, axis.source(end, 0));
    const int64_t taps = std::max<int64_t>(0, end - first);
    plan.runs.push_back(
        {i - inputs.begin, next - i, taps > 0 ? first - outputs.begin : 0, 0, taps});
  }
}

}  // namespace

void AxisPlan::set(const WindowAxis& axis, Span outputs, Direction direction) {
  const bool forward = direction == Direction::forward;
  const auto clipped = [&](int64_t i) { return std::clamp<int64_t>(i, 0, axis.input); };
  const int64_t end =
      forward ? axis.source(outputs.end - 1, 0) + axis.extent() : axis.source(outputs.end, 0);
  span[kInput] = {clipped(axis.source(outputs.begin, 0)),
                  outputs.end == axis.output ? axis.input : clipped(end)};
  span[kOutput] = outputs;
  runs.clear();
  if (forward) {
    target_step = number_step = 1;
    source_step = axis.stride;
    tap_source_step = axis.dilation;
    return add_forward_runs(axis, *this);
  }
  span[kOutput].begin = std::max<int64_t>(0, outputs.begin - overlapping_outputs(axis));
  const bool are_few = std::max(axis.stride, axis.kernel / 2) > span[kOutput].size();
  if (direction == Direction::spread && axis.dilation == 1 && are_few) {
    target_step = tap_source_step = 1;
    source_step = number_step = 0;
    return add_spread_runs(axis, *this);
  }
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  target_step = axis.stride;
  source_step = 1;
  tap_source_step = axis.dilation / common;
  number_step = -axis.stride / common;
  add_transposed_runs(axis, *this);
}

void AxisPlan::set_identity(int64_t size) {
  span[kInput] = span[kOutput] = {0, size};
  runs.assign(1, {0, size, 0, 0, 1});
  target_step = source_step = tap_source_step = number_step = 1;
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
