// Python's entry to im2col and col2im.
#pragma once

#include "bindings/pooling.h"

namespace torchnnx::bindings {

// An image and its columns, (N, C * taps, *output), checked against each other.
struct ColumnOperands {
  View x, columns;

  ColumnOperands(const WindowCall& call, const Tensor& x_tensor, const Tensor& columns_tensor)
      : x(call.view(x_tensor, "x", call.window, &WindowAxis::input)),
        columns(call.view(columns_tensor, "columns", call.window, &WindowAxis::output)) {
    call.require_floating();
    const int64_t taps = call.window.taps();
    call.require(columns.batch() == x.batch() && columns.channels() % taps == 0 &&
                     columns.channels() / taps == x.channels(),
                 "columns", "does not fit the batch size, the channels and the window");
    call.require(x.is_contiguous() && columns.is_contiguous(), "x and columns",
                 "must be contiguous");
  }
};

template <class Kernel>
void im2col(const Tensor& columns, const Tensor& x, const Numbers& window) {
  const WindowCall call(Kernel::name(), x, window);
  const ColumnOperands views(call, x, columns);
  call.run(columns, Kernel::function(), call.window, views.x, views.columns);
}

template <class Kernel>
void col2im(const Tensor& x, const Tensor& columns, const Numbers& window) {
  const WindowCall call(Kernel::name(), columns, window);
  const ColumnOperands views(call, x, columns);
  call.run(x, Kernel::function(), call.window, views.columns, views.x);
}

}  // namespace torchnnx::bindings
