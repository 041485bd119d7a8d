#include "cpu/common/thin.h"

#include <numeric>

#include "cpu/common/blocks.h"
#include "cpu/common/copy.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

using namespace tuning::thin;

template <class A>
void read(const Matrix& from, Range rows, Range columns, int64_t pitch, A* to) {
  read_box(from.tensor, from.at(rows.first, columns.first), to,
           {Span{columns.count, from.column_stride, 1}, Span{rows.count, from.row_stride, pitch}});
}

template <class A>
void write(const Matrix& to, Range rows, Range columns, int64_t pitch, const A* from) {
  write_box(to.tensor, to.at(rows.first, columns.first), from,
            {Span{columns.count, to.column_stride, 1}, Span{rows.count, to.row_stride, pitch}});
}

// Each of `rows` becomes the bias.
template <class A>
void begin_with(const View& bias, int64_t rows, Range columns, int64_t pitch, A* to) {
  std::fill_n(to, rows * pitch, A{});
  if (bias.data) read(Matrix{bias, rows, 0, 0, bias.stride[1]}, {0, rows}, columns, pitch, to);
}

// to = base + (sum + the Terms weighted rows), where a null `sum` or `base` is left out.
template <int Terms, class A>
void add_rows(const A* weights, const A* rows, int64_t row_stride, const A* sum, const A* base,
              A* to, int64_t count) {
  Vec<A> held[Terms];
  for (int k = 0; k < Terms; ++k) held[k] = splat<Vec<A>>(weights[k]);
  for (int64_t j = 0; j < count; j += kLanes<A>) {
    Vec<A> value = sum ? load(sum + j) : Vec<A>{};
    TORCHNNX_UNROLL
    for (int k = 0; k < Terms; ++k) value = fma(held[k], load(rows + k * row_stride + j), value);
    store(to + j, base ? load(base + j) + value : value);
  }
}

// Few rows or few terms: each row of the result is a weighted sum of the rows of `right`.
template <class A>
void combine_rows(const Context& context, const Matrix& left, const Matrix& right, const View& bias,
                  int64_t chain, const Matrix& result) {
  constexpr int64_t L = kLanes<A>;
  const int64_t width = round_up(even_part(result.columns, kColumns, L), L), depth = left.columns;
  const int64_t height = std::min(result.rows, std::max(kMostShort, kColumns / width));
  const int64_t tasks = ceil_div(result.columns, width) * ceil_div(result.rows, height);
  const double cycles = 2.0 * result.rows * result.columns * (depth + 1) / L;
  cpu::parallel(context, tasks, cycles, [&](cpu::TaskQueue& queue) {
    const cpu::Scratch<A> start(width), totals(height * width), sums(height * width),
        staged(kMostShort * width), weights(height * chain);
    std::fill_n(staged.data(), kMostShort * width, A{});
    queue.for_each([&](int64_t task) {
      const Range columns = take_block(task, result.columns, width),
                  rows = take_block(task, result.rows, height);
      const bool is_whole = size_of(result.tensor.dtype) == sizeof(A) && columns.count % L == 0;
      const bool writes_in_place = is_whole && result.column_stride == 1;
      A* const to = writes_in_place ? result.tensor.as<A>() + result.at(rows.first, columns.first)
                                    : totals.data();
      const int64_t to_stride = writes_in_place ? result.row_stride : width;
      begin_with(bias, 1, columns, width, start.data());
      for (int64_t first = 0; first < depth; first += chain) {
        const int64_t count = std::min(chain, depth - first);
        read(left, rows, {first, count}, chain, weights.data());
        for_each_block<kMostShort>(count, [&](auto terms, int64_t k) {
          if (!is_whole) read(right, {first + k, terms}, columns, width, staged.data());
          const A* const from =
              is_whole ? right.tensor.as<A>() + right.at(first + k, columns.first) : staged.data();
          const bool ends_chain = k + terms == count;
          for (int64_t row = 0; row < rows.count; ++row) {
            A *const sum = &sums[row * width], *const total = to + row * to_stride;
            const A* const base = first == 0 ? start.data() : total;
            add_rows<decltype(terms)::value, A>(&weights[row * chain + k], from,
                                                is_whole ? right.row_stride : width,
                                                k > 0 ? sum : nullptr, ends_chain ? base : nullptr,
                                                ends_chain ? total : sum, columns.count);
          }
        });
      }
      if (!writes_in_place) write(result, rows, columns, width, to);
    });
  });
}

