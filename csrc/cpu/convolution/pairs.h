// Native bfloat16 products. One instruction multiplies two pairs of numbers and adds both products
// to a float32 sum. So two terms of a sum are put into one word, and from there on such a tensor is
// staged, packed and transposed as a float32 one with half as many terms.
#pragma once

#include <optional>

#include "core/convolution.h"
#include "cpu/scratch.h"

namespace torchnnx::TORCHNNX_ISA::convolution {

// Whether a layer's sums take their terms in pairs. It does not depend on the batch.
bool multiplies_pairs(const Context& context, const Convolution& convolution, const View& weight);

// A result that is narrower than the operand says that the operand's words are pairs.
inline bool holds_pairs(const View& operand, const View& result) {
  return operand.dtype != result.dtype;
}

// A bfloat16 tensor with its neighbours along `axis` in one word. An odd last one gets a zero.
// Where they are neighbours in memory too, nothing is copied.
class Pairs {
 public:
  Pairs(const Context& context, const View& tensor, int axis);
  operator const View&() const { return words_; }

 private:
  View words_;
  std::optional<cpu::Scratch<std::uint32_t>> storage_;
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution
