#include "cpu/convolution/sliding.h"

#include "cpu/convolution/run.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

// Each height is compiled for each length of a run, so float64 gets just enough to hide latency.
template <class A>
constexpr int kMostHeight = sizeof(A) == 8    ? 8
                            : kRegisters > 16 ? 16
                                              : 10;

template <class A, bool ScalarPanel, int Height>
__attribute__((noinline)) void slide_block(const Product<A>& p, const Slide& slide, int64_t top) {
  const int64_t table_step = slide.table_step, panel_step = p.panel_step;
  const int64_t* const depth_end = p.depth + p.depth_count;
  for (int64_t row = 0; row < p.row_count; ++row)
    for (int64_t lane = 0; lane < p.columns * kLanes<A>; lane += kLanes<A>) {
      const A* const table = p.table + p.rows[row] + top * table_step + lane;
      const A* panel = p.panel + lane;
      Vec<A> sums[Height];
      TORCHNNX_UNROLL
      for (int i = 0; i < Height; ++i) sums[i] = Vec<A>{};
      const std::uint8_t* run = slide.runs;
      for (const int64_t* depth = p.depth; depth != depth_end; ++run) {
        if (p.lookahead) p.lookahead->step();
        const A* const first = table + *depth;
        with_constant<kLongestRun>(*run, [&](auto length) TORCHNNX_INLINED {
          add_run<length, ScalarPanel>(sums, Rows<A>{first, table_step}, panel, panel_step);
        });
        depth += *run;
        panel += *run * panel_step;
      }
      const int64_t step = slide.result_step;
      A* result = p.result + p.result_rows[row] + top * step + lane;
      if (p.start) {
        const Vec<A> start = operand<ScalarPanel>(p.start + lane);
        TORCHNNX_UNROLL
        for (int i = 0; i < Height; ++i, result += step) store(result, sums[i] + start);
      } else {
        TORCHNNX_UNROLL
        for (int i = 0; i < Height; ++i, result += step) store(result, sums[i] + load(result));
      }
    }
}

template <class A, int Height>
__attribute__((noinline)) void sum_block(const Product<A>& p, const Slide& slide,
                                         const int64_t* panel_tops, int64_t top) {
  const int64_t table_step = slide.table_step, panel_step = p.panel_step;
  for (int64_t term = 0; term < p.depth_count; ++term)
    for (int64_t lane = 0; lane < p.columns * kLanes<A>; lane += kLanes<A>) {
      const A* const table = p.table + p.depth[term] + top * table_step + lane;
      Rows<A> panel_rows{p.panel + panel_tops[term] + top * panel_step + lane, panel_step};
      Vec<A> panel[Height];
      TORCHNNX_UNROLL
      for (int i = 0; i < Height; ++i) panel[i] = panel_rows(i);
      const std::uint8_t* run = slide.runs;
      for (int64_t row = 0; row < p.row_count; row += *run++) {
        if (p.lookahead) p.lookahead->step();
        with_constant<kLongestRun>(*run, [&](auto length) TORCHNNX_INLINED {
          sum_run<length>(panel, Rows<A>{table + p.rows[row], table_step}, p.result + lane,
                          p.result_rows + row);
        });
      }
    }
}

}  // namespace

template <class A>
void multiply_sliding(Form form, const Product<A>& product, const Slide& slide) {
  if (product.row_count <= 0) return;
  for_each_block<kMostHeight<A>>(slide.height, [&](auto height, int64_t top) {
    if (form == Form::vector_by_scalar) return slide_block<A, true, height>(product, slide, top);
    slide_block<A, false, height>(product, slide, top);
  });
}

template <class A>
void sum_sliding(const Product<A>& product, const Slide& slide, const int64_t* panel_tops) {
  for_each_block<kMostHeight<A>>(slide.height, [&](auto height, int64_t top) {
    sum_block<A, height>(product, slide, panel_tops, top);
  });
}

template void sum_sliding(const Product<float>&, const Slide&, const int64_t*);
template void sum_sliding(const Product<double>&, const Slide&, const int64_t*);
template void multiply_sliding(Form, const Product<float>&, const Slide&);
template void multiply_sliding(Form, const Product<double>&, const Slide&);

}  // namespace torchnnx::TORCHNNX_ISA::convolution
