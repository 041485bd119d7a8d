// How a normalization is cut up. A tile is some whole groups, which stay in cache from one pass to
// the next. Groups too large for that are cut into parts, and each pass then ends before the next.
#pragma once

#include "core/normalization.h"
#include "cpu/common/blocks.h"
#include "cpu/common/tuning.h"

namespace torchnnx::TORCHNNX_ISA::normalization {

enum class Lanes {
  // Along a group, with one parameter for all lanes, or with one each.
  in_parameter,
  in_group,
  // Across the groups, which go down the rows.
  across_groups,
};

// A tile, or one part of it.
struct Tile {
  Range blocks, rows, groups, within;  // the last is of a group's columns
};

struct NormTiling {
  Lanes lanes;
  int64_t folded_rows = 1;  // that are taken as one, to fill the lanes
  int64_t tile_blocks = 1, tile_groups = 1, part_rows, part_width;
  int64_t block_tiles, group_tiles, parts;
  // A task has a slab of the block tiles, with sums of its own for the parameters' gradients.
  int64_t slabs;

  explicit NormTiling(const Normalization& op) : op_(op) {
    using namespace tuning::normalization;
    const bool is_affine =
        op.weight || op.bias || op.weight_direction || op.bias_direction || op.sums_parameters();
    part_rows = op.rows;
    part_width = op.width;
    if (op.rows > 1 && op.repeat < kLongRepeat) {
      lanes = Lanes::across_groups;
      tile_groups = even_part(op.groups(), std::max<int64_t>(kTileColumns / op.width, 1),
                              op.width == 1 ? kFoldedRows : 1);
      if (tile_groups == op.groups() && op.columns < kFewColumns && op.rows >= 4 * kFoldedRows)
        folded_rows = kFoldedRows;
      const int64_t most = std::max(kPartElements / (tile_groups * op.width), kLeastPartRows);
      part_rows = even_part(op.rows, most, kFoldedRows);
    } else {
      lanes = op.repeat >= kLongRepeat || !is_affine ? Lanes::in_parameter : Lanes::in_group;
      part_width = even_part(op.width, kPartElements, kRun);
      part_rows = even_part(op.rows, std::max<int64_t>(kPartElements / part_width, 1));
      tile_groups =
          even_part(op.groups(), std::max<int64_t>(kTileElements / op.rows / op.width, 1));
    }
    parts = ceil_div(op.rows, part_rows) * ceil_div(op.width, part_width);
    if (tile_groups == op.groups() && parts == 1)
      tile_blocks = std::clamp<int64_t>(kTileElements / (op.rows * op.columns), 1, op.blocks);
    block_tiles = ceil_div(op.blocks, tile_blocks);
    group_tiles = ceil_div(op.groups(), tile_groups);
    slabs = block_tiles;
    if (op.sums_parameters()) slabs = std::min(slabs, kMostSlabs);
    if (op.sums_parameters() && lanes != Lanes::in_parameter)
      slabs = std::clamp<int64_t>(op.blocks * op.rows / kLeastSlabRows, 1, slabs);
  }

  int64_t tile_elements() const { return tile_blocks * part_rows * tile_groups * part_width; }
  // Parts that lie side by side in one row have no parameter's lane in common.
  int64_t parts_with_own_sums() const { return lanes == Lanes::in_group ? 1 : parts; }

  Tile tile(int64_t block_tile, int64_t group_tile, int64_t part) const {
    const Range within = take_block(part, op_.width, part_width);
    return {take_block(block_tile, op_.blocks, tile_blocks), take_block(part, op_.rows, part_rows),
            take_block(group_tile, op_.groups(), tile_groups), within};
  }

 private:
  const Normalization& op_;
};

}  // namespace torchnnx::TORCHNNX_ISA::normalization
