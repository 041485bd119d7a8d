// Padding of many lines at a time. Each part of a line is set in all of them before the next part,
// so a short line costs no more than its elements.
#pragma once

#include "cpu/resampling/combine.h"

namespace torchnnx::TORCHNNX_ISA::resampling {

// Lines that are evenly spaced where they are read, and where they are written.
struct Lines {
  int64_t count, from_step, to_step;
};

// As `combine` in each line, for weights of 1.
template <class To, class From, class A>
void add_in_lines(To* to, const From* from, int64_t step, Taps<A> taps, int64_t run, Lines lines,
                  A fill) {
  const auto each_line = [&](auto body) TORCHNNX_INLINED {
    for (int64_t i = 0; i < lines.count; ++i) body(to + i * lines.to_step, i * lines.from_step);
  };
  const auto each_element = [&](auto value) TORCHNNX_INLINED {
    for (int64_t at = 0; at < run; ++at) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < lines.count; ++i)
        to[at + i * lines.to_step] = value(at + i * lines.from_step);
    }
  };
  const bool is_short = run < kLanes<A>;
  if (taps.count == 0) {
    const To value = To(fill);
    if (is_short) return each_element([&](int64_t) { return value; });
    return each_line([&](To* line, int64_t) { fill_run(line, run, fill); });
  }
  const From* const first = from + taps.sources[0] * step;
  if (taps.count == 1) {
    if (is_short) return each_element([&](int64_t at) { return converted<To>(first[at]); });
    return each_line([&](To* line, int64_t at) { copy_run(line, first + at, run); });
  }
  if (taps.count == 2 && is_short) {
    const From* const second = from + taps.sources[1] * step;
    return each_element([&](int64_t at) { return To(A(first[at]) + A(second[at])); });
  }
  each_line([&](To* line, int64_t at) { combine(line, from + at, 0, step, taps, run, fill); });
}

// Some outputs of a padded axis whose positions are runs. `from` begins at the start of a line.
template <class To, class From, class A>
void pad_lines(To* to, const From* from, const AxisMap<A>& map, Range outputs, int64_t run,
               Lines lines, A fill) {
  const int64_t end = outputs.first + outputs.count;
  for (int64_t output = outputs.first, count, source; output < end;
       output += count, to += count * run) {
    count = std::min(map.end_of_alike(output), end) - output;
    add_in_lines(to, from, run, Taps<A>::of(map, output, source), count * run, lines, fill);
  }
}

}  // namespace torchnnx::TORCHNNX_ISA::resampling
