// The processor's limit, for the benchmark: multiply-adds that touch nothing but registers.
#include "core/convolution.h"
#include "cpu/common/product.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

constexpr int kSums = 12;  // enough to fill every unit through its latency

template <class A, bool kPairs>
void spin(const Context& context, int64_t products) {
  constexpr int64_t kTasks = 256, kProducts = kSums * kLanes<A> * (kPairs ? 2 : 1);
  cpu::parallel_for(context, kTasks, products / kLanes<A>, [&](int64_t begin, int64_t end) {
    volatile A unknown = 1;
    Vec<A> sums[kSums], factor = splat<Vec<A>>(unknown) / 2;
    TORCHNNX_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = splat<Vec<A>>(unknown);
    for (int64_t left = (end - begin) * (products / kTasks) / kProducts; left > 0; --left) {
      TORCHNNX_UNROLL
      for (int i = 0; i < kSums; ++i)
        sums[i] =
            kPairs ? multiply_add<true>(factor, factor, sums[i]) : fma(sums[i], factor, factor);
    }
    TORCHNNX_UNROLL
    for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
    for (int lane = 0; lane < kLanes<A>; ++lane) unknown = sums[0][lane];
  });
}

}  // namespace

void convolution::multiply_in_registers(const Context& context, DType dtype, int64_t products) {
  if (dtype == DType::float64) return spin<double, false>(context, products);
  if (dtype == DType::bfloat16 && context.has_bfloat16_products)
    return spin<float, kHasPairs>(context, products);
  spin<float, false>(context, products);
}

}  // namespace torchnnx::TORCHNNX_ISA
