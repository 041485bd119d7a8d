// An activation of a jet, and its gradient. A thread takes one pack of elements through every
// channel, so the sums over coordinates stay in its registers and every access is coalesced.
#include "core/laplacian.h"
#include "cuda/activation/evaluate.h"
#include "cuda/indexing.h"

namespace torchnnx::cuda {
namespace {

// Out of line: one copy of the table serves every dtype and pack size.
template <int kFirstOrder, class A>
TORCHNNX_OUTLINED Array<A, 3> three_derivatives(int index, A x, A first, A second) {
  Array<A, 3> result{};
  with_definition(index, [&](auto f) {
    const maths::Parameters<A> p{first, second};
    result = {{f.derivative(kFirstOrder, x, p), f.derivative(kFirstOrder + 1, x, p),
               f.derivative(kFirstOrder + 2, x, p)}};
  });
  return result;
}

// For each element of the pack.
template <int kFirstOrder, class A, int N>
TORCHNNX_DEVICE Array<Array<A, 3>, N> derivatives(const Activation& activation,
                                                  const Pack<A, N>& x) {
  const A first = static_cast<A>(activation.first), second = static_cast<A>(activation.second);
  Array<Array<A, 3>, N> result;
  TORCHNNX_UNROLL
  for (int j = 0; j < N; ++j)
    result[j] = three_derivatives<kFirstOrder>(activation.index, x[j], first, second);
  return result;
}

template <class T, int N>
TORCHNNX_KERNEL void activation_kernel(JetActivation op) {
  using A = Accumulator<T>;
  const T* jet = static_cast<const T*>(op.jet);
  T* result = static_cast<T*>(op.result);
  for (int64_t pack : GridStride<int64_t>(op.elements / N)) {
    int64_t at = pack * N;
    Pack<A, N> z = load<N>(jet + at), squares = filled<N>(A{});
    const auto f = derivatives<0>(op.activation, z);
    TORCHNNX_UNROLL
    for (int j = 0; j < N; ++j) z[j] = f[j][0];
    store(result + at, z);
    for (int64_t i = 0; i < op.coordinates; ++i) {
      z = load<N>(jet + (at += op.elements));
      TORCHNNX_UNROLL
      for (int j = 0; j < N; ++j) {
        if (i < op.summed) squares[j] = multiply_add(z[j], z[j], squares[j]);
        z[j] *= f[j][1];
      }
      store(result + at, z);
    }
    z = load<N>(jet + (at += op.elements));
    TORCHNNX_UNROLL
    for (int j = 0; j < N; ++j) z[j] = multiply_add(f[j][2], squares[j], f[j][1] * z[j]);
    store(result + at, z);
  }
}

template <class T, int N>
TORCHNNX_KERNEL void activation_grad_kernel(JetActivation op, const T* cotangent) {
  using A = Accumulator<T>;
  const T* jet = static_cast<const T*>(op.jet);
  T* result = static_cast<T*>(op.result);
  for (int64_t pack : GridStride<int64_t>(op.elements / N)) {
    const int64_t first = pack * N, last = first + (op.coordinates + 1) * op.elements;
    const auto f = derivatives<1>(op.activation, load<N>(jet + first));  // f', f'' and f'''
    const Pack<A, N> last_seed = load<N>(cotangent + last);
    Pack<A, N> products = load<N>(jet + last), squares = filled<N>(A{}), g;
    TORCHNNX_UNROLL
    for (int j = 0; j < N; ++j) {
      products[j] *= last_seed[j];
      g[j] = f[j][0] * last_seed[j];
    }
    store(result + last, g);
    for (int64_t i = 0, at = first + op.elements; i < op.coordinates; ++i, at += op.elements) {
      const Pack<A, N> z = load<N>(jet + at);
      g = load<N>(cotangent + at);
      TORCHNNX_UNROLL
      for (int j = 0; j < N; ++j) {
        products[j] = multiply_add(g[j], z[j], products[j]);
        g[j] *= f[j][0];
        if (i < op.summed) {
          squares[j] = multiply_add(z[j], z[j], squares[j]);
          g[j] = multiply_add(f[j][1] * last_seed[j], z[j] + z[j], g[j]);
        }
      }
      store(result + at, g);
    }
    g = load<N>(cotangent + first);
    TORCHNNX_UNROLL
    for (int j = 0; j < N; ++j) {
      const A linear = multiply_add(f[j][1], products[j], f[j][0] * g[j]);
      g[j] = multiply_add(f[j][2] * last_seed[j], squares[j], linear);
    }
    store(result + first, g);
  }
}

// Calls body(T{}, pack size): whole packs if every channel of every array starts on one.
template <class Body>
void with_packs(const JetActivation& op, const void* cotangent, Body&& body) {
  with_float_type(op.dtype, [&](auto stored) {
    constexpr int kPack = kAccessBytes / sizeof(Accumulator<decltype(stored)>);
    const auto aligned = [&](const void* data) { return is_aligned(data, op.dtype, kPack); };
    if (op.elements % kPack == 0 && aligned(op.jet) && aligned(op.result) && aligned(cotangent))
      body(stored, std::integral_constant<int, kPack>{});
    else
      body(stored, std::integral_constant<int, 1>{});
  });
}

}  // namespace

void laplacian::jet_activation(const Context& context, const JetActivation& op) {
  with_packs(op, nullptr, [&](auto stored, auto pack) {
    constexpr int N = decltype(pack)::value;
    launch(context, activation_kernel<decltype(stored), N>, grid_for(op.elements / N), op);
  });
}

void laplacian::jet_activation_grad(const Context& context, const JetActivation& op,
                                    const void* cotangent) {
  with_packs(op, cotangent, [&](auto stored, auto pack) {
    using T = decltype(stored);
    constexpr int N = decltype(pack)::value;
    launch(context, activation_grad_kernel<T, N>, grid_for(op.elements / N), op,
           static_cast<const T*>(cotangent));
  });
}

}  // namespace torchnnx::cuda
