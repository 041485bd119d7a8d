// A jet's program. A thread takes one pack of elements through it, so each channel is read or
// written once, coalesced. The rows lie in shared memory where they fit, a column for each thread.
#include "core/jet.h"
#include "cuda/activation/evaluate.h"
#include "cuda/indexing.h"

namespace torchnnx::cuda {
namespace {

constexpr int kPieceTerms = 160;                // fit the 4 KiB of a kernel's parameters
constexpr int64_t kMostSpilledThreads = 32768;  // whose rows lie in global memory
constexpr int64_t kMostSpilledBytes = 256 << 20;
constexpr int kFewestPackedThreads = 2 * kWarp;  // in a block; wider rows leave room for fewer

struct Piece {
  JetTerm terms[kPieceTerms];
  int count;
};

TORCHNNX_KERNEL void upload_terms(TORCHNNX_GRID_CONSTANT const Piece piece, JetTerm* terms) {
  const int i = threadIdx.x;
  if (i < piece.count) terms[i] = piece.terms[i];
}

// As a kernel's parameters, the terms need no pinned memory, and a CUDA graph captures them.
const JetTerm* uploaded(const Context& context, const std::vector<JetTerm>& terms) {
  auto* const copy = static_cast<JetTerm*>(context.scratch(terms.size() * sizeof(JetTerm)));
  for (std::size_t first = 0; first < terms.size(); first += kPieceTerms) {
    Piece piece{};
    piece.count = static_cast<int>(std::min<std::size_t>(kPieceTerms, terms.size() - first));
    std::copy_n(terms.begin() + first, piece.count, piece.terms);
    launch(context, upload_terms, Grid{1}, piece, copy + first);
  }
  return copy;
}

// Out of line: one copy of the table serves every dtype.
template <class A>
TORCHNNX_OUTLINED void fill_derivatives(int index, A first, A second, int count, A* rows,
                                        int64_t pitch) {
  const A x = rows[kFirstOperandRow * pitch];
  with_definition(index, [&](auto f) {
    const maths::Parameters<A> p{first, second};
    TORCHNNX_UNROLL
    for (int n = 0; n < kJetDerivatives; ++n)
      if (n < 3 || n < count) rows[(1 + n) * pitch] = f.derivative(n, x, p);
  });
}

template <class A>
struct Program {
  const JetTerm* terms;
  int64_t term_count;
  int derivatives;
  Function<A> function;
  void* spilled_rows;
};

template <class T, int N>
TORCHNNX_KERNEL void run_program(Program<Accumulator<T>> program, JetOperands op) {
  using A = Accumulator<T>;
  using Row = Pack<A, N>;
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  const int64_t pitch = program.spilled_rows ? threads : int64_t{blockDim.x};
  Row* const rows = program.spilled_rows ? static_cast<Row*>(program.spilled_rows) + thread
                                         : shared_memory<Row>() + threadIdx.x;
  rows[0] = filled<N>(A{1});
  for (int64_t element = thread * N; element < op.elements; element += threads * N) {
    Row* row = rows + kFirstOperandRow * pitch;
    TORCHNNX_UNROLL
    for (int i = 0; i < kMostJetOperands; ++i)
      for (int64_t channel = 0; channel < op.operands[i].channels; ++channel, row += pitch)
        *row =
            load<N>(static_cast<const T*>(op.operands[i].data) + channel * op.elements + element);
    if (const Function<A>& f = program.function; program.derivatives > 0)
      for (int j = 0; j < N; ++j)
        fill_derivatives(f.index, f.first, f.second, program.derivatives,
                         reinterpret_cast<A*>(rows) + j, pitch * N);
    Row sum = filled<N>(A{});
    for (int64_t i = 0; i < program.term_count; ++i) {
      const JetTerm term = program.terms[i];
      Row left = rows[term.left * pitch], right = rows[term.right * pitch];
      TORCHNNX_UNROLL
      for (int j = 0; j < N; ++j) {
        left[j] *= static_cast<A>(term.weight);
        absorb(term.absorbs, left[j], right[j]);
        sum[j] = multiply_add(left[j], right[j], sum[j]);
      }
      if (term.target >= 0) rows[term.target * pitch] = sum, sum = filled<N>(A{});
    }
    TORCHNNX_UNROLL
    for (int i = 0; i < kMostJetResults; ++i)
      for (int64_t channel = 0; channel < op.results[i].channels; ++channel, row += pitch)
        store(static_cast<T*>(op.results[i].data) + channel * op.elements + element, *row);
  }
}

template <class T, int N>
void launch_program(const Context& context, const JetProgram& program, const JetOperands& op) {
  using A = Accumulator<T>;
  Program<A> on_device{uploaded(context, program.terms), static_cast<int64_t>(program.terms.size()),
                       program.derivatives, Function<A>(op.activation), nullptr};
  const std::size_t thread_bytes = program.rows * sizeof(Pack<A, N>);
  const int64_t warps = std::min<int64_t>(kMaxSharedBytes / thread_bytes, kBlock) / kWarp;
  Grid grid{0, warps > 0 ? static_cast<int>(warps * kWarp) : kBlock};
  grid.blocks = std::min(ceil_div<int64_t>(op.elements / N, grid.threads), kMaxBlocks);
  if (warps > 0) {
    grid.shared_bytes = grid.threads * thread_bytes;
  } else {
    const int64_t fitting = std::max<int64_t>(kMostSpilledBytes / (kBlock * thread_bytes), 1);
    grid.blocks = std::min({grid.blocks, kMostSpilledThreads / kBlock, fitting});
    on_device.spilled_rows = context.scratch(grid.blocks * kBlock * thread_bytes);
  }
  launch(context, run_program<T, N>, grid, on_device, op);
}

bool channels_start_on_packs(const JetOperands& op, int pack) {
  bool aligned = op.elements % pack == 0;
  for (const auto& operand : op.operands) aligned &= is_aligned(operand.data, op.dtype, pack);
  for (const auto& result : op.results) aligned &= is_aligned(result.data, op.dtype, pack);
  return aligned;
}

}  // namespace

void jet::jet_program(const Context& context, const JetProgram& program, const JetOperands& op) {
  with_float_type(op.dtype, [&](auto stored) {
    using T = decltype(stored);
    constexpr int kPack = kAccessBytes / sizeof(Accumulator<T>);
    const std::size_t packed_bytes =
        std::size_t{kFewestPackedThreads} * kAccessBytes * program.rows;
    if (packed_bytes <= kMaxSharedBytes && channels_start_on_packs(op, kPack))
      launch_program<T, kPack>(context, program, op);
    else
      launch_program<T, 1>(context, program, op);
  });
}

}  // namespace torchnnx::cuda
