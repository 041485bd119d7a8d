// The checks that stand between Python and a kernel: whatever passes them is safe to run.
#pragma once

#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "bindings/backend.h"
#include "bindings/numbers.h"
#include "bindings/recording.h"
#include "core/window.h"

namespace torchnnx::bindings {

using OptionalTensor = std::optional<Tensor>;

// One call of a kernel, on the device of the `lead` tensor.
class Call {
 public:
  Call(const char* function, const Tensor& lead) : function_(function), lead_(lead) {
    require(lead.device_type == backend::kDeviceType, "a tensor", "is on the wrong device");
  }

  void require(bool condition, const char* subject, const char* complaint) const {
    if (!condition) refuse(subject, complaint);
  }

  void require_floating() const {
    require(is_floating(lead_.dtype), "the input", "must have a floating-point dtype");
  }

  void check(const Tensor& tensor, const char* name, DType dtype) const {
    require(tensor.device_type == lead_.device_type && tensor.device == lead_.device, name,
            "is on another device than the input");
    require(tensor.dtype == dtype, name, "has the wrong dtype");
    require(tensor.is_aligned() || tensor.numel() == 0, name,
            "is not aligned to the size of its elements");
    if (recordings_) checked_.push_back(tensor.object);
  }

  Window window(const Numbers& numbers) const {
    constexpr int64_t kLargest = int64_t{1} << 48;
    require(numbers.rank <= kAxes, "window", "must have at most 3 axes");
    Window window;
    window.rank = static_cast<int>(numbers.rank);
    double taps = 1;
    for (int i = 0; i < window.rank; ++i) {
      const auto& n = numbers.values[i];
      for (const int64_t number : n)
        require(number >= 0 && number < kLargest, "window", "holds a number out of range");
      const WindowAxis axis{n[0], n[1], n[2], n[3], n[4], n[5], n[6]};
      require(axis.kernel > 0 && axis.stride > 0 && axis.dilation > 0, "window",
              "needs a positive kernel size, stride and dilation");
      taps *= axis.kernel;
      const double reach = 1.0 * axis.output * axis.stride + 1.0 * axis.kernel * axis.dilation;
      require(reach < kLargest && taps < kLargest, "window", "is too large");
      window.axis[kAxes - window.rank + i] = axis;
    }
    return window;
  }

  // A (N, C, *spatial) tensor whose spatial sizes are the window's `field`.
  View view(const Tensor& tensor, const char* name, const Window& window,
            int64_t WindowAxis::* field, std::optional<DType> dtype = {}) const {
    check(tensor, name, dtype.value_or(lead_.dtype));
    require(tensor.rank == 2 + window.rank, name, "has the wrong number of axes");
    View view{tensor.data, tensor.dtype, {1, 1, 1, 1, 1}, {}};
    for (int axis = 0; axis < tensor.rank; ++axis) {
      const int slot = axis < 2 ? axis : axis + kAxes - window.rank;
      view.size[slot] = tensor.sizes[axis];
      view.stride[slot] = tensor.strides[axis];
    }
    for (int axis = 0; axis < kAxes; ++axis)
      require(view.size[2 + axis] == window.axis[axis].*field, name, "does not fit the window");
    return view;
  }

  // One value per channel, as a (1, channels) view with null data if there is none.
  View per_channel(const OptionalTensor& tensor, const char* name, int64_t channels) const {
    if (!tensor) return {};
    check(*tensor, name, lead_.dtype);
    require(tensor->rank == 1 && tensor->sizes[0] == channels, name,
            "must have one element per channel");
    return {tensor->data, tensor->dtype, {1, channels, 1, 1, 1}, {0, tensor->strides[0]}};
  }

  void require_dense(const View& view, const char* name) const {
    require(view.is_contiguous() || view.is_channels_last(), name,
            "must be contiguous or channels-last");
  }

  // Launches the kernel unless `result` is empty. Only this result may be a user's tensor, at any
  // address: a kernel's other results must come from torch's allocator.
  template <class Kernel, class... Arguments>
  void run(const Tensor& result, Kernel kernel, const Arguments&... arguments) const {
    if (result.numel() == 0) return;
    backend::prepare_result(result);
    launch(kernel, arguments...);
    if (result.stand_in) result.stand_in->write_back();
  }

  // Calls kernel(context, arguments...) without the GIL, or records that call for a plan.
  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, const Arguments&... arguments) const {
    if (recordings_) return record(py::cast(checked_), kernel, arguments...);
    launch_now(kernel, arguments...);
  }

  // For a kernel that no plan has.
  template <class Kernel, class... Arguments>
  void launch_now(Kernel kernel, const Arguments&... arguments) const {
    const Context context = backend::context_for(lead_);
    const py::gil_scoped_release released;
    kernel(context, arguments...);
  }

 private:
  [[noreturn]] __attribute__((noinline)) void refuse(const char* subject,
                                                     const char* complaint) const {
    throw py::value_error(std::string(function_) + ": " + subject + " " + complaint);
  }

  const char* function_;
  const Tensor& lead_;
  const std::vector<Recording>* recordings_ = recordings;
  mutable std::vector<py::handle> checked_;  // while recording
};

}  // namespace torchnnx::bindings
