// Python's entry to the activation kernels.
#pragma once

#include <algorithm>
#include <array>

#include "bindings/call.h"
#include "core/activation/select.h"

namespace torchnnx::bindings {

// `learned` says that a tensor stands for the first number, or that its derivative is wanted.
inline Activation activation_named(const Call& call, const std::string& name, double first,
                                   double second, bool learned = false) {
  const Activation activation{maths::index_of(name), first, second};
  call.require(static_cast<bool>(activation), "the activation", "is unknown");
  maths::with_definition(activation, [&](auto definition) {
    call.require(!learned || definition.kLearns, "the activation", "takes no tensor parameter");
  });
  return activation;
}

// The axes longer than 1 of a tensor that is not empty, slowest first. It must be dense.
inline std::vector<int> axes_in_memory(const Call& call, const Tensor& tensor, const char* name) {
  std::vector<int> axes;
  axes.reserve(tensor.rank);
  for (int axis = 0; axis < tensor.rank; ++axis)
    if (tensor.sizes[axis] > 1) axes.push_back(axis);
  std::sort(axes.begin(), axes.end(),
            [&](int a, int b) { return tensor.strides[a] > tensor.strides[b]; });
  int64_t expected = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); expected *= tensor.sizes[*axis++])
    call.require(tensor.strides[*axis] == expected, name, "must be dense");
  return axes;
}

inline void require_contiguous(const Call& call, const Tensor& tensor, const char* name) {
  if (tensor.numel() == 0) return;
  const std::vector<int> axes = axes_in_memory(call, tensor, name);
  call.require(std::is_sorted(axes.begin(), axes.end()), name, "must be contiguous");
}

// Checks each operand against the result, and lays it out along the result's axes.
class PointwiseBuilder {
 public:
  PointwiseBuilder(const Call& call, Pointwise& op, const Tensor& result, int64_t dim)
      : call_(call), op_(op), result_(result), dim_(dim) {}

  void add(Operand& operand, const Tensor& tensor, const char* name) {
    call_.check(tensor, name, op_.dtype);
    call_.require(tensor.rank == result_.rank &&
                      std::equal(tensor.sizes, tensor.sizes + tensor.rank, result_.sizes),
                  name, "must have the shape of the result");
    entries_[count_++] = {&operand, &tensor, false};
  }

  void add_per_channel(Operand& operand, const Tensor& tensor, const char* name) {
    call_.check(tensor, name, op_.dtype);
    const bool has_channels = dim_ >= 0 && dim_ < result_.rank;
    call_.require(tensor.rank == 1 && (tensor.sizes[0] == 1 ||
                                       (has_channels && tensor.sizes[0] == result_.sizes[dim_])),
                  name, "must be a vector of one element, or of one per channel");
    entries_[count_++] = {&operand, &tensor, true};
  }

  void merge_axes() {
    int rank = 0;
    for (int axis : axes_in_memory(call_, result_, "the result")) {
      const int64_t size = result_.sizes[axis];
      const bool merges = rank > 0 && std::all_of(entries_, entries_ + count_, [&](const Entry& e) {
                            return e.operand->stride[rank - 1] == stride(e, axis) * size;
                          });
      if (!merges) {
        call_.require(rank < kMaxRank, "the operands", "have too many axes of different layout");
        op_.size[rank++] = 1;
      }
      op_.size[rank - 1] *= size;
      for (int i = 0; i < count_; ++i)
        entries_[i].operand->stride[rank - 1] = stride(entries_[i], axis);
    }
    op_.rank = std::max(rank, 1);
    for (int i = 0; i < count_; ++i) entries_[i].operand->data = entries_[i].tensor->data;
  }

 private:
  struct Entry {
    Operand* operand;
    const Tensor* tensor;
    bool per_channel;
  };

  int64_t stride(const Entry& entry, int axis) const {
    if (!entry.per_channel) return entry.tensor->strides[axis];
    return axis == dim_ && entry.tensor->sizes[0] > 1 ? entry.tensor->strides[0] : 0;
  }

  const Call& call_;
  Pointwise& op_;
  const Tensor& result_;
  int64_t dim_;
  Entry entries_[3 + kMultipliers];
  int count_ = 0;
};

