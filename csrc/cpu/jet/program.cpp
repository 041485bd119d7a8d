// A jet's program on whole tensors.
#include "cpu/jet/interpreter.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::jet {
namespace {

// Calls body(a channel's elements from `first` on, its row) for each channel of the arrays.
template <class T, class A, std::size_t N, class Body>
TORCHNNX_INLINE A* for_each_channel(const JetArray (&arrays)[N], int64_t elements, int64_t first,
                                    A* row, Body body) {
  for (const JetArray& array : arrays)
    for (int64_t channel = 0; channel < array.channels; ++channel, row += kRowElements<A>) {
      T* const data = static_cast<T*>(array.data) + channel * elements + first;
      // The channels are more streams than the processor follows by itself.
      for (std::size_t byte = 0; byte < kRowElements<A> * sizeof(T); byte += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(data + 2 * kRowElements<A>) + byte, 0, 2);
      body(data, row);
    }
  return row;
}

template <class T, class A>
void run_row(const Interpreter<A>& interpreter, const JetOperands& op, int64_t first) {
  constexpr int64_t L = kLanes<A>;
  const int64_t count = std::min(kRowElements<A>, op.elements - first);
  const auto read = [&](const T* data, A* row) {
    if (count == kRowElements<A>)
      return for_each_row_vector([&](int j) { store(row + j * L, load(data + j * L)); });
    for (int64_t i = 0; i < kRowElements<A>; i += L)
      store(row + i, i < count ? load_first(data + i, std::min(L, count - i)) : Vec<A>{});
  };
  const auto write = [&](T* data, const A* row) {
    if (count == kRowElements<A>)
      return for_each_row_vector([&](int j) { store(data + j * L, load(row + j * L)); });
    for (int64_t i = 0; i < count; i += L)
      store_first(data + i, load(row + i), std::min(L, count - i));
  };
  A* const results = for_each_channel<T>(op.operands, op.elements, first, interpreter.row(0), read);
  interpreter.run();
  for_each_channel<T>(op.results, op.elements, first, results, write);
}

}  // namespace

void jet_program(const Context& context, const JetProgram& program, const JetOperands& op) {
  with_float_type(op.dtype, [&](auto stored) {
    using T = decltype(stored);
    using A = Accumulator<T>;
    const double cycles =
        op.elements *
        (16.0 * program.derivatives + 2.0 * program.terms.size() + 2.0 * program.rows) / kLanes<A>;
    const int64_t tasks = ceil_div(op.elements, kRowElements<A>);
    cpu::parallel(context, tasks, cycles, [&](cpu::TaskQueue& queue) {
      Interpreter<A> interpreter(program);
      interpreter.use(op.activation);
      queue.for_each([&](int64_t task) { run_row<T>(interpreter, op, task * kRowElements<A>); });
    });
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::jet
