// The runner's kernels are often far smaller than the cost of sharing out their tasks.
#pragma once

#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::runner {

// Calls body(begin, end) on ranges that together cover [0, tasks).
template <class Body>
TORCHNNX_INLINE void for_ranges(const Context& context, int64_t tasks, double cycles, Body&& body) {
  if (context.threads > 1 && cycles >= 2 * tuning::threads::kCyclesPerThread)
    cpu::parallel_for(context, tasks, cycles, body);
  else if (tasks > 0)
    body(0, tasks);
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
