#include "cuda/activation/activation.h"

namespace torchnnx::cuda {

void activation::activation(const Context& context, const Pointwise& op) {
  const bool is_high_order = op.order > kFusedOrder && op.parameter_order == 0;
  (op.dtype == DType::float64 || is_high_order ? pointwise_double : pointwise_single)(context, op);
}

}  // namespace torchnnx::cuda
