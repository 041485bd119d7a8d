#include "cpu/activation/loops.h"

namespace torchnnx::TORCHNNX_ISA {

template class Activator<Half>;
template class Activator<BFloat16>;

}  // namespace torchnnx::TORCHNNX_ISA
