#include "cpu/laplacian/kernels.h"

namespace torchnnx::TORCHNNX_ISA {

LaplacianKernels laplacian_kernels() {
  return {jets::activation, jets::activation_grad, jets::stack, jets::stack_grad};
}

}  // namespace torchnnx::TORCHNNX_ISA
