// States the forward pass and the data gradient as filterings.
#include "cuda/convolution/filtering.h"

namespace torchnnx::cuda {
namespace {

// The axes of the packed weights, fastest first.
struct PackedAxes {
  Divider<int64_t> result, group, width, height, depth;
};

template <class T>
TORCHNNX_KERNEL void copy_filters(Filters filters, PackedAxes axes, int64_t count,
                                  Accumulator<T>* packed) {
  for (int64_t item : GridStride<int64_t>(count)) {
    int64_t rest = item;
    const int64_t result = axes.result.split_off(rest);
    int64_t offset = result * filters.result_stride;
    offset += axes.group.split_off(rest) * filters.group_stride;
    offset += axes.width.split_off(rest) * filters.tap_stride[2];
    offset += axes.height.split_off(rest) * filters.tap_stride[1];
    offset += axes.depth.split_off(rest) * filters.tap_stride[0];
    offset += rest * filters.source_stride;
    const T* const weights = static_cast<const T*>(filters.data);
    packed[item] =
        result < filters.groups.results ? static_cast<Accumulator<T>>(weights[offset]) : 0;
  }
}

Filters filters_of(const View& weight, int64_t groups) {
  const int64_t results = weight.size[0] / groups;
  return {weight.data,
          weight.dtype,
          {groups, weight.size[1], results},
          results * weight.stride[0],
          weight.stride[0],
          weight.stride[1],
          {weight.stride[2], weight.stride[3], weight.stride[4]}};
}

// At stride 1, the transpose of a convolution is a convolution with the mirrored filters.
void mirror(Window& window, Filters& filters) {
  for (int i = 0; i < kAxes; ++i) {
    WindowAxis& axis = window.axis[i];
    std::swap(axis.input, axis.output);
    axis.low = axis.extent() - 1 - axis.low;
    if (filters.data)
      filters.data = static_cast<const char*>(filters.data) +
                     (axis.kernel - 1) * filters.tap_stride[i] * size_of(filters.dtype);
    filters.tap_stride[i] = -filters.tap_stride[i];
  }
}

}  // namespace

const void* pack_filters(const Context& context, const Window& window, const Filters& filters,
                         int64_t results) {
  using Size = Divider<int64_t>;
  const PackedAxes axes{Size(results), Size(filters.groups.count), Size(window.axis[2].kernel),
                        Size(window.axis[1].kernel), Size(window.axis[0].kernel)};
  const int64_t count = filters.groups.sources * window.taps() * filters.groups.count * results;
  return with_float_type(filters.dtype, [&](auto element) -> const void* {
    using A = Accumulator<decltype(element)>;
    A* const packed = static_cast<A*>(context.scratch(count * sizeof(A)));
    launch(context, copy_filters<decltype(element)>, grid_for(count), filters, axes, count, packed);
    return packed;
  });
}

// Python runs the im2col algorithm itself, so the kernels are direct whatever `algorithm` says.
void convolution::conv(const Context& context, const Convolution& convolution, const View& x,
                       const View& weight, const View& bias, const View& y) {
  filter_over_outputs(context, {convolution.window, filters_of(weight, convolution.groups), x, bias,
                                y, convolution.epilogue});
}

void convolution::conv_data_grad(const Context& context, const Convolution& convolution,
                                 const View& y, const View& weight, const View& bias,
                                 const View& x) {
  Filtering call{convolution.window, filters_of(weight, convolution.groups), y, bias, x, {}};
  std::swap(call.filters.groups.sources, call.filters.groups.results);
  std::swap(call.filters.source_stride, call.filters.result_stride);
  for (const WindowAxis& axis : call.window.axis)
    if (axis.stride > 1) return filter_over_inputs(context, call);
  mirror(call.window, call.filters);
  filter_over_outputs(context, call);
}

}  // namespace torchnnx::cuda
