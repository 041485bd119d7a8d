// The loop nest that every pooling kernel shares: each target vector of a tile, with its taps.
#pragma once

#include "cpu/pooling/group.h"
#include "cpu/pooling/tile.h"

namespace torchnnx::TORCHNNX_ISA::pooling {

struct Loop {
  int64_t count, source_step, target_step;
};

// Target vectors that have the same taps.
struct Cell {
  int64_t source, target;
  Loop loops[kAxes + 1];  // outermost first
  Taps taps;
  Lookahead* lookahead;  // null if there is nothing to fetch
  const void* rows;      // the source, if each tap is to fetch ahead along its row
};

template <class A, int N, int Step>
TORCHNNX_INLINE void fetch_along_rows(const A* rows, const Group<N, Step>& group) {
  constexpr int kToALine = Step ? cpu::kCacheLine / kVectorBytes : 1;
  for (const Tap& tap : group.taps) {
    TORCHNNX_UNROLL
    for (int i = 0; i < N; i += kToALine)
      prefetch(rows + group.source(i, tap).offset, tuning::pooling::kBytesAhead);
  }
}

using Visit = void (*)(const void* rule, Cell&);
// `spaced` gets the cells whose lanes lie apart, or are fewer than a vector's.
void for_each_cell(Tile& tile, const Pass& pass, Visit adjacent, Visit spaced, const void* rule);

template <class A, int N, int Step, class Rule>
__attribute__((noinline)) void visit_groups(const Rule& shared_rule, const Cell& shared_cell) {
  // Copies, which a store of bytes cannot be suspected of changing.
  const Rule rule = shared_rule;
  const Cell cell = shared_cell;
  const Loop a = cell.loops[0], b = cell.loops[1], c = cell.loops[2], line = cell.loops[3];
  const int64_t source_step = Step ? Step : line.source_step,
                target_step = Step ? Step : line.target_step;
  for (int64_t i = 0; i < a.count; ++i)
    for (int64_t j = 0; j < b.count; ++j)
      for (int64_t k = 0; k < c.count; ++k) {
        int64_t source = cell.source + i * a.source_step + j * b.source_step + k * c.source_step;
        int64_t target = cell.target + i * a.target_step + j * b.target_step + k * c.target_step;
        for (int64_t left = line.count; left >= N; left -= N) {
          if (N > 1 && cell.lookahead) cell.lookahead->step();
          const Group<N, Step> group{source, target, source_step, target_step, cell.taps};
          if (N > 1 && cell.rows) fetch_along_rows(static_cast<const A*>(cell.rows), group);
          rule(group);
          source += N * source_step, target += N * target_step;
        }
      }
}

template <class A, class Rule>
__attribute__((noinline)) void visit_spaced(const Rule& shared_rule, const Cell& shared_cell) {
  constexpr int64_t L = kLanes<A>;
  const Rule rule = shared_rule;
  const Cell cell = shared_cell;
  const Loop a = cell.loops[0], b = cell.loops[1], c = cell.loops[2], line = cell.loops[3];
  const int64_t count = std::min(L, line.count);
  for (int64_t i = 0; i < a.count; ++i)
    for (int64_t j = 0; j < b.count; ++j)
      for (int64_t k = 0; k < c.count; ++k) {
        const int64_t source =
            cell.source + i * a.source_step + j * b.source_step + k * c.source_step;
        const int64_t target =
            cell.target + i * a.target_step + j * b.target_step + k * c.target_step;
        for (int64_t next = 0; next < line.count; next += L) {
          const int64_t at = std::min(next, line.count - count);  // the last two may overlap
          rule(SpacedGroup{{source + at * line.source_step, line.source_step, count},
                           {target + at * line.target_step, line.target_step, count},
                           cell.taps});
        }
      }
}

// Calls rule(group) until every target has been in a group.
template <class A, class Rule>
void sweep(Tile& tile, const Pass& pass, const Rule& rule) {
  const auto visit = [](const void* erased, Cell& cell) {
    const Rule& rule = *static_cast<const Rule*>(erased);
    Loop& line = cell.loops[kAxes];
    const int64_t unrolled = line.count / kUnroll * kUnroll;
    if (unrolled > 0 && line.source_step == kLanes<A> && line.target_step == kLanes<A>)
      visit_groups<A, kUnroll, kLanes<A>>(rule, cell);
    else if (unrolled > 0)
      visit_groups<A, kUnroll, 0>(rule, cell);
    cell.source += unrolled * line.source_step;
    cell.target += unrolled * line.target_step;
    line.count -= unrolled;
    if (line.count > 0) visit_groups<A, 1, 0>(rule, cell);
  };
  const auto spaced = [](const void* erased, Cell& cell) {
    visit_spaced<A>(*static_cast<const Rule*>(erased), cell);
  };
  for_each_cell(tile, pass, visit, spaced, &rule);
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