template <class Kernel>
void activation(const Tensor& result, const Tensor& x, const OptionalTensor& bias,
                const OptionalTensor& parameter,
                const std::array<OptionalTensor, kMultipliers>& multipliers,
                const std::string& name, double first, double second, int64_t dim, int64_t order,
                int64_t parameter_order) {
  const Call call(Kernel::name(), x);
  call.require_floating();
  call.check(result, "the result", x.dtype);
  for (int64_t each : {order, parameter_order})
    call.require(each >= 0 && each <= kMaxOrder, "an order", "is out of range");
  Pointwise op;
  op.activation = activation_named(call, name, first, second, parameter || parameter_order > 0);
  op.order = static_cast<int>(order);
  op.parameter_order = static_cast<int>(parameter_order);
  op.dtype = x.dtype;
  op.result = result.data;
  PointwiseBuilder builder(call, op, result, dim);
  builder.add(op.x, x, "x");
  if (bias) builder.add_per_channel(op.bias, *bias, "bias");
  if (parameter) builder.add_per_channel(op.parameter, *parameter, "the parameter");
  Operand* slot = op.multipliers;
  for (const OptionalTensor& multiplier : multipliers)
    if (multiplier) builder.add(*slot++, *multiplier, "a multiplier");
  if (result.numel() > 0) builder.merge_axes();
  call.run(result, Kernel::function(), op);
}

inline ChannelSum channel_sum_of(const Call& call, const Tensor& result, const Tensor& x,
                                 int64_t dim) {
  call.require_floating();
  call.check(x, "x", x.dtype);
  call.check(result, "the result", x.dtype);
  call.require(dim >= 0 && dim < x.rank, "dim", "is not an axis of x");
  const int64_t channels = x.sizes[dim];
  call.require(result.rank == 1 && result.sizes[0] == channels, "the result",
               "must have one element per channel");
  ChannelSum op{x.dtype, 0, channels, 0, x.data, result.data};
  if (channels > 0) axes_in_memory(call, result, "the result");
  if (x.numel() > 0) {
    axes_in_memory(call, x, "x");
    op.inner = channels > 1 ? x.strides[dim] : x.numel();
    op.outer = x.numel() / (channels * op.inner);
  }
  return op;
}

template <class Kernel>
void channel_sum(const Tensor& result, const Tensor& x, int64_t dim) {
  const Call call(Kernel::name(), x);
  call.run(result, Kernel::function(), channel_sum_of(call, result, x, dim));
}

inline void require_laid_out_like(const Call& call, const Tensor& result, const Tensor& tensor,
                                  const char* name) {
  call.check(tensor, name, result.dtype);
  call.require(result.rank == tensor.rank &&
                   std::equal(result.sizes, result.sizes + result.rank, tensor.sizes),
               name, "must have the shape of the result");
  if (result.numel() > 0)
    call.require(axes_in_memory(call, result, "the result") == axes_in_memory(call, tensor, name),
                 name, "must have the strides of the result");
}

template <class Kernel>
void slopes_and_sum(const Tensor& slopes, const Tensor& sum, const Tensor& z,
                    const Tensor& cotangent, const std::string& name, double first, double second) {
  const Call call(Kernel::name(), z);
  call.require(z.dtype == DType::float32 || z.dtype == DType::float64, "z",
               "must be float32 or float64");
  require_laid_out_like(call, slopes, z, "z");
  require_laid_out_like(call, slopes, cotangent, "the cotangent");
  backend::prepare_result(slopes);
  call.run(sum, Kernel::function(),
           SlopesAndSum{channel_sum_of(call, sum, slopes, 1),
                        activation_named(call, name, first, second), z.data, cotangent.data,
                        slopes.data});
}

template <class Kernel>
void signed_scale(const Tensor& result, const Tensor& signs, const Tensor& values, double slope,
                  bool records) {
  const Call call(Kernel::name(), values);
  call.require_floating();
  call.check(result, "the result", values.dtype);
  call.check(signs, "signs", DType::uint8);
  require_laid_out_like(call, result, values, "values");
  const int64_t count = values.numel();
  call.require(
      signs.rank == 1 && signs.strides[0] == 1 && signs.sizes[0] == round_up(count, kSignBlock) / 8,
      "signs", "must have a bit for each element, in whole blocks");
  call.run(result, Kernel::function(),
           SignedScale{values.dtype, count, slope, records, values.data,
                       static_cast<std::uint8_t*>(signs.data), result.data});
}

}  // namespace torchnnx::bindings
