// The usual pointwise call: x, the multipliers and the result are whole, aligned packs in one
// order, and there is neither a bias nor a tensor of parameters. No operand then needs an address
// of its own.
#pragma once

#include "cuda/activation/evaluate.h"
#include "cuda/indexing.h"

namespace torchnnx::cuda {

template <class T>
class DenseOperands {
  using A = Accumulator<T>;
  static constexpr int N = kAccessBytes / sizeof(T);
  static constexpr int kPacks = 2;  // per thread, all loaded before any is used
  using Raw = Words<kAccessBytes>;

 public:
  explicit DenseOperands(const Pointwise& op)
      : x_(static_cast<const Raw*>(op.x.data)), result_(static_cast<T*>(op.result)) {
    const auto is_dense = [&](const Operand& operand) {
      return operand.stride[0] == 1 && is_aligned(operand.data, op.dtype, N);
    };
    bool fits = op.rank == 1 && op.size[0] % N == 0 && op.size[0] < kNarrowLimit && !op.bias.data &&
                !op.parameter.data && is_dense(op.x) && is_aligned(op.result, op.dtype, N);
    for (const Operand& multiplier : op.multipliers) {
      if (!multiplier.data) break;
      fits &= is_dense(multiplier);
      multipliers_[multiplier_count_++] = static_cast<const Raw*>(multiplier.data);
    }
    if (fits) packs_ = static_cast<int>(op.size[0] / N);
  }

  // Whether the call is of this kind.
  TORCHNNX_INLINE bool fit() const { return packs_ > 0; }
  Grid grid() const { return grid_for(ceil_div(packs_, kPacks)); }

  // `derive` takes a pack of x to the derivatives there. `masks` is as in maths::masked.
  template <class Derive>
  TORCHNNX_DEVICE void apply(Derive&& derive, bool masks) const {
    constexpr int kTile = kPacks * kBlock;
    TORCHNNX_NO_UNROLL
    for (int first = blockIdx.x * kTile + threadIdx.x; first < packs_; first += gridDim.x * kTile) {
      // A pack past the end is read from the thread's first instead, and is not written.
      Array<int, kPacks> at;
      TORCHNNX_UNROLL
      for (int p = 0; p < kPacks; ++p)
        at[p] = p == 0 || first + p * kBlock < packs_ ? first + p * kBlock : first;
      const Share x = read(x_, at);
      Share factors;
      if (multiplier_count_ > 0) factors = read(multipliers_[0], at);
      Values derivatives, products;
      TORCHNNX_UNROLL
      for (int p = 0; p < kPacks; ++p) products[p] = derivatives[p] = derive(values_of(x[p]));
      TORCHNNX_NO_UNROLL
      for (int next = 1; next <= multiplier_count_; ++next) {
        multiply(products, factors);
        if (next < multiplier_count_) factors = read(multipliers_[next], at);
      }
      if (masks) mask(products, derivatives);
      TORCHNNX_UNROLL
      for (int p = 0; p < kPacks; ++p)
        if (p == 0 || at[p] != first) store(result_ + at[p] * N, products[p]);
    }
  }

 private:
  using Share = Array<Raw, kPacks>;  // one thread's, of an operand
  using Values = Array<Pack<A, N>, kPacks>;

  TORCHNNX_DEVICE static Share read(const Raw* from, const Array<int, kPacks>& at) {
    Share share;
    TORCHNNX_UNROLL
    for (int p = 0; p < kPacks; ++p) share[p] = from[at[p]];
    return share;
  }
  TORCHNNX_DEVICE static Pack<A, N> values_of(const Raw& raw) {
    return convert<A>(bit_cast<Pack<T, N>>(raw));
  }
  TORCHNNX_DEVICE static void multiply(Values& products, const Share& factors) {
    TORCHNNX_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const Pack<A, N> factor = values_of(factors[p]);
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) products[p][i] *= factor[i];
    }
  }
  TORCHNNX_DEVICE static void mask(Values& products, const Values& derivatives) {
    TORCHNNX_UNROLL
    for (int i = 0; i < kPacks * N; ++i)
      if (derivatives[i / N][i % N] == 0) products[i / N][i % N] = 0;
  }

  const Raw* x_;
  const Raw* multipliers_[kMultipliers] = {};
  T* result_;
  int multiplier_count_ = 0, packs_ = 0;
};

template <class F, int kOrder, class T>
TORCHNNX_KERNEL void apply_definition(const TORCHNNX_GRID_CONSTANT DenseOperands<T> operands,
                                      Function<float> function) {
  operands.apply(
      [&](auto x) {
        TORCHNNX_UNROLL
        for (float& value : x.element)
          value = F::derivative(kOrder, value,
                                maths::Parameters<float>{function.first, function.second});
        return x;
      },
      F::kMasks && kOrder > 0);
}

// Choosing among the definitions would cost relu and leaky_relu several times their arithmetic, so
// their values and slopes have kernels of their own. Returns whether one of those took the call.
template <int kOrder, class T>
bool launch_own_kernel(const Context& context, const Activation& activation,
                       const DenseOperands<T>& operands) {
  if constexpr ((kOrder == 0 || kOrder == 1) && !std::is_same_v<T, double>) {
    const auto launched = [&](auto f) {
      if (activation.index != maths::index_of(f.kName)) return false;
      launch(context, apply_definition<decltype(f), kOrder, T>, operands.grid(), operands,
             Function<float>(activation));
      return true;
    };
    return operands.fit() && (launched(maths::Relu{}) || launched(maths::LeakyRelu{}));
  } else {
    return false;
  }
}

}  // namespace torchnnx::cuda
