#include "cpu/pooling/tile.h"

#include <algorithm>
#include <utility>

#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

using namespace tuning::pooling;

// From the window alone, since it sets the order of sums.
bool separating_pays(const Window& window) {
  double cost = -kTapsPerPass;
  for (int a = kAxes - 1; a >= 0; --a) {
    const WindowAxis& axis = window.axis[a];
    if (axis.kernel > 1) cost = (cost + kTapsPerPass) * axis.stride + axis.kernel;
  }
  return cost > 0 && cost < window.taps();
}

}  // namespace

Tile::~Tile() {
  for (const cpu::Block& block : buffers_)
    if (block.data) cpu::release_block(block);
}

void Tile::begin(const Task& task, const Task* next) {
  looks_ahead_ = next;
  streams_ = false;
  lookahead_.restart();
  staged_[kInput] = task.staged && !tiling_.stages_only_outputs;
  staged_[kOutput] = task.staged;
  buffers_used_ = results_used_ = 0;
  for (int a = 0; a < kAxes; ++a)
    if (std::exchange(planned_box_[a], task.box[a]) != task.box[a])
      plans_[a].set(window().axis[a], tiling_.outputs(a, task.box[a]), tiling_.direction);
  for (Side side : {kInput, kOutput}) {
    Region& region = regions_[side];
    region.offset = task.offset[side];
    region.lanes = task.lanes;
    region.lane_stride = task.lane_stride[side];
    region.width = round_up(task.lanes, tiling_.vector_lanes);
    to_next_[side] = next ? next->offset[side] - task.offset[side] : 0;
    int64_t stride = tiling_.pixel_stride;
    for (int a = kAxes - 1; a >= 0; --a) {
      region.size[a] = span(side, a).size();
      region.stride[a] = stride;
      region.offset += span(side, a).begin * stride;
      if (next) {
        const int64_t outputs =
            tiling_.outputs(a, next->box[a]).begin - tiling_.outputs(a, task.box[a]).begin;
        to_next_[side] += outputs * (side == kInput ? window().axis[a].stride : 1) * stride;
      }
      stride *= side == kInput ? window().axis[a].input : window().axis[a].output;
    }
  }
}

bool Tile::stream_to(const View& tensor) {
  const int64_t bytes = tiling_.value_bytes;
  return streams_ = !staged_[kInput] && vector_lanes() > 1 &&
                    tiling_.pixel_stride * bytes % (kUnroll * kVectorBytes) == 0 &&
                    width() % (kUnroll * vector_lanes()) == 0 &&
                    regions_[kInput].offset % (kUnroll * vector_lanes()) == 0 &&
                    worth_streaming(tensor.data, tensor.numel() * bytes);
}

void Tile::finish() {
  if (streams_) finish_streaming();
  for (int i = 0; i < results_used_; ++i) {
    const Result& result = results_[i];
    result.to_tensor(*result.tensor, regions_[result.side], result.buffer, lookahead_);
  }
}

void* Tile::buffer(int64_t pixels, int64_t element_bytes) {
  cpu::Block& block = buffers_[buffers_used_++];
  const int64_t count = std::max<int64_t>(pixels, 1) * width();
  if (block.bytes < static_cast<std::size_t>(count * element_bytes)) {
    if (block.data) cpu::release_block(std::exchange(block, {}));
    block = cpu::acquire_block(count, element_bytes);
  }
  return block.data;
}

void Tile::look_ahead(const View& tensor, Side side) {
  const Region& region = regions_[side];
  const int64_t bytes = size_of(tensor.dtype);
  if (region.pixels() * region.lanes * bytes > kLargestBoxBytes) return;  // no cache would keep it
  for_each_stretch(region, [&](int64_t offset, int64_t count) {
    lookahead_.add(
        reinterpret_cast<std::uintptr_t>(tensor.data) + (offset + to_next_[side]) * bytes,
        count * bytes);
  });
}

