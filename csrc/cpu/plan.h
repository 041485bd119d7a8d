// A list of bound kernel calls, and the places of their buffers in one arena.
#pragma once

#include <memory>

#include "core/runner.h"

namespace torchnnx::cpu {

struct BoundKernel {
  Launch launch;
  Extents bytes;  // that it reaches from each address
};

class Plan {
 public:
  static constexpr int kAbsolute = -1;  // in place of a buffer: the offset is an address

  struct Place {
    int buffer;
    int64_t offset;
  };
  struct Call {
    std::shared_ptr<const BoundKernel> kernel;
    std::vector<Place> places;
  };
  // Calls that run in one go, on buffers of the caller's. Any other buffer lies in the arena.
  struct Section {
    std::vector<int> given;
    std::vector<Call> calls;
  };

  // Throws if a call would reach outside a buffer.
  Plan(const Extents& buffer_bytes, const std::vector<Section>& sections);

  int64_t arena_bytes() const { return arena_bytes_; }
  const Extents& given_bytes(std::size_t section) const { return sections_.at(section).bytes; }

  // Threads may run a plan together, each with its own arena. `seconds` gets each call's time.
  void run(const Context& context, std::size_t section, void* arena, void* const* given,
           std::vector<double>* seconds = nullptr) const;

 private:
  struct Address {
    int base;  // an index of `given`, kAbsolute or kArena
    int64_t offset;
  };
  struct Bound {
    Extents bytes;
    std::vector<std::shared_ptr<const BoundKernel>> kernels;
    std::vector<Address> addresses;  // of one kernel after the other
  };
  static constexpr int kArena = -2;

  std::vector<Bound> sections_;
  int64_t arena_bytes_ = 0;
  std::size_t most_addresses_ = 0;
};

}  // namespace torchnnx::cpu
