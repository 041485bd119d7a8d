// Sums over all axes but one: the gradients of biases and of activations' parameters.
#include "cuda/activation/activation.h"
#include "cuda/chunks.h"

namespace torchnnx::cuda {
namespace {

constexpr int kPack = 4;

// x is (outer, channels, inner) in packs of N, which lie across channels or along `inner`.
template <class T, class I, int N, bool kAcrossChannels>
TORCHNNX_KERNEL void sum_channels(Chunks chunks, const T* __restrict__ x, bool aligned, I channels,
                                  Divider<I> inner, Totals<T> totals) {
  using A = Accumulator<T>;
  constexpr int kSums = kAcrossChannels ? N : 1;
  chunks.for_each_job<I>([&](const Chunks::Job<I>& job) {
    Pack<A, N> lanes{};
    const auto add = [&](auto read) {
      for (I position = job.first; position < job.end; position += chunks.rows()) {
        I outer = position;
        const I i = kAcrossChannels ? 0 : inner.split_off(outer);
        const Pack<A, N> values =
            read(x + ((outer * channels + job.output) * inner.divisor() + i) * N);
        TORCHNNX_UNROLL
        for (int j = 0; j < N; ++j) lanes[j] += values[j];
      }
    };
    if (aligned)
      add([](const T* from) { return load<N>(from); });
    else
      add([](const T* from) { return load_unaligned<N>(from); });
    Array<A, kSums> sums{};
    TORCHNNX_UNROLL
    for (int j = 0; j < N; ++j) sums[j % kSums] += lanes[j];
    chunks.sum(job, sums, [&](I output, int j, A total) {
      totals.write(job.chunk, output * kSums + j, total);
    });
  });
}

template <class T, class I, int N, bool kAcrossChannels>
void run(const Context& context, const ChannelSum& op) {
  const int64_t channels = kAcrossChannels ? op.channels / N : op.channels;
  const int64_t inner = kAcrossChannels ? 1 : op.inner / N;
  const Chunks chunks(channels, 1, op.outer * inner, op.inner < kWarps);
  const Totals<T> totals(context, chunks, op.result, op.channels);
  launch(context, sum_channels<T, I, N, kAcrossChannels>,
         chunks.grid<Accumulator<T>, (kAcrossChannels ? N : 1)>(), chunks,
         static_cast<const T*>(op.x), is_aligned(op.x, op.dtype, N), static_cast<I>(channels),
         Divider<I>(inner), totals);
  totals.finish(context, op.dtype);
}

}  // namespace

void activation::channel_sum(const Context& context, const ChannelSum& op) {
  with_float_type(op.dtype, [&](auto element) {
    with_index_type(std::max(op.outer * op.inner, int64_t{1}) * op.channels, [&](auto index) {
      using T = decltype(element);
      using I = decltype(index);
      if (op.inner == 1 && op.channels % kPack == 0) return run<T, I, kPack, true>(context, op);
      if (op.inner % kPack == 0) return run<T, I, kPack, false>(context, op);
      run<T, I, 1, false>(context, op);
    });
  });
}

}  // namespace torchnnx::cuda