void* Tile::operand(const View& tensor, Side side, Role role, bool is_result) {
  if (!tensor.data) return nullptr;
  const Region& region = regions_[side];
  if (region.pixels() == 0) return tensor.data;
  if (looks_ahead_ && !(is_result && streams_)) look_ahead(tensor, side);
  if (!staged_[side]) {
    char* const corner = tensor.as<char>() + region.offset * size_of(tensor.dtype);
    if (side == kInput && tiling_.fetching == Fetching::along_rows) rows_to_fetch_ = corner;
    return corner;
  }
  const bool values = role == Role::values;
  const Mover mover =
      values ? value_mover(tensor.dtype) : winner_mover(tensor.dtype, tiling_.value_bytes);
  void* staged = buffer(region.pixels(), values ? tiling_.value_bytes : size_of(tensor.dtype));
  if (is_result)
    results_[results_used_++] = {&tensor, side, mover.to_tensor, staged};
  else
    mover.to_buffer(tensor, region, staged, lookahead_);
  return staged;
}

Strides Tile::dense(const int64_t (&size)[kAxes]) const {
  return {{size[1] * size[2] * width(), size[2] * width(), width()}};
}

Region Tile::layout(Side side) const {
  Region region = regions_[side];
  region.offset = 0;
  if (staged_[side]) {
    std::copy_n(dense(region.size).along, kAxes, region.stride);
    region.lanes = region.width;
    region.lane_stride = 1;
  }
  return region;
}

Strides Tile::strides(Side side) const {
  const Region region = layout(side);
  return {{region.stride[0], region.stride[1], region.stride[2]}, region.lane_stride};
}

Pass Tile::whole_pass() const {
  const bool forward = tiling_.direction == Direction::forward;
  const Side source = forward ? kInput : kOutput, target = forward ? kOutput : kInput;
  return {{&plans_[0], &plans_[1], &plans_[2]}, strides(source), strides(target), pixels(target)};
}

int Tile::separated_passes(Pass (&passes)[kAxes]) {
  const Pass whole = passes[0] = whole_pass();
  if (!separating_pays(window())) return 1;
  const bool forward = tiling_.direction == Direction::forward;
  const Side source = forward ? kInput : kOutput, target = forward ? kOutput : kInput;
  for (Side side : {kInput, kOutput})
    for (int a = 0; a < kAxes; ++a) unchanged_[side][a].set_identity(span(side, a).size());
  int count = 0;
  for (int current = kAxes - 1; current >= 0; --current) {
    if (window().axis[current].kernel == 1) continue;
    Pass& pass = passes[count];
    int64_t size[kAxes];
    for (int a = 0; a < kAxes; ++a) {
      // Axes with a single tap go along with the first pass.
      const bool single = window().axis[a].kernel == 1;
      const Side side = single || a >= current ? target : source;
      pass.plan[a] = a == current || (single && count == 0) ? &plans_[a] : &unchanged_[side][a];
      size[a] = span(side, a).size();
    }
    if (count > 0) pass.source = passes[count - 1].target;
    pass.target = dense(size);
    pass.target_pixels = size[0] * size[1] * size[2];
    ++count;
  }
  passes[count - 1].target = whole.target;
  return count;
}

void for_each_tile(const Context& context, const Window& window, const View& x, const View& y,
                   Direction direction, const std::function<void(Tile&)>& body) {
  const double cycles = 0.5 * x.numel() + y.numel() * (0.5 + 0.2 * window.taps());
  const Tiling tiling(window, x, y, direction,
                      cpu::useful_threads(context, context.threads, cycles));
  cpu::parallel(context, tiling.tasks(), cycles, [&](cpu::TaskQueue& queue) {
    Tile tile(tiling);
    queue.for_each([&](int64_t index) {
      const bool looks_ahead = tiling.fetching == Fetching::next_task && index + 1 < tiling.tasks();
      const Task task = tiling.task(index), next = looks_ahead ? tiling.task(index + 1) : task;
      tile.begin(task, looks_ahead ? &next : nullptr);
      body(tile);
      tile.finish();
    });
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
