// Python's entry to attention.
#pragma once

#include <array>

#include "bindings/call.h"

namespace torchnnx::bindings {

using AttentionTensors = std::array<OptionalTensor, kAttentionOperands>;

// The lists hold the query, key, value and mask. All tensors have the same rank.
template <class Kernel>
void attend(const OptionalTensor& result, const AttentionTensors& gradient,
            const AttentionTensors& point, const OptionalTensor& seeds,
            const OptionalTensor& cotangent, const std::optional<AttentionTensors>& direction,
            double scale, double dropout, bool is_causal) {
  if (!point[kQuery] || !point[kKey] || !point[kValue])
    throw py::value_error("attend: the query, key or value is missing");
  const Tensor& query = *point[kQuery];
  const Call call(Kernel::name(), query);
  call.require(query.dtype == DType::float32 || query.dtype == DType::float64, "the query",
               "must be float32 or float64");
  call.require(query.rank >= 2, "the query", "must have two axes or more");

  const int axes = query.rank - 2;
  const auto matrices = [&](const OptionalTensor& tensor, const char* name, DType dtype) {
    if (!tensor) return Matrices{};
    call.check(*tensor, name, dtype);
    call.require(tensor->rank == query.rank && tensor->numel() > 0, name,
                 "is empty, or has the wrong number of axes");
    const int64_t *const sizes = tensor->sizes, *const strides = tensor->strides;
    for (int axis = 0; axis < axes; ++axis)
      call.require(query.sizes[axis] % sizes[axis] == 0, name, "does not fit the batch");
    return Matrices{tensor->data,    {sizes, sizes + axes}, {strides, strides + axes}, sizes[axes],
                    sizes[axes + 1], strides[axes],         strides[axes + 1]};
  };
  const auto like = [&](const Matrices& model, const OptionalTensor& tensor, const char* name) {
    Matrices own = matrices(tensor, name, query.dtype);
    call.require(!own || (own.batch == model.batch && own.rows == model.rows &&
                          own.columns == model.columns),
                 name, "has the wrong shape");
    return own;
  };

  Attention op{};
  op.dtype = query.dtype, op.scale = scale, op.dropout = dropout;
  op.is_causal = is_causal, op.has_direction = direction.has_value();
  for (int i = 0; i < kAttentionOperands; ++i) {
    op.point[i] = matrices(point[i], "an operand", query.dtype);
    op.gradient[i] = like(op.point[i], gradient[i], "a gradient");
    call.require(cotangent || !gradient[i], "a gradient", "needs a cotangent");
    if (direction) op.direction[i] = like(op.point[i], (*direction)[i], "a direction");
  }
  const auto& [q, k, v, mask] = op.point;
  call.require(k.columns == q.columns && v.rows == k.rows, "the key or the value", "does not fit");
  call.require(!mask || ((mask.rows == 1 || mask.rows == q.rows) &&
                         (mask.columns == 1 || mask.columns == k.rows)),
               "the mask", "does not fit the scores");
  Matrices output = q;
  output.columns = v.columns;
  op.result = like(output, result, "the result");
  op.cotangent = like(output, cotangent, "the cotangent");
  op.seeds = matrices(seeds, "the seeds", DType::int64);
  call.require(dropout >= 0 && dropout <= 1 && (seeds || dropout == 0), "dropout",
               "must be between 0 and 1, and have seeds");
  call.launch(Kernel::function(), op);
}

}  // namespace torchnnx::bindings
