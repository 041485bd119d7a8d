// The task that a thread is working on, with its operands in the kernels' layout.
#pragma once

#include <functional>
#include <utility>

#include "cpu/pooling/staging.h"
#include "cpu/pooling/tiling.h"
#include "cpu/scratch.h"

namespace torchnnx::TORCHNNX_ISA::pooling {

// Enough independent vectors to hide the latency of a sum or a comparison.
constexpr int kUnroll = 4;

// Elements from one pixel to the next along each axis; the same for all operands of one side.
struct Strides {
  int64_t along[kAxes];
  int64_t lane = 1;

  int64_t offset(int64_t d, int64_t h, int64_t w) const {
    return d * along[0] + h * along[1] + w * along[2];
  }
};

// One sweep over a tile, along all axes or some.
struct Pass {
  const AxisPlan* plan[kAxes];
  Strides source, target;
  int64_t target_pixels;
};

class Tile {
 public:
  explicit Tile(const Tiling& tiling) : tiling_(tiling) {}
  ~Tile();
  Tile(const Tile&) = delete;
  Tile& operator=(const Tile&) = delete;

  // `next` is the task that will probably follow, if its memory is worth fetching early.
  void begin(const Task& task, const Task* next);
  // Copies staged results to their tensors.
  void finish();

  // An absent tensor gives null. A is the Computed type of the tensor's elements.
  template <class A>
  const A* read(const View& tensor, Side side) {
    return static_cast<A*>(operand(tensor, side, Role::values, false));
  }
  template <class A>
  A* write(const View& tensor, Side side) {
    return static_cast<A*>(operand(tensor, side, Role::values, true));
  }
  template <class W>
  const W* read_winners(const View& tensor) {
    return static_cast<W*>(operand(tensor, kOutput, Role::winners, false));
  }
  template <class W>
  W* write_winners(const View& tensor) {
    return static_cast<W*>(operand(tensor, kOutput, Role::winners, true));
  }
  // Before any operand of the input side: where that side's type allows, leaves it unstaged, so
  // that its lanes may be far apart and end at lanes().
  void leave_inputs_in_place() { staged_[kInput] = tiling_.converts; }
  // Before `write` of a result on the input side: whether to store it past the caches.
  bool stream_to(const View& tensor);
  // Dense, and valid until the next task.
  template <class A>
  A* temporary(int64_t pixels) {
    return static_cast<A*>(buffer(pixels, sizeof(A)));
  }

  Lookahead& lookahead() { return lookahead_; }
  // For the first pass alone: the input, if its rows are to be fetched as they are read.
  const void* take_rows_to_fetch() { return std::exchange(rows_to_fetch_, nullptr); }
  const Window& window() const { return tiling_.window; }
  Span span(Side side, int axis) const { return plans_[axis].span[side]; }
  int64_t pixels(Side side) const { return regions_[side].pixels(); }
  int64_t width() const { return regions_[kInput].width; }
  int64_t lanes() const { return regions_[kInput].lanes; }
  int64_t value_bytes() const { return tiling_.value_bytes; }
  int64_t vector_lanes() const { return tiling_.vector_lanes; }
  // Whether a vector's lanes may lie apart.
  bool is_spaced() const { return vector_lanes() == 1 || tiling_.stages_only_outputs; }
  // Where the operands of a side lie, but for the offset.
  Region layout(Side side) const;
  Strides strides(Side side) const;
  Strides dense_strides(Side side) const { return dense(regions_[side].size); }

  Pass whole_pass() const;
  // The same as one pass per axis, the last axis first, where the window makes that cheaper.
  // Targets are dense temporaries but for the last pass's. Returns the number of passes.
  int separated_passes(Pass (&passes)[kAxes]);

  // Calls body(d, h, w) for each pixel of a side's box, counting from its corner.
  template <class Body>
  TORCHNNX_INLINE void for_each_pixel(Side side, Body&& body) const {
    const Region region = regions_[side];
    for (int64_t d = 0; d < region.size[0]; ++d)
      for (int64_t h = 0; h < region.size[1]; ++h)
        for (int64_t w = 0; w < region.size[2]; ++w) body(d, h, w);
  }

 private:
  enum class Role { values, winners };
  struct Result {
    const View* tensor;
    Side side;
    Mover::Move to_tensor;
    void* buffer;
  };

  void* operand(const View& tensor, Side side, Role role, bool is_result);
  void look_ahead(const View& tensor, Side side);
  void* buffer(int64_t pixels, int64_t element_bytes);
  Strides dense(const int64_t (&size)[kAxes]) const;

  const Tiling& tiling_;
  bool staged_[2];
  int64_t planned_box_[kAxes] = {-1, -1, -1};
  AxisPlan plans_[kAxes], unchanged_[2][kAxes];
  Region regions_[2];
  bool looks_ahead_ = false, streams_ = false;
  int64_t to_next_[2];  // from this task's region to the next one's
  Lookahead lookahead_;
  const void* rows_to_fetch_ = nullptr;
  cpu::Block buffers_[8];
  Result results_[2];
  int buffers_used_ = 0, results_used_ = 0;
};

// Runs `body` on every tile, on as many threads as are useful.
void for_each_tile(const Context& context, const Window& window, const View& x, const View& y,
                   Direction direction, const std::function<void(Tile&)>& body);

}  // namespace torchnnx::TORCHNNX_ISA::pooling
