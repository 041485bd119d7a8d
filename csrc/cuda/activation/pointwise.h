// An activation's derivative of one order, with its bias and multipliers, in one pass over memory.
#pragma once

#include "cuda/activation/activation.h"
#include "cuda/activation/dense.h"
#include "cuda/activation/evaluate.h"
#include "cuda/activation/sources.h"

namespace torchnnx::cuda {

// In place of a constant order: the kernel reads the orders from its arguments.
constexpr int kAnyOrder = -1, kByParameter = -2;

// A thread issues the loads of x and of the first multiplier for all its packs before it computes.
// That keeps 32 bytes of each in flight.
template <class T>
constexpr int kPacksPerThread = is_half_type<T> ? 4 : 2;

template <class A>
constexpr int kLanes = kAccessBytes / sizeof(A);

template <class A>
TORCHNNX_OUTLINED A derivative_of_any_order(int index, int order, A x, A first, A second) {
  with_definition(index,
                  [&](auto f) { x = f.derivative(order, x, maths::Parameters<A>{first, second}); });
  return x;
}

template <class A>
TORCHNNX_OUTLINED A derivative_by_parameter(int index, int parameter_order, int order, A x, A first,
                                            A second) {
  with_definition(index, [&](auto f) {
    if constexpr (decltype(f)::kLearns)
      x = f.by_parameter(parameter_order, order, x, maths::Parameters<A>{first, second});
  });
  return x;
}

template <int kOrder, class A, int N>
TORCHNNX_OUTLINED Pack<A, N> derivatives(int index, Pack<A, N> x, Pack<A, N> first, A second) {
  with_definition(index, [&](auto f) {
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i)
      x[i] = f.derivative(kOrder, x[i], maths::Parameters<A>{first[i], second});
  });
  return x;
}

// T is stored, and A is computed in.
template <class T, class A>
struct PointwiseArguments {
  static constexpr int N = kLanes<A>;

  Sources<T, N> sources;
  DenseOperands<T> dense;
  Function<A> function;
  int order, parameter_order;
  bool masks = false, result_packed;
  T* result;

  explicit PointwiseArguments(const Pointwise& op)
      : sources(op),
        dense(op),
        function(op.activation),
        order(op.order),
        parameter_order(op.parameter_order),
        result_packed(is_aligned(op.result, op.dtype, N)),
        result(static_cast<T*>(op.result)) {
    maths::with_definition(op.activation, [&](auto f) { masks = f.kMasks && order > 0; });
  }

  TORCHNNX_DEVICE Pack<A, N> values_of(int slot, int64_t at) const {
    return Sources<T, N>::template values<A>(sources.read(slot, at));
  }

  template <int kOrder>
  TORCHNNX_DEVICE Pack<A, N> derivative(Pack<A, N> z, int64_t at) const {
    if (sources.has(kBias)) {
      const Pack<A, N> shift = values_of(kBias, at);
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) z[i] += shift[i];
    }
    const Pack<A, N> first =
        sources.has(kParameter) ? values_of(kParameter, at) : filled<N>(function.first);
    if constexpr (kOrder >= 0) {
      return derivatives<kOrder>(function.index, z, first, function.second);
    } else {
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) {
        if constexpr (kOrder == kAnyOrder)
          z[i] = derivative_of_any_order(function.index, order, z[i], first[i], function.second);
        else
          z[i] = derivative_by_parameter(function.index, parameter_order, order, z[i], first[i],
                                         function.second);
      }
      return z;
    }
  }

  // For a dense call, whose packs of a half type hold two of A's.
  template <int kOrder, int kCount>
  TORCHNNX_DEVICE Pack<A, kCount> dense_derivative(const Pack<A, kCount>& x) const {
    auto packs = bit_cast<Array<Pack<A, N>, kCount / N>>(x);
    TORCHNNX_UNROLL
    for (Pack<A, N>& pack : packs.element)
      pack = derivatives<kOrder>(function.index, pack, filled<N>(function.first), function.second);
    return bit_cast<Pack<A, kCount>>(packs);
  }

  TORCHNNX_DEVICE void write(int64_t at, const Pack<A, N>& values) const {
    const Pack<Accumulator<T>, N> narrowed = convert<Accumulator<T>>(values);
    if (result_packed && at + N <= sources.count) return store(result + at, narrowed);
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i)
      if (at + i < sources.count) result[at + i] = static_cast<T>(narrowed[i]);
  }
};

template <class T, class A, int kOrder>
TORCHNNX_KERNEL_FOR(sizeof(A) == 4 ? 3 : 1)
void apply_pointwise(const TORCHNNX_GRID_CONSTANT PointwiseArguments<T, A> op) {
  constexpr int N = kLanes<A>, kPacks = kPacksPerThread<T>, kSpacing = kBlock * N;
  constexpr int64_t kTile = kPacks * kSpacing;
  if constexpr (kOrder >= 0) {
    if (op.dense.fit())
      return op.dense.apply([&](const auto& x) { return op.template dense_derivative<kOrder>(x); },
                            op.masks);
  }
  using From = Sources<T, N>;
  const From& sources = op.sources;
  for (int64_t begin = blockIdx.x * kTile + threadIdx.x * N; begin < sources.count;
       begin += gridDim.x * kTile) {
    typename From::Raw x[kPacks] = {}, cotangent[kPacks] = {};
    TORCHNNX_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int64_t at = begin + pack * kSpacing;
      if (at >= sources.count) continue;
      x[pack] = sources.read(kX, at);
      if (sources.has(kFirstMultiplier)) cotangent[pack] = sources.read(kFirstMultiplier, at);
    }
    TORCHNNX_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int64_t at = begin + pack * kSpacing;
      if (at >= sources.count) continue;
      const Pack<A, N> derivative =
          op.template derivative<kOrder>(From::template values<A>(x[pack]), at);
      Pack<A, N> product = derivative;
      const auto multiply = [&](const Pack<A, N>& factor) {
        TORCHNNX_UNROLL
        for (int i = 0; i < N; ++i) product[i] *= factor[i];
      };
      if (sources.has(kFirstMultiplier)) multiply(From::template values<A>(cotangent[pack]));
      TORCHNNX_NO_UNROLL
      for (int slot = kFirstMultiplier + 1; sources.has(slot); ++slot)
        multiply(op.values_of(slot, at));
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) product[i] = op.masks && derivative[i] == 0 ? 0 : product[i];
      op.write(at, product);
    }
  }
}

template <class T, class A, int kOrder>
void run_pointwise(const Context& context, const Pointwise& op) {
  const PointwiseArguments<T, A> arguments(op);
  const Grid grid = grid_for(ceil_div<int64_t>(op.numel(), kPacksPerThread<T> * kLanes<A>));
  if (launch_own_kernel<kOrder>(context, op.activation, arguments.dense)) return;
  launch(context, apply_pointwise<T, A, kOrder>, grid, arguments);
}

// Orders up to kFusedOrder, and derivatives with respect to the parameter.
template <class T>
void run_in_own_precision(const Context& context, const Pointwise& op) {
  using A = Accumulator<T>;
  if (op.parameter_order > 0) return run_pointwise<T, A, kByParameter>(context, op);
  maths::with_fused_order(
      op.order, [&](auto order) { run_pointwise<T, A, decltype(order)::value>(context, op); });
}

}  // namespace torchnnx::cuda
