#include "cuda/convolution/depthwise.h"
#include "cuda/convolution/filtering.h"

namespace torchnnx::cuda {

void filter_over_outputs(const Context& context, const Filtering& call) {
  if (filter_depthwise(context, call)) return;
  with_float_type(call.result.dtype, [&](auto element) {
    run_filtering<OutputWalks, decltype(element)>(context, call);
  });
}

}  // namespace torchnnx::cuda