// Few columns and long sums: the lanes are neighbouring chains.
template <class A>
void multiply_chains(const Context& context, const Matrix& left, const Matrix& right,
                     const View& bias, int64_t chain, const Matrix& result) {
  constexpr int64_t L = kLanes<A>, kChains = 2 * L;
  const int64_t depth = left.columns, columns = result.columns, block = kChains * chain;
  const int64_t chains = ceil_div(depth, chain), pitch = round_up(chains, kChains);
  const cpu::Scratch<A> sums(result.rows * columns * pitch);
  // From term `first` of one row on, as [term of the chain][chain].
  const auto stage = [&](const Matrix& from, int64_t row, int64_t first, A* to) {
    const int64_t count = std::min(block, depth - first), whole = count / chain;
    const int64_t step = from.column_stride;
    if (count < block) std::fill_n(to, block, A{});
    if (whole > 0)
      read_box(from.tensor, from.at(row, first), to,
               {Span{chain, step, kChains}, Span{whole, chain * step, 1}});
    if (count > whole * chain)
      read_box(from.tensor, from.at(row, first + whole * chain), to + whole,
               {Span{count - whole * chain, step, kChains}});
  };
  const int64_t tasks = pitch / kChains * ceil_div(result.rows, kChainRows);
  cpu::parallel(context, tasks, 1.0 * result.rows * depth, [&](cpu::TaskQueue& queue) {
    const cpu::Scratch<A> a(block), b(columns * block);
    queue.for_each([&](int64_t task) {
      const Range rows = take_block(task, result.rows, kChainRows);
      for (int64_t j = 0; j < columns; ++j)
        stage(right.transposed(), j, task * block, &b[j * block]);
      for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
        stage(left, row, task * block, a.data());
        for (int64_t j = 0; j < columns; ++j) {
          Vec<A> low{}, high{};
          for (int64_t k = 0; k < block; k += kChains) {
            low = fma(load(&a[k]), load(&b[j * block + k]), low);
            high = fma(load(&a[k + L]), load(&b[j * block + k + L]), high);
          }
          A* const to = &sums[(row * columns + j) * pitch + task * kChains];
          store(to, low);
          store(to + L, high);
        }
      }
    });
  });
  const cpu::Scratch<A> totals(result.rows * columns);
  begin_with(bias, result.rows, {0, columns}, columns, totals.data());
  for (int64_t i = 0; i < result.rows * columns; ++i)
    totals[i] = std::accumulate(&sums[i * pitch], &sums[i * pitch] + chains, totals[i]);
  write(result, {0, result.rows}, {0, columns}, columns, totals.data());
}

}  // namespace

template <class A>
bool multiply_thin(const Context& context, const Matrix& left, const Matrix& right,
                   const View& bias, int64_t chain, const Matrix& result) {
  const int64_t depth = left.columns;
  if (depth >= kLeastDepth && result.columns <= kFewColumns && left.column_stride == 1)
    return multiply_chains<A>(context, left, right, bias, chain, result), true;
  const bool has_rows = result.columns >= kLeastColumns && right.column_stride == 1;
  if (depth > 0 && has_rows && std::min(depth, result.rows) <= kMostShort)
    return combine_rows<A>(context, left, right, bias, chain, result), true;
  return false;
}

template bool multiply_thin<float>(const Context&, const Matrix&, const Matrix&, const View&,
                                   int64_t, const Matrix&);
template bool multiply_thin<double>(const Context&, const Matrix&, const Matrix&, const View&,
                                    int64_t, const Matrix&);

}  // namespace torchnnx::TORCHNNX_ISA
