// Python's entry to the pooling kernels.
#pragma once

#include <cmath>

#include "bindings/call.h"

namespace torchnnx::bindings {

// A window with at least one element on each side, and a call that uses it.
class WindowCall : public Call {
 public:
  WindowCall(const char* function, const Tensor& lead, const Numbers& numbers)
      : Call(function, lead), window(Call::window(numbers)) {
    for (const WindowAxis& axis : window.axis)
      require(axis.input > 0 && axis.output > 0, "window",
              "needs a positive input and output size");
  }

  const Window window;
};

// Checks each tensor against those before it: one batch size, channel count and layout.
class PoolingCall : public WindowCall {
 public:
  using WindowCall::WindowCall;

  View input(const OptionalTensor& tensor, const char* name) {
    return operand(tensor, name, &WindowAxis::input, {});
  }
  View output(const OptionalTensor& tensor, const char* name, std::optional<DType> dtype = {}) {
    return operand(tensor, name, &WindowAxis::output, dtype);
  }
  View winners(const OptionalTensor& tensor) {
    require(window.taps() <= kMostTaps, "window", "has too many elements");
    return output(tensor, "winners", winner_dtype(window.taps()));
  }

  void require_wide_float(const Tensor& x) const {
    require(x.dtype == DType::float32 || x.dtype == DType::float64, "x",
            "must be float32 or float64");
  }
  Power power(const Tensor& x, double exponent, bool odd) const {
    require_wide_float(x);
    require(std::abs(exponent) < 0x1p101, "exponent", "is out of range");
    return {exponent, odd};
  }

 private:
  View operand(const OptionalTensor& tensor, const char* name, int64_t WindowAxis::* field,
               std::optional<DType> dtype) {
    if (!tensor) return {};
    const View result = view(*tensor, name, window, field, dtype);
    if (!first_) first_ = result;
    require(result.batch() == first_->batch() && result.channels() == first_->channels(), name,
            "differs from the other tensors in batch size or channels");
    contiguous_ &= result.is_contiguous();
    channels_last_ &= result.is_channels_last();
    require(contiguous_ || channels_last_, "the tensors",
            "must be all contiguous or all channels-last");
    return result;
  }

  std::optional<View> first_;
  bool contiguous_ = true, channels_last_ = true;
};

template <class Kernel>
void maxpool(const Tensor& y, const OptionalTensor& winners, const Tensor& x,
             const Numbers& window) {
  PoolingCall call(Kernel::name(), x, window);
  call.run(y, Kernel::function(), call.window, call.input(x, "x"), call.output(y, "y"),
           call.winners(winners));
}

template <class Kernel>
void maxpool_gather(const Tensor& y, const Tensor& x, const Tensor& winners,
                    const Numbers& window) {
  PoolingCall call(Kernel::name(), x, window);
  call.require_floating();
  call.run(y, Kernel::function(), call.window, call.input(x, "values"), call.winners(winners),
           call.output(y, "the result"));
}

template <class Kernel>
void maxpool_scatter(const Tensor& x, const Tensor& y, const Tensor& winners,
                     const Numbers& window) {
  PoolingCall call(Kernel::name(), y, window);
  call.require_floating();
  call.run(x, Kernel::function(), call.window, call.output(y, "values"), call.winners(winners),
           call.input(x, "the result"));
}

template <class Kernel>
void maxpool_indices(const Tensor& indices, const Tensor& winners, const Numbers& window) {
  PoolingCall call(Kernel::name(), winners, window);
  double pixels = 1;
  for (const WindowAxis& axis : call.window.axis) pixels *= axis.input;
  call.require(pixels < 0x1p62, "window", "has too large an input");
  call.run(indices, Kernel::function(), call.window, call.winners(winners),
           call.output(indices, "indices", DType::int64));
}

template <class Kernel>
void meanpool(const Tensor& y, const Tensor& x, const Numbers& window, bool include_padding,
              int64_t divisor) {
  PoolingCall call(Kernel::name(), x, window);
  call.require_floating();
  call.run(y, Kernel::function(), call.window, Divisor{include_padding, divisor},
           call.input(x, "x"), call.output(y, "y"));
}

template <class Kernel>
void meanpool_transpose(const Tensor& x, const Tensor& y, const Numbers& window,
                        bool include_padding, int64_t divisor) {
  PoolingCall call(Kernel::name(), y, window);
  call.require_floating();
  call.run(x, Kernel::function(), call.window, Divisor{include_padding, divisor},
           call.output(y, "y"), call.input(x, "x"));
}

template <class Kernel>
void lpnormpool(const Tensor& y, const Tensor& scale, const Tensor& x, const Numbers& window,
                double p) {
  PoolingCall call(Kernel::name(), x, window);
  call.require_wide_float(x);
  call.require(p >= 1 && p <= 0x1p100, "p", "is out of range");
  call.run(y, Kernel::function(), call.window, p, call.input(x, "x"), call.output(y, "y"),
           call.output(scale, "scale"));
}

template <class Kernel>
void power_gather(const Tensor& y, const OptionalTensor& values, const Tensor& x,
                  const OptionalTensor& scale, const Numbers& window, double exponent, bool odd) {
  PoolingCall call(Kernel::name(), x, window);
  call.run(y, Kernel::function(), call.window, call.power(x, exponent, odd),
           call.input(values, "values"), call.input(x, "x"), call.output(scale, "scale"),
           call.output(y, "y"));
}

template <class Kernel>
void power_scatter(const Tensor& result, const Tensor& values, const Tensor& x,
                   const OptionalTensor& scale, const Numbers& window, double exponent, bool odd) {
  PoolingCall call(Kernel::name(), x, window);
  call.run(result, Kernel::function(), call.window, call.power(x, exponent, odd),
           call.output(values, "values"), call.input(x, "x"), call.output(scale, "scale"),
           call.input(result, "the result"));
}

}  // namespace torchnnx::bindings
