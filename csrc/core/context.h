// Where and how one kernel call runs.
#pragma once

#include <cstddef>
#include <functional>

namespace torchnnx {

struct Context {
  int threads = 1;  // CPU, like the two below
  bool has_bfloat16_products = false;
  double* saved_products = nullptr;  // optional: grows by what fast algorithms did not multiply

  int device = 0;  // CUDA, like the two below
  void* stream = nullptr;
  // Device memory from the caller's allocator, valid for the work that this call enqueues.
  std::function<void*(std::size_t bytes)> scratch;
};

}  // namespace torchnnx
