// leaky_relu with a bit for each element, which its derivative then reads in place of the input.
#include "core/activation.h"
#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

constexpr int kLineBytes = kSignBlock / 8, kParts = kLineBytes / kVectorBytes;

// A block is a row of kLineBytes for each bit of a lane, so its signs fill one such row of words,
// whatever the vector width. The first row has the highest bit.
template <class T, bool Records>
TORCHNNX_INLINE void scale_block(T* result, const T* values, std::uint8_t* signs, double slope,
                                 bool streams) {
  using A = Accumulator<T>;
  using V = Vec<A>;
  using Words = Vec<std::make_unsigned_t<Lane<Mask<V>>>>;
  const V factor = splat<V>(slope);
  Words words[kParts] = {};
  if constexpr (!Records) memcpy(words, signs, kLineBytes);
  for (int row = 0; row < static_cast<int>(8 * sizeof(A)); ++row) {
    prefetch(values, tuning::activation::kBytesAhead);
    TORCHNNX_UNROLL
    for (int part = 0; part < kParts; ++part, values += kLanes<A>, result += kLanes<A>) {
      const V value = load(values);
      const Mask<V> positive = Records ? value > 0 : bit_cast<Mask<V>>(words[part]) < 0;
      words[part] += words[part];
      if constexpr (Records) words[part] -= bit_cast<Words>(positive);
      const V scaled = positive ? value : value * factor;
      if (streams)
        stream(result, scaled);
      else
        store(result, scaled);
    }
  }
  if constexpr (Records) memcpy(signs, words, kLineBytes);
}

template <class T, bool Records>
void scale_blocks(const Context& context, const SignedScale& op) {
  T* const result = static_cast<T*>(op.result);
  const T* const values = static_cast<const T*>(op.values);
  const int64_t whole = op.count / kSignBlock, done = whole * kSignBlock;
  const bool streams = worth_streaming(result, op.count * sizeof(T));
  cpu::parallel_for(context, whole, 0.5 * op.count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      scale_block<T, Records>(result + i * kSignBlock, values + i * kSignBlock,
                              op.signs + i * kLineBytes, op.slope, streams);
    if (streams) finish_streaming();
  });
  if (done == op.count) return;
  T rest[kSignBlock] = {};
  std::copy(values + done, values + op.count, rest);
  scale_block<T, Records>(rest, rest, op.signs + whole * kLineBytes, op.slope, false);
  std::copy_n(rest, op.count - done, result + done);
}

}  // namespace

void activation::signed_scale(const Context& context, const SignedScale& op) {
  with_float_type(op.dtype, [&](auto element) {
    using T = decltype(element);
    (op.records ? scale_blocks<T, true> : scale_blocks<T, false>)(context, op);
  });
}

}  // namespace torchnnx::TORCHNNX_ISA
