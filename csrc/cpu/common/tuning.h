// The CPU kernels' block sizes, thresholds and grain sizes, a namespace to a family. What the
// number of registers fixes stays beside its loop.
//
// Most of them affect only the speed, and the functions among these follow the caches. Those marked
// "Order" also decide the order of some sum, and so the bits of a result: they must stay constants,
// and never follow the machine or the threads.
#pragma once

#include "cpu/caches.h"

namespace torchnnx::tuning {

constexpr int64_t KiB = 1 << 10, MiB = 1 << 20;

namespace threads {
constexpr double kCyclesPerThread = 20000;       // the least work that is worth waking one for
constexpr int64_t kKeptScratchBytes = 16 * MiB;  // by each thread, between calls
}  // namespace threads

namespace streaming {
// A smaller result may still be in the last-level cache when the next op reads it.
inline int64_t least_bytes() { return cpu::caches().last / 4; }
constexpr int64_t kMostStretches = 4096;  // of a box that is fetched early
}  // namespace streaming

namespace product {
// Order: in a product with short chains, chains of kShortChain terms are added to each other and,
// after kShortSum terms, to the result.
constexpr int64_t kShortChain = 16, kShortSum = 64;
}  // namespace product

namespace matmul {
// Order, of sums that may be split: the least depth of a slab, and the sums that make one a task.
constexpr int64_t kSlabDepth = 512, kSlabSums = 4096, kMostSlabs = 64;
// Order, of those too: which products are dots.
constexpr int64_t kFewDotColumns = 4, kLeastDotDepth = 2048;

constexpr int64_t kDotRows = 32;  // to a task
constexpr int64_t kFewRows = 16, kVeryFewRows = 4,
                  kPiece = 16;  // and the terms that they take at a time
inline int64_t block_bytes() { return cpu::caches().second / 2; }     // of the right factor
inline int64_t strip_bytes() { return cpu::caches().first * 3 / 4; }  // of a thin product's rows
constexpr int64_t kStripRows = 72;                                    // of any other
constexpr int64_t kThinStripRows = 36, kRowMultiple = 12;             // which blocks of rows divide
constexpr int64_t kFewestStagedPanels = 5;  // that pay for a copy of the left factor
constexpr int64_t kAliasedBytes = 4 * KiB;  // rows this far apart share a set of the L1 cache
// Larger factors are fetched ahead of their use, if the chains leave time for that.
inline int64_t fetched_bytes() { return cpu::caches().second / 4; }
constexpr int64_t kFetchingDepth = 32, kMostFetched = 2048;  // terms; cache lines
constexpr int64_t kTaskRows = 1024, kFewestTaskRows = 16, kSmallTaskSide = 384;
constexpr int64_t kMostTasksPerThread = 8;
constexpr int64_t kStackBytes = 16 * KiB;  // of copies that need no scratch memory
}  // namespace matmul

namespace pooling {
inline int64_t box_bytes() { return cpu::caches().second / 8; }
constexpr int64_t kLargestBoxBytes = 1 * MiB, kShortestRow = 32;
// The widest pixel. Reading part of each channels-last pixel is slow enough that its box may grow.
constexpr int64_t kWidestStagedBytes = 512, kWidestInPlaceBytes = 4096;
// A larger input is fetched ahead of its use.
inline int64_t cached_bytes() { return cpu::caches().last / 8; }
constexpr int64_t kLongestPiece = 4096, kBytesAhead = 2048;  // of a row that is read in place
constexpr int64_t kSparseStride = 6;  // inputs to a tap, from which staging them all is a waste
constexpr double kTapsPerPass = 2.5;  // Order: what a pass along one axis costs beyond its taps
}  // namespace pooling

namespace columns {
constexpr int64_t kBoxElements = 4096, kPlanesPerTask = 4;
}  // namespace columns

namespace activation {
constexpr int64_t kBlock = 1024;                 // whose staged operands stay in the L1 cache
constexpr int64_t kLongestPeriod = 16 * kBlock;  // of a repeating operand that is staged only once
constexpr int64_t kBytesAhead = 2048;  // further than the processor looks while it is this busy
constexpr double kCyclesPerElement = 1;
}  // namespace activation

// Order: all of these.
namespace channel_sum {
constexpr int kDepth = 16;                // additions before a sum moves to float64
constexpr int64_t kTaskElements = 32768;  // the least that a task is worth
constexpr int64_t kLongRun = 128;         // from here on, one channel's run is summed on its own
constexpr int64_t kColumnsPerTask = 1024;
constexpr int64_t kMostParts = 64;
}  // namespace channel_sum

namespace convolution {
// Order: the terms to a chain. A panel of weights this deep stays in the L1 cache.
constexpr int64_t kChainLength = 288;
constexpr int64_t kFewestPairedChannels = 16;  // Order: in and out, for native bfloat16 products

// The tasks of the forward pass and the data gradient.
constexpr int64_t kTasksPerThread = 4;
inline int64_t tile_bytes() { return cpu::caches().second * 5 / 16; }  // of a stage, and of sums
constexpr int64_t kMostPhases = 1024;                                  // that are computed together
constexpr int64_t kMostTilePixels = 8192;                              // in all phases
constexpr int64_t kMostSharedBytes = 32 * MiB;  // of weights that are packed once for all threads

// A larger source is fetched ahead of its use.
inline int64_t cached_planar_bytes() { return cpu::caches().second; }
inline int64_t cached_gemm_bytes() { return cpu::caches().last / 8; }
constexpr int64_t kCachedUnpaddedBytes = 8 * MiB;  // Order: a larger one goes in lower blocks
constexpr int64_t kUnpaddedBytesAhead = 512, kStencilBytesAhead = 2048;

// Order, of the filter gradient alone: the rest of this namespace, since it adds up a tile at a
// time.

// Positions to a tile.
constexpr int64_t kTilePositions = 512, kPlanarTilePositions = 4096;
constexpr int64_t kFilterTilePositions = 256, kSlidingTilePositions = 1024;
constexpr int64_t kStencilBandPixels = 2048, kFewestStencilChannels = 8;
constexpr int64_t kPlanarTileElements = 16384;  // of the cotangent
// A stage fits the L2 cache, unless that leaves it few positions.
constexpr int64_t kFilterTileBytes = 160 * KiB, kMostStageBytes = 1 * MiB;
constexpr int64_t kFewPositions = 128, kFewestPositions = 32;
constexpr int64_t kTileRows = 8, kNarrowestTile = 64;  // under a window of several rows

// Channels to a task.
constexpr int64_t kOutputBlock = 128, kPlanarOutputBlock = 64;
constexpr int64_t kGroupedChannels = 16;  // of several narrow groups: a cache line
constexpr int64_t kStreamedChannels = 256, kSlidingChannels = 32;  // depthwise; small, large window
constexpr int64_t kWideInputs = 8;  // enough to stage channels last, and to prefer the GEMM
constexpr int64_t kLongRow = 16;    // elements, which the filter gradient reads in place

// Depthwise layers whose planes are copied whole.
constexpr int64_t kSmallPlane = 1024, kTinyPlane = 32;       // pixels
constexpr int64_t kCopiedChannels = 64, kCopiedPixels = 64;  // to a task

// A block of the filter gradient. Its rows are (input channel, tap).
constexpr int64_t kBlockInputs = 256, kBlockRows = 576, kPlanarBlockChannels = 16;
// Its slabs. One with sums of up to kSmallBlock elements needs fewer positions to pay for them.
constexpr int64_t kSlabPositions = 1024, kSmallSlabPositions = 256, kSmallBlock = 8192;
constexpr int64_t kEnoughSlabTasks = 64, kMostSlabBytes = 24 * MiB;

// What the choice of lanes counts.
namespace cycles {
// A multiply-add of vectors.
constexpr double kGemmTerm = 0.5, kNarrowGemmTerm = 0.6, kDepthwiseTerm = 0.6;
constexpr double kPixelTerm = 0.58, kPixelTermOfTwoLoads = 0.78;
constexpr double kSum = 3;  // beginning and storing a vector of sums
// Copies: a transposed vector, the start of a row, and a vector of a whole plane.
constexpr double kTransposedVector = 3, kRow = 2, kPlaneIn = 1.5, kPlaneInAndOut = 2.2;
constexpr double kCopy = 100;  // setting one up
}  // namespace cycles
}  // namespace convolution

namespace scatter {
// Order: which layers scatter their data gradient. Adding a term costs as much as so many products.
constexpr double kMostPhases = 256, kLeastPadding = 1.5, kAddingCost = 6;
// Order: a block of the filter.
constexpr int64_t kLongRow = 32, kMostChannels = 32, kMostColumns = 1024, kPanelElements = 32768;

constexpr int kFewOutputs = 4;  // whose products are added without being stored
constexpr int64_t kRows = 24;   // windows to a product
constexpr int64_t kEnoughWindows = 192, kTaskElements = 1 << 19;  // to a task
constexpr int64_t kMostBufferBytes = 1 << 24;                     // unless one plane takes more
}  // namespace scatter

namespace winograd {
// Order: which layers take the transforms.
constexpr double kSparseShare = 1.0 / 32;  // of the filters, that have a zero
constexpr int64_t kSampledFilters = 512, kFewestSampledFilters = 64;  // of all groups; of each
constexpr int64_t kFewestChannels = 16, kFewestTerms = 32, kWidestSpacing = 16;
constexpr double kTransformCost = 12;  // as much as so many more terms, and so many more outputs
constexpr double kMostCost = 0.9;      // next to a direct sum's
constexpr int64_t kMostTileTerms = 64 * 2048;  // over all of a tile's squares
// Order, of the filter gradient. With fewer positions, transforming the sums back would cost more
// than the products save.
constexpr int64_t kFewestFilterPositions = 256;
constexpr int64_t kFilterSquares = 64, kFilterBlockTerms = 64;  // to a tile, and to a block

constexpr int64_t kOutputBlock = 256;
constexpr int64_t kFewOutputs = 64;  // that are worth transforming the inputs again
inline int64_t tile_elements() { return cpu::caches().second * 5 / 32; }
constexpr int64_t kFewSquares = 48;
constexpr int64_t kPackedInputs = 16, kPanelDepth = 256;
}  // namespace winograd

namespace jet {
inline int64_t panel_bytes() { return cpu::caches().first * 3 / 4; }  // of a chunk
constexpr int64_t kElementsAhead = 1024;
inline int64_t fetched_bytes() { return cpu::caches().last / 6; }  // the least of a fetched tensor

// Order, of a stack's weight gradients: its chunks, the panels in a chunk, and its slabs.
constexpr int64_t kChunkBytes = 80 * KiB, kMostChunkColumns = 512, kPanelTerms = 96;
constexpr int64_t kSlabColumns = 768, kMostSlabs = 64, kMostSlabBytes = 16 * MiB;
}  // namespace jet

// Order: all but the last two.
namespace normalization {
constexpr int64_t kLongRepeat = 64;  // columns to a parameter, from which lanes share one
constexpr int64_t kRun = 1024, kChunkRows = 8;  // the terms of an innermost sum
constexpr int64_t kTileElements = 4096, kTileColumns = 512;
constexpr int64_t kFewColumns = 64, kFoldedRows = 16;
constexpr int64_t kPartElements = 65536, kLeastPartRows = 256;
constexpr int64_t kMostSlabs = 64, kLeastSlabRows = 4;
constexpr int64_t kElementsAhead = 1024;
inline int64_t fetched_bytes() { return cpu::caches().last / 6; }  // the least of a fetched tensor
constexpr double kCyclesPerElement = 1;
}  // namespace normalization

// Order: all of these.
namespace attention {
constexpr int64_t kStrip = 64;    // queries whose scores are held at once
constexpr int64_t kBlock = 128;   // the rows of a product, and the terms to its chains
constexpr int64_t kSumKeys = 32;  // the terms of a softmax's innermost sums
constexpr int64_t kStripsPerTask = 4, kMostTasks = 16;  // for one matrix
}  // namespace attention

namespace resampling {
constexpr int64_t kChain = 64;           // Order: taps that are added one after another
constexpr int64_t kLineElements = 4096;  // of the part of a line that is held at once
constexpr int64_t kLeastOutputs = 16;    // to such a part
// Order: the shortest line that is resampled along itself, the lines to a sample from which it is
// not, and the most outputs to an input that its transpose adds one after another.
constexpr int64_t kLongLine = 128, kManyLines = 16, kMostScattered = 1024;
constexpr int64_t kLinesToAPiece = 16;  // that make computing its taps cheap
constexpr int64_t kFewestPlanes = 8;    // that are padded together
constexpr int64_t kTaskElements = 16384;
}  // namespace resampling

namespace runner {
constexpr int64_t kMostRowBytes = 2 * KiB, kRowsBytes = 32 * KiB;  // of an elementwise program

// Order: the rest.
constexpr int64_t kChain = 32;  // terms of a reduction that are folded in turn
constexpr int64_t kTaskTerms = 32768, kTaskColumns = 256, kEnoughTasks = 64;
}  // namespace runner

}  // namespace torchnnx::tuning
