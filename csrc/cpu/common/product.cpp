#include "cpu/common/product.h"

#include <algorithm>
#include <array>

namespace torchnnx::TORCHNNX_ISA {
namespace {

// Each row needs a pointer register.
constexpr int kMostRows = 9;

// The sums, the shorter side of the block and one operand of the longer side stay in registers.
constexpr int most_rows(int columns) {
  int rows = kMostRows;
  while (rows * columns + std::min(rows, columns) + 1 > kRegisters) --rows;
  return rows;
}

template <Form F, class A, int Rows, int Columns>
TORCHNNX_INLINE void add_term(Vec<A> (&sums)[Rows][Columns], const A* const (&rows)[Rows],
                              int64_t offset, const A* panel, int64_t column_step) {
  using V = Vec<A>;
  constexpr bool kScalarTable = F == Form::scalar_by_vector || F == Form::pairs,
                 kScalarPanel = F == Form::vector_by_scalar;
  if constexpr (Columns <= Rows || F == Form::depthwise) {
    V held[Columns];
    TORCHNNX_UNROLL
    for (int j = 0; j < Columns; ++j) held[j] = operand<kScalarPanel>(panel + j * column_step);
    TORCHNNX_UNROLL
    for (int i = 0; i < Rows; ++i) {
      V value = operand<kScalarTable>(rows[i] + offset);
      if constexpr (Columns > 1 && F != Form::depthwise) value = in_register(value);
      TORCHNNX_UNROLL
      for (int j = 0; j < Columns; ++j) {
        if constexpr (F == Form::depthwise) value = load(rows[i] + offset + j * kLanes<A>);
        sums[i][j] = multiply_add<F == Form::pairs>(value, held[j], sums[i][j]);
      }
    }
  } else {
    V held[Rows];
    TORCHNNX_UNROLL
    for (int i = 0; i < Rows; ++i) held[i] = in_register(operand<kScalarTable>(rows[i] + offset));
    TORCHNNX_UNROLL
    for (int j = 0; j < Columns; ++j) {
      const V value = in_register(operand<kScalarPanel>(panel + j * column_step));
      TORCHNNX_UNROLL
      for (int i = 0; i < Rows; ++i)
        sums[i][j] = multiply_add<F == Form::pairs>(held[i], value, sums[i][j]);
    }
  }
}

template <class A, Form F, int Rows, int Columns>
void multiply_blocks(const Product<A>& p, int64_t first_row, int64_t blocks) {
  using V = Vec<A>;
  constexpr bool kScalarPanel = F == Form::vector_by_scalar;
  constexpr int kColumnWidth = kScalarPanel ? 1 : kLanes<A>;
  const int64_t column_step = F == Form::vector_by_vector ? p.panel_column_step : kColumnWidth;
  const int64_t panel_step = p.panel_step;
  const int64_t* const depth_end = p.depth + p.depth_count;
  const bool is_short = F == Form::scalar_by_vector && p.short_chains;

  for (int64_t first = first_row; blocks > 0; --blocks, first += Rows) {
    if (p.lookahead) p.lookahead->step();
    const A* rows[Rows];
    TORCHNNX_UNROLL
    for (int i = 0; i < Rows; ++i) rows[i] = p.table + p.rows[first + i];
    const A *panel = p.panel, *start = p.start;
    const int64_t* depth = p.depth;
    do {
      V sums[Rows][Columns], earlier[Rows][Columns];
      const auto each = [](auto body) TORCHNNX_INLINED {
        TORCHNNX_UNROLL
        for (int i = 0; i < Rows; ++i) {
          TORCHNNX_UNROLL
          for (int j = 0; j < Columns; ++j) body(i, j);
        }
      };
      const int64_t* const sum_end =
          is_short ? depth + std::min<int64_t>(kShortSum, depth_end - depth) : depth_end;
      for (bool is_first = true;; is_first = false) {
        each([&](int i, int j) TORCHNNX_INLINED { sums[i][j] = V{}; });
        const int64_t* const end =
            is_short ? depth + std::min<int64_t>(kShortChain, sum_end - depth) : sum_end;
        // So large a block hides the loop's own steps, and is slow to compile four times.
        if constexpr (Rows * Columns >= 18) {
          for (; depth != end; ++depth, panel += panel_step)
            add_term<F>(sums, rows, *depth, panel, column_step);
        } else {
#pragma GCC unroll 4
          for (; depth != end; ++depth, panel += panel_step)
            add_term<F>(sums, rows, *depth, panel, column_step);
        }
        if (!is_first) each([&](int i, int j) TORCHNNX_INLINED { sums[i][j] += earlier[i][j]; });
        if (!is_short || depth == sum_end) break;
        each([&](int i, int j) TORCHNNX_INLINED { earlier[i][j] = sums[i][j]; });
        asm volatile("" : "+m"(earlier));  // in memory, and not in the chain's registers
      }

      const auto finish = [&](auto addend) TORCHNNX_INLINED {
        const int64_t step = kScalarPanel ? p.result_column_step : kLanes<A>;
        TORCHNNX_UNROLL
        for (int i = 0; i < Rows; ++i) {
          A* result = p.result + p.result_rows[first + i];
          asm volatile("" : "+r"(result));  // or every address is computed ahead, and spilled
          TORCHNNX_UNROLL
          for (int j = 0; j < Columns; ++j, result += step)
            store(result, sums[i][j] + addend(result, j));
        }
      };
      if (start)
        finish([&](const A*, int j) { return operand<kScalarPanel>(start + j * kColumnWidth); });
      else
        finish([](const A* result, int) { return load(result); });
      start = nullptr;
    } while (depth != depth_end);
  }
}

template <class A>
using Blocks = void (*)(const Product<A>&, int64_t, int64_t);
template <class A>
using BlocksByRows = std::array<Blocks<A>, kMostRows>;

template <class A, Form F, int Columns, int... Row>
constexpr BlocksByRows<A> by_rows(std::integer_sequence<int, Row...>) {
  return {multiply_blocks<A, F, Row + 1, Columns>...};
}

template <class A, Form F, int... Column>
constexpr std::array<BlocksByRows<A>, 4> by_columns(std::integer_sequence<int, Column...>) {
  return {by_rows<A, F, Column + 1>(std::make_integer_sequence<int, most_rows(Column + 1)>())...};
}

template <class A, Form F>
constexpr auto kBlocks = by_columns<A, F>(std::make_integer_sequence<int, most_columns(F)>());

}  // namespace

template <class A>
void multiply(Form form, const Product<A>& product) {
  constexpr Form kPairs = kHasPairs && sizeof(A) == 4 ? Form::pairs : Form::scalar_by_vector;
  static constexpr std::array<BlocksByRows<A>, 4> kByForm[] = {
      kBlocks<A, Form::scalar_by_vector>, kBlocks<A, Form::vector_by_scalar>,
      kBlocks<A, Form::vector_by_vector>, kBlocks<A, Form::depthwise>, kBlocks<A, kPairs>};
  static constexpr int64_t kRows[] = {most_rows(1), most_rows(2), most_rows(3), most_rows(4)};
  if (product.row_count <= 0) return;
  if (const int most = most_columns(form); product.columns > most) {
    Product<A> part = product;
    for (int done = 0; done < product.columns; done += most) {
      const int64_t lane = done * kLanes<A>;
      part.columns = std::min(most, product.columns - done);
      part.table = product.table + lane;
      part.panel = product.panel + lane;
      part.result = product.result + lane;
      part.start = product.start ? product.start + lane : nullptr;
      multiply(form, part);
    }
    return;
  }
  const BlocksByRows<A>& kernels = kByForm[static_cast<int>(form)][product.columns - 1];
  // Blocks of nearly equal height: a short last one would wait on the latency of its few sums.
  const int64_t blocks = ceil_div(product.row_count, kRows[product.columns - 1]);
  const int64_t height = product.row_count / blocks, taller = product.row_count % blocks;
  if (taller) kernels[height](product, 0, taller);
  kernels[height - 1](product, taller * (height + 1), blocks - taller);
}

template void multiply(Form, const Product<float>&);
template void multiply(Form, const Product<double>&);

}  // namespace torchnnx::TORCHNNX_ISA
