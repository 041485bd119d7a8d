// The passes of core/normalization/passes.h as loops over a tile.
#pragma once

#include <array>

#include "cpu/normalization/tiling.h"
#include "cpu/vector_maths.h"
// After the vectors' arithmetic.
#include "core/normalization/passes.h"

namespace torchnnx::TORCHNNX_ISA::normalization {

template <class A>
struct Rows {
  A* data;
  int64_t pitch;

  A* operator[](int64_t row) const { return data + row * pitch; }
};

enum Operand { kX, kCotangent, kDirection, kValue, kGradient, kExponential, kOperands };
// For each tensor, the bytes from an element of x to what is prefetched along with it.
using Ahead = std::array<int64_t, kExponential>;
enum Parameter { kWeight, kBias, kWeightDirection, kBiasDirection, kParameters };

template <class A>
struct Patch {
  Tile tile;
  int64_t first_column, folded_rows;
  passes::Constants<A> constants;
  Rows<A> operands[kOperands];  // from the tile's corner

  // One value for each `repeat` columns of a folded row. Only Lanes::in_parameter repeats any.
  int64_t repeat;
  const A* parameters[kParameters];
  Rows<A> parameter_sums;  // null if they are unwanted

  // A row for each field or sum, with a column for each group of the tile and room for a vector.
  Rows<A> groups, sums;
  Rows<A> spare;  // kFields + kMostSums rows, as long as the folded tile's and a vector more

  Ahead ahead = {};
};

// One pass. The last has neither `merge` nor `finish`.
template <class A>
struct Sweep {
  void (*run)(const Patch<A>&) = nullptr;
  void (*merge)(Rows<A> sums, Rows<A> others, int64_t count) = nullptr;
  void (*finish)(Rows<A> groups, Rows<A> sums, int64_t count,
                 const passes::Constants<A>&) = nullptr;
  bool reads_exponential = false, writes_exponential = false;
};

template <class A>
struct Sweeps {
  Sweep<A> in_order[3];
  int count = 0;
  Sweep<A> exponentials;  // for a pass that finds none left by the one before

  Sweeps(const Normalization& op, Lanes lanes);
};

extern template struct Sweeps<float>;
extern template struct Sweeps<double>;

}  // namespace torchnnx::TORCHNNX_ISA::normalization
