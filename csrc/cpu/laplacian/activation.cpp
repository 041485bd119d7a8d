// An activation of a jet, and its gradient. A block of elements goes through one channel after
// another: the channels lie far apart, often by a power of two, and would evict each other.
#include "core/laplacian.h"
#include "cpu/laplacian/derivatives.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::laplacian {
namespace {

// One vector of a block.
struct Whole {
  int64_t at;

  template <class T>
  TORCHNNX_INLINE auto get(const T* from) const {
    return load(from + at);
  }
  template <class T, class V>
  TORCHNNX_INLINE void put(T* to, V value) const {
    store(to + at, value);
  }
};

// The last one, if it is short.
struct Partial {
  int64_t at, count;

  template <class T>
  auto get(const T* from) const {
    return load_first(from + at, count);
  }
  template <class T, class V>
  void put(T* to, V value) const {
    store_first(to + at, value, count);
  }
};

// `count` elements of every channel, with three consecutive derivatives at their values.
template <class Stored>
struct Block {
  using T = Accumulator<Stored>;
  static constexpr int64_t kSize = kBlock<T>;

  int64_t begin, count;
  alignas(64) T derivatives[3][kSize], squares[kSize], products[kSize];

  template <class Body>
  TORCHNNX_INLINE void each(Body body) const {
    const int64_t end = count;
    int64_t at = 0;
    for (; at + kLanes<T> <= end; at += kLanes<T>) body(Whole{at});
    if (at < end) body(Partial{at, end - at});
  }

  // The derivatives wait on arithmetic and leave the memory idle, so it fetches what comes next.
  void open(const JetActivation& op, const void* cotangent, int64_t index,
            ThreeDerivatives<T> evaluate) {
    constexpr int64_t kLine = 64 / sizeof(Stored), kStep = 2 * kLine;
    begin = index * kSize;
    count = std::min(kSize, op.elements - begin);
    const Stored* value = channel(op, op.jet, 0);
    each([&](auto v) { store(squares + v.at, v.get(value)); });
    for (int64_t at = 0; at < count; at += kStep) {
      const int64_t end = std::min(count, at + kStep);
      for (int64_t i = 0; i < std::min(op.coordinates + 2, tuning::laplacian::kChannelsAhead); ++i)
        for (int64_t line = at; line < end; line += kLine) {
          __builtin_prefetch(channel(op, op.jet, i) + line + (i > 0 ? 0 : count), 0, 2);
          if (cotangent) __builtin_prefetch(channel(op, cotangent, i) + line, 0, 2);
          __builtin_prefetch(result(op, i) + line, 1, 2);
        }
      evaluate(op.activation, squares + at, derivatives[0] + at, end - at);
    }
    std::fill_n(squares, count, T{});
  }

  const Stored* channel(const JetActivation& op, const void* data, int64_t index) const {
    return static_cast<const Stored*>(data) + index * op.elements + begin;
  }
  Stored* result(const JetActivation& op, int64_t index) const {
    return static_cast<Stored*>(op.result) + index * op.elements + begin;
  }
};

// Calls body(block) on every block. The gradient, which has a cotangent, starts one order up.
template <class Body>
void for_each_block(const Context& context, const JetActivation& op, const void* cotangent,
                    Body body) {
  with_float_type(op.dtype, [&](auto stored) {
    using Work = Block<decltype(stored)>;
    const auto evaluate = three_derivatives<typename Work::T>(op.activation, cotangent ? 1 : 0);
    const double cycles = op.elements * (4 + 0.5 * op.coordinates);
    cpu::parallel(context, ceil_div(op.elements, Work::kSize), cycles, [&](cpu::TaskQueue& queue) {
      Work block;
      queue.for_each([&](int64_t index) {
        block.open(op, cotangent, index, evaluate);
        body(block);
      });
    });
  });
}

}  // namespace

void jet_activation(const Context& context, const JetActivation& op) {
  for_each_block(context, op, nullptr, [&](auto& block) {
    const auto *f0 = block.derivatives[0], *f1 = block.derivatives[1], *f2 = block.derivatives[2];
    auto* squares = block.squares;
    auto* value = block.result(op, 0);
    block.each([=](auto v) { v.put(value, v.get(f0)); });
    for (int64_t i = 1; i <= op.coordinates; ++i) {
      const auto* in = block.channel(op, op.jet, i);
      auto* out = block.result(op, i);
      const bool summed = i <= op.summed;
      block.each([=](auto v) {
        const auto z = v.get(in);
        v.put(out, v.get(f1) * z);
        if (summed) v.put(squares, fma(z, z, v.get(squares)));
      });
    }
    const auto* in = block.channel(op, op.jet, op.coordinates + 1);
    auto* out = block.result(op, op.coordinates + 1);
    block.each([=](auto v) { v.put(out, fma(v.get(f2), v.get(squares), v.get(f1) * v.get(in))); });
  });
}

void jet_activation_grad(const Context& context, const JetActivation& op, const void* cotangent) {
  for_each_block(context, op, cotangent, [&](auto& block) {
    const auto *f1 = block.derivatives[0], *f2 = block.derivatives[1], *f3 = block.derivatives[2];
    auto *squares = block.squares, *products = block.products;
    const int64_t last = op.coordinates + 1;
    const auto* laplacian = block.channel(op, op.jet, last);
    const auto* last_seed = block.channel(op, cotangent, last);
    auto* last_out = block.result(op, last);
    block.each([=](auto v) {
      const auto g = v.get(last_seed);
      v.put(last_out, v.get(f1) * g);
      v.put(products, v.get(laplacian) * g);
    });
    for (int64_t i = 1; i < last; ++i) {
      const auto *in = block.channel(op, op.jet, i), *seed = block.channel(op, cotangent, i);
      auto* out = block.result(op, i);
      const bool summed = i <= op.summed;
      block.each([=](auto v) {
        const auto z = v.get(in), g = v.get(seed), direct = v.get(f1) * g;
        v.put(products, fma(g, z, v.get(products)));
        if (summed) v.put(squares, fma(z, z, v.get(squares)));
        v.put(out, summed ? fma(v.get(f2) * v.get(last_seed), z + z, direct) : direct);
      });
    }
    const auto* seed = block.channel(op, cotangent, 0);
    auto* out = block.result(op, 0);
    block.each([=](auto v) {
      const auto linear = fma(v.get(f2), v.get(products), v.get(f1) * v.get(seed));
      v.put(out, fma(v.get(f3) * v.get(last_seed), v.get(squares), linear));
    });
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::laplacian
