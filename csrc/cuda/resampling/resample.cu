// A thread gathers one pack of an output position, so the transpose needs no atomics either.
#include "core/resampling.h"
#include "cuda/indexing.h"
#include "cuda/pack.h"

namespace torchnnx::cuda {
namespace {

template <class I>
struct Positions {
  Divider<I> by_packs, by_outputs[kAxes];
  I count;
};

TORCHNNX_DEVICE int64_t within(int64_t index, int64_t last) {
  return index < 0 ? 0 : index < last ? index : last;
}

// The sum over the taps of `output` of weight * term(source). The host cannot see the indices.
template <class A, int N, class I, class Term>
TORCHNNX_DEVICE Pack<A, N> gather(const AxisMap& map, I output, A fill, Term term) {
  const bool is_plain = map.is_plain(output);
  I tap = 0, end = 1;
  if (!is_plain) {
    const int64_t* const start = map.starts + map.row_of(output);
    tap = within(start[0], map.taps), end = within(start[1], map.taps);
  }
  Pack<A, N> sums;
  TORCHNNX_UNROLL
  for (int i = 0; i < N; ++i) sums[i] = tap < end ? A(-0.0) : fill;
  TORCHNNX_NO_UNROLL
  for (; tap < end; ++tap) {
    const A weight = is_plain ? 1 : static_cast<const A*>(map.weights)[tap];
    const Pack<A, N> values = term(static_cast<I>(
        is_plain ? map.source_of_plain(output) : within(map.sources[tap], map.inputs - 1)));
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = multiply_add(values[i], weight, sums[i]);
  }
  return sums;
}

template <class T, int N, class I>
TORCHNNX_KERNEL void resample_packs(const TORCHNNX_GRID_CONSTANT Resampling op,
                                    Positions<I> positions) {
  using A = Accumulator<T>;
  const A fill = static_cast<A>(op.fill);
  const I height = op.axis[1].inputs, width = op.axis[2].inputs, inner = op.inner;
  for (const I item : GridStride<I>(positions.count)) {
    I outer = item;
    const I pack = positions.by_packs.split_off(outer),
            x = positions.by_outputs[2].split_off(outer);
    const I y = positions.by_outputs[1].split_off(outer),
            z = positions.by_outputs[0].split_off(outer);
    const T* const from = static_cast<const T*>(op.x) + pack * N;
    const Pack<A, N> sums = gather<A, N>(op.axis[0], z, fill, [&](I plane) {
      plane += outer * static_cast<I>(op.axis[0].inputs);
      return gather<A, N>(op.axis[1], y, fill, [&](I line) {
        line += plane * height;
        return gather<A, N>(op.axis[2], x, fill, [&](I column) {
          return load<N>(from + (line * width + column) * inner);
        });
      });
    });
    store(static_cast<T*>(op.result) + item * N, sums);
  }
}

template <class T, int N, class I>
void run(const Context& context, const Resampling& op, int64_t outputs) {
  Positions<I> positions{Divider<I>(op.inner / N), {}, static_cast<I>(outputs / N)};
  for (int i = 0; i < kAxes; ++i) positions.by_outputs[i] = Divider<I>(op.axis[i].outputs);
  launch(context, resample_packs<T, N, I>, grid_for(positions.count), op, positions);
}

}  // namespace

void resampling::resample(const Context& context, const Resampling& op) {
  int64_t inputs = op.outer * op.inner, outputs = inputs, taps = 0;
  for (const AxisMap& map : op.axis) inputs *= map.inputs, outputs *= map.outputs, taps += map.taps;
  with_float_type(op.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = kAccessBytes / sizeof(T);
    if (std::max({inputs, outputs, taps}) >= kNarrowLimit)
      return run<T, 1, int64_t>(context, op, outputs);
    const bool packs =
        op.inner % N == 0 && is_aligned(op.x, op.dtype, N) && is_aligned(op.result, op.dtype, N);
    packs ? run<T, N, int>(context, op, outputs) : run<T, 1, int>(context, op, outputs);
  });
}

}  // namespace torchnnx::cuda
