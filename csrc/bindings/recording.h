// Keeps a kernel's call for later, in place of running it. That is how a compiled step gets at the
// families' kernels: it runs an op's own Python once, and afterwards changes only the addresses.
#pragma once

#include <tuple>

#include "bindings/tensor.h"
#include "core/kernels.h"

namespace torchnnx::bindings {

struct Recording {
  Launch launch;
  std::vector<std::uintptr_t> addresses;  // that the call had, in the order that `launch` takes
  py::list tensors;                       // that it was given
};

// Where this thread's calls go, if they are not to run.
inline thread_local std::vector<Recording>* recordings = nullptr;

// `visit` is called on each pointer in a kernel's argument. A new type of argument needs a line
// here.
template <class Visit>
struct Pointers {
  Visit visit;

  template <class... Fields>
  void of(Fields&... fields) {
    (in(fields), ...);
  }

  template <class T>
  void in(T*& pointer) {
    if (pointer) pointer = static_cast<T*>(visit(const_cast<std::remove_const_t<T>*>(pointer)));
  }
  template <class T, std::size_t N>
  void in(T (&items)[N]) {
    for (T& item : items) in(item);
  }
  template <class T>
  std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>> in(T&) {}
  void in(Window&) {}
  void in(Divisor&) {}
  void in(Power&) {}
  void in(JetProgram&) {}

  void in(View& x) { of(x.data); }
  void in(Operand& x) { of(x.data); }
  void in(Matrices& x) { of(x.data); }
  void in(JetArray& x) { of(x.data); }
  void in(Convolution& x) { of(x.epilogue.parameter, x.epilogue.pre_activation); }
  void in(Pointwise& x) { of(x.x, x.bias, x.parameter, x.multipliers, x.result); }
  void in(ChannelSum& x) { of(x.x, x.result); }
  void in(SlopesAndSum& x) { of(x.sum, x.z, x.cotangent, x.slopes); }
  void in(SignedScale& x) { of(x.values, x.signs, x.result); }
  void in(Resampling& x) { of(x.x, x.result); }
  void in(JetOperands& x) { of(x.operands, x.results); }
  void in(Attention& x) { of(x.point, x.direction, x.cotangent, x.seeds, x.result, x.gradient); }
  void in(Normalization& x) {
    of(x.statistics, x.x, x.weight, x.bias, x.cotangent, x.direction, x.weight_direction,
       x.bias_direction, x.value, x.gradient, x.weight_gradient, x.bias_gradient);
  }
  void in(JetStack& x) {
    of(x.jet, x.saved);
    for (JetLayer& layer : x.layers)
      of(layer.weight, layer.bias, layer.weight_gradient, layer.bias_gradient);
  }
};

template <class Tuple, class Visit>
void change_pointers(Tuple& arguments, Visit visit) {
  std::apply([&](auto&... each) { Pointers<Visit>{visit}.of(each...); }, arguments);
}

template <class... Parameters>
void record(const py::list& tensors, void (*kernel)(const Context&, Parameters...),
            const std::decay_t<Parameters>&... given) {
  std::tuple<std::decay_t<Parameters>...> arguments(given...);
  std::vector<std::uintptr_t> addresses;
  change_pointers(arguments, [&](void* pointer) {
    addresses.push_back(reinterpret_cast<std::uintptr_t>(pointer));
    return pointer;
  });
  const auto launch = [kernel, arguments](const Context& context, void* const* next) {
    auto own = arguments;
    change_pointers(own, [&](void*) { return *next++; });
    std::apply([&](const auto&... each) { kernel(context, each...); }, own);
  };
  recordings->push_back({launch, std::move(addresses), tensors});
}

}  // namespace torchnnx::bindings
