// Python's entry to the forward Laplacian's kernels.
#pragma once

#include "bindings/activation.h"

namespace torchnnx::bindings {

inline void check_like_jet(const Call& call, const Tensor& tensor, const char* name,
                           const Tensor& jet) {
  call.check(tensor, name, jet.dtype);
  call.require(tensor.rank == jet.rank && std::equal(jet.sizes, jet.sizes + jet.rank, tensor.sizes),
               name, "must have the shape of the jet");
  require_contiguous(call, tensor, name);
}

inline JetActivation jet_activation_of(const Call& call, const Tensor& result, const Tensor& jet,
                                       const std::string& name, double first, double second,
                                       int64_t summed) {
  call.require_floating();
  call.require(jet.rank > 0 && jet.sizes[0] >= 2, "the jet", "must have at least two channels");
  const int64_t channels = jet.sizes[0];
  call.require(summed >= 0 && summed <= channels - 2, "summed", "is out of range");
  check_like_jet(call, jet, "the jet", jet);
  check_like_jet(call, result, "the result", jet);
  return {activation_named(call, name, first, second),
          jet.dtype,
          channels - 2,
          summed,
          jet.numel() / channels,
          jet.data,
          result.data};
}

template <class Kernel>
void jet_activation(const Tensor& result, const Tensor& jet, const std::string& name, double first,
                    double second, int64_t summed) {
  const Call call(Kernel::name(), jet);
  call.run(result, Kernel::function(),
           jet_activation_of(call, result, jet, name, first, second, summed));
}

template <class Kernel>
void jet_activation_grad(const Tensor& result, const Tensor& jet, const Tensor& cotangent,
                         const std::string& name, double first, double second, int64_t summed) {
  const Call call(Kernel::name(), jet);
  const auto op = jet_activation_of(call, result, jet, name, first, second, summed);
  check_like_jet(call, cotangent, "the cotangent", jet);
  call.run(result, Kernel::function(), op, cotangent.data);
}

}  // namespace torchnnx::bindings
