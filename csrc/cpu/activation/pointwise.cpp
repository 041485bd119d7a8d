// Feeds an Activator from tensors of any dtype and strides, a block at a time.
#include <optional>

#include "cpu/activation/activator.h"
#include "cpu/scratch.h"
#include "cpu/streaming.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA {
namespace {

using namespace tuning::activation;

template <class To, class From>
TORCHNNX_INLINE void copy_converted(To* to, const From* from, int64_t stride, int64_t count) {
  using Between = Accumulator<From>;
  constexpr int kStep = kLanes<Between>;
  if constexpr (std::is_same_v<Accumulator<To>, Between>) {
    const int64_t last = count - kStep;  // the last vector may overlap the one before
    if (stride == 1 && last >= 0) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < last; i += kStep) {
        // The activation's own prefetches see only the staged copy of a half type.
        if constexpr (is_half_type<From>) prefetch(from + i, 2 * kBlock * sizeof(From));
        if constexpr (is_half_type<To>) prefetch(to + i, 2 * kBlock * sizeof(To));
        store(to + i, load(from + i));
      }
      return store(to + last, load(from + last));
    }
    if (stride == 0 && last >= 0) {
      const auto repeated = splat<Vec<Between>>(static_cast<Between>(*from));
#pragma GCC unroll 4
      for (int64_t i = 0; i < last; i += kStep) store(to + i, repeated);
      return store(to + last, repeated);
    }
  }
  for (int64_t i = 0; i < count; ++i)
    to[i] = static_cast<To>(static_cast<Accumulator<To>>(static_cast<Between>(from[i * stride])));
}

// One operand, as consecutive values of the type T that the activation computes in.
template <class Stored, class T>
class Reader {
 public:
  void open(const Pointwise& op, const Operand& operand) {
    data_ = static_cast<const Stored*>(operand.data);
    if (!data_) return;
    // Axes that other operands kept apart may merge for this one.
    for (int axis = op.rank - 1; axis >= 0; --axis) {
      if (rank_ > 0 && operand.stride[axis] == stride_[rank_ - 1] * size_[rank_ - 1]) {
        size_[rank_ - 1] *= op.size[axis];
      } else {
        size_[rank_] = op.size[axis];
        stride_[rank_++] = operand.stride[axis];
      }
    }
    const int64_t total = op.numel(), period = total / size_[rank_ - 1];
    if (stride_[rank_ - 1] == 0 && period <= kLongestPeriod && 2 * (period + kBlock) <= total) {
      period_ = period;
      gather(repeated_.emplace(period + kBlock).data(), 0, period + kBlock);
    }
  }

  // If not, `read` takes any count.
  bool stages() const { return data_ && (rank_ > 1 || stride_[0] != 1); }

  const T* read(int64_t begin, int64_t count) {
    if (!data_) return nullptr;
    if (repeated_) return repeated_->data() + begin % period_;
    if constexpr (std::is_same_v<Stored, T>) {
      if (!stages()) return data_ + begin;
      int64_t index[kMaxRank];
      const int64_t offset = locate(begin, index);
      if (stride_[0] == 1 && index[0] + count <= size_[0]) return data_ + offset;
    }
    gather(staging_, begin, count);
    return staging_;
  }

 private:
  int64_t locate(int64_t position, int64_t* index) const {
    int64_t offset = 0;
    for (int axis = 0; axis + 1 < rank_; position /= size_[axis++]) {
      index[axis] = position % size_[axis];
      offset += index[axis] * stride_[axis];
    }
    index[rank_ - 1] = position;
    return offset + position * stride_[rank_ - 1];
  }

  void gather(T* to, int64_t begin, int64_t count) const {
    int64_t index[kMaxRank], offset = locate(begin, index);
    for (int64_t done = 0; done < count;) {
      const int64_t run = std::min(count - done, size_[0] - index[0]);
      copy_converted(to + done, data_ + offset, stride_[0], run);
      done += run;
      offset -= index[0] * stride_[0];
      index[0] = 0;
      for (int axis = 1; axis < rank_; ++axis) {
        offset += stride_[axis];
        if (++index[axis] < size_[axis]) break;
        offset -= size_[axis] * stride_[axis];
        index[axis] = 0;
      }
    }
  }

  const Stored* data_ = nullptr;
  int rank_ = 0;
  int64_t size_[kMaxRank], stride_[kMaxRank];  // the fastest axis first
  int64_t period_ = 0;
  std::optional<cpu::Scratch<T>> repeated_;
  alignas(64) T staging_[kBlock];
};

template <class Stored, class T>
void run_blocks(const Context& context, const Pointwise& op) {
  const Activator<T> activator(op.activation, op.order, op.parameter_order);
  const int64_t total = op.numel();
  const bool streams = std::is_same_v<Accumulator<Stored>, Accumulator<T>> &&
                       op.result != op.x.data && worth_streaming(op.result, total * sizeof(Stored));
  cpu::parallel(context, ceil_div(total, kBlock), total * kCyclesPerElement, [&](auto& queue) {
    Reader<Stored, T> x, bias, parameter, multipliers[kMultipliers];
    x.open(op, op.x);
    bias.open(op, op.bias);
    parameter.open(op, op.parameter);
    for (int i = 0; i < kMultipliers; ++i) multipliers[i].open(op, op.multipliers[i]);
    bool staged = !std::is_same_v<Stored, T> || x.stages() || bias.stages() || parameter.stages();
    for (const auto& multiplier : multipliers) staged = staged || multiplier.stages();
    alignas(64) T unrounded[kBlock];
    const auto apply = [&](int64_t begin, int64_t count) {
      Stored* result = static_cast<Stored*>(op.result) + begin;
      Run<T> run{unrounded, x.read(begin, count), bias.read(begin, count),
                 parameter.read(begin, count)};
      for (int i = 0; i < kMultipliers; ++i) run.multipliers[i] = multipliers[i].read(begin, count);
      if constexpr (std::is_same_v<Stored, T>) run.result = result, run.streams = streams;
      activator(run, count);
      if constexpr (is_half_type<Stored> && std::is_same_v<T, float>) {
        if (streams && count == kBlock) {
          for (int64_t i = 0; i < kBlock; i += kLanes<T>) stream(result + i, load(unrounded + i));
          return;
        }
      }
      if constexpr (!std::is_same_v<Stored, T>) copy_converted(result, unrounded, 1, count);
    };
    for (int64_t first, last; queue.next(first, last);) {
      const int64_t end = std::min(total, last * kBlock), step = staged ? kBlock : total;
      for (int64_t at = first * kBlock; at < end; at += step) apply(at, std::min(step, end - at));
    }
    if (streams) finish_streaming();
  });
}

// Whether a half type can go through its own loop, with no staged block.
template <class Stored>
bool runs_unstaged(const Pointwise& op) {
  const auto is_flat = [](const Operand& each) { return !each.data || each.stride[0] == 1; };
  return op.rank == 1 && !op.bias.data && !op.parameter.data && is_flat(op.x) &&
         std::all_of(op.multipliers, op.multipliers + kMultipliers, is_flat) &&
         Activator<Stored>(op.activation, op.order, op.parameter_order);
}

}  // namespace

void activation::activation(const Context& context, const Pointwise& op) {
  with_float_type(op.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if constexpr (is_half_type<Stored>)
      if (runs_unstaged<Stored>(op)) return run_blocks<Stored, Stored>(context, op);
    if (op.order > kFusedOrder)
      run_blocks<Stored, double>(context, op);
    else
      run_blocks<Stored, Accumulator<Stored>>(context, op);
  });
}

}  // namespace torchnnx::TORCHNNX_ISA
