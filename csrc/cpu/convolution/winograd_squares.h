// Winograd's transforms, and the 2x2 squares of positions that they work on.
#pragma once

#include "cpu/convolution/stage.h"
#include "cpu/convolution/winograd.h"
#include "cpu/simd.h"

namespace torchnnx::TORCHNNX_ISA::convolution::winograd {

// Along one axis, for R taps: R + 1 inputs and R weights become R + 1 factors each, and the R + 1
// products become 2 results.
template <int R, class V>
TORCHNNX_INLINE std::array<V, R + 1> input_factors(const std::array<V, R + 1>& d) {
  if constexpr (R == 2) return {d[0] - d[1], d[1], d[2] - d[1]};
  if constexpr (R == 3) return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]};
}
template <int R, class V>
TORCHNNX_INLINE std::array<V, R + 1> weight_factors(const std::array<V, R>& g) {
  if constexpr (R == 2) return {g[0], g[0] + g[1], g[1]};
  if constexpr (R == 3)
    return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
}
template <int R, class V>
TORCHNNX_INLINE std::array<V, 2> results(const std::array<V, R + 1>& m) {
  if constexpr (R == 2) return {m[0] + m[1], m[1] + m[2]};
  if constexpr (R == 3) return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]};
}

// The transposes of the last two, for the filter gradient.
template <int R, class V>
TORCHNNX_INLINE std::array<V, R + 1> cotangent_factors(const std::array<V, 2>& y) {
  if constexpr (R == 2) return {y[0], y[0] + y[1], y[1]};
  if constexpr (R == 3) return {y[0], y[0] + y[1], y[0] - y[1], y[1]};
}
template <int R, class V>
TORCHNNX_INLINE std::array<V, R> weight_gradients(const std::array<V, R + 1>& u) {
  if constexpr (R == 2) return {u[0] + u[1], u[1] + u[2]};
  if constexpr (R == 3) {
    const V mean = (u[1] + u[2]) * 0.5f;
    return {u[0] + mean, (u[1] - u[2]) * 0.5f, u[3] + mean};
  }
}

// Applies a transform of `In` values along the width and then the height.
template <int In, class Read, class Transform, class Write>
TORCHNNX_INLINE void transform_square(Read read, Transform transform, Write write) {
  using Line = std::array<decltype(read(0, 0)), In>;
  decltype(transform(Line{})) rows[In];
  constexpr int kOut = sizeof(rows[0]) / sizeof(rows[0][0]);
  Line line;
  TORCHNNX_UNROLL
  for (int h = 0; h < In; ++h) {
    TORCHNNX_UNROLL
    for (int w = 0; w < In; ++w) line[w] = read(h, w);
    rows[h] = transform(line);
  }
  TORCHNNX_UNROLL
  for (int w = 0; w < kOut; ++w) {
    TORCHNNX_UNROLL
    for (int h = 0; h < In; ++h) line[h] = rows[h][w];
    const auto column = transform(line);
    TORCHNNX_UNROLL
    for (int h = 0; h < kOut; ++h) write(h, w, column[h]);
  }
}

// Transforms the square of `In` x `In` pixels at `from`, for `channels` rounded up to whole
// vectors. The factors go to `to`, `factor_step` apart.
template <int In, int R, class A, class Transform>
TORCHNNX_INLINE void transform_pixels(const A* from, const Point& strides, int64_t channels,
                                      Transform transform, A* to, int64_t factor_step) {
  const int64_t down = strides[2], across = strides[3];
  for (const A* end = from + channels; from < end; from += kLanes<A>, to += kLanes<A>)
    transform_square<In>(
        [&](int h, int w) { return load(from + h * down + w * across); }, transform,
        [&](int h, int w, Vec<A> value) { store(to + (h * (R + 1) + w) * factor_step, value); });
}

// An R x R part of the kernel whose taps are as far apart as a square's positions. It acts as more
// input channels.
template <int R>
struct Patch {
  int64_t offset;  // of its first tap in the stage
  int64_t taps[R][R];
};

template <int R>
std::vector<Patch<R>> patches_of(const StageLayout& layout, const PerAxis& phase,
                                 const View& weight) {
  std::vector<Patch<R>> patches;
  for (const StagedTap& d : layout.taps(0, phase[0]))
    for (const Series& rows : layout.series(1, phase[1], R, spacing(layout.plan[1])))
      for (const Series& columns : layout.series(2, phase[2], R, spacing(layout.plan[2]))) {
        Patch<R>& patch = patches.emplace_back();
        patch.offset = combine(d, rows[0], columns[0], weight).offset;
        for (int h = 0; h < R; ++h)
          for (int w = 0; w < R; ++w)
            patch.taps[h][w] = combine(d, rows[h], columns[w], weight).index;
      }
  return patches;
}

// The plan with its positions rounded up to whole squares.
inline Plan padded(Plan plan) {
  for (int axis : {1, 2})
    plan[axis].result =
        round_up(plan[axis].positions(), 2 * spacing(plan[axis])) * plan[axis].phases;
  return plan;
}

// About so many squares to a tile.
inline Tiling tiling_of_squares(int64_t batch, const Plan& plan, int64_t squares) {
  return {batch, plan, 4 * squares, {1, 1, 2 * spacing(plan[1]), 2 * spacing(plan[2])}};
}

// From the strides of a position, those of a square's rows and columns.
inline Point within_square(const Plan& plan, const Point& strides) {
  return {0, 0, strides[2] * spacing(plan[1]), strides[3] * spacing(plan[2])};
}

inline void list_squares(std::vector<int64_t>& offsets, const Plan& plan, const Point& size,
                         const Point& strides) {
  const int64_t down = spacing(plan[1]), across = spacing(plan[2]);
  offsets.clear();
  for (int64_t n = 0; n < size[0]; ++n)
    for (int64_t d = 0; d < size[1]; ++d)
      append_offsets(offsets, n * strides[0] + d * strides[1],
                     {size[2] / (2 * down), down, size[3] / (2 * across), across},
                     {2 * down * strides[2], strides[2], 2 * across * strides[3], strides[3]});
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution::winograd
