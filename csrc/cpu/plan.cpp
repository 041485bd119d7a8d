#include "cpu/plan.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "cpu/caches.h"

#ifdef TORCHNNX_SANITIZED
#include <sanitizer/asan_interface.h>
#endif

namespace torchnnx::cpu {
namespace {

// AddressSanitizer is shown only what the running kernel may reach of the arena.
#ifdef TORCHNNX_SANITIZED
constexpr int64_t kGap = kCacheLine;
void set_reachable(void* data, int64_t bytes, bool reachable) {
  (reachable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(data, bytes);
}
#else
constexpr int64_t kGap = 0;
void set_reachable(void*, int64_t, bool) {}
#endif

class Arena {
 public:
  // The smallest hole that fits, or else the end.
  int64_t take(int64_t bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole)
      if (hole->bytes >= bytes && (best == holes_.end() || hole->bytes < best->bytes)) best = hole;
    if (best == holes_.end()) {
      const bool ends_free = !holes_.empty() && holes_.back().end() == size;
      const int64_t offset = ends_free ? holes_.back().offset : size;
      if (ends_free) holes_.pop_back();
      size = offset + bytes;
      return offset;
    }
    const int64_t offset = best->offset;
    *best = {offset + bytes, best->bytes - bytes};
    if (best->bytes == 0) holes_.erase(best);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    auto next = std::find_if(holes_.begin(), holes_.end(),
                             [&](const Hole& hole) { return hole.offset > offset; });
    if (next != holes_.end() && next->offset == offset + bytes)
      bytes += next->bytes, next = holes_.erase(next);
    if (next != holes_.begin() && next[-1].end() == offset)
      next[-1].bytes += bytes;
    else
      holes_.insert(next, {offset, bytes});
  }

  int64_t size = 0;

 private:
  struct Hole {
    int64_t offset, bytes;
    int64_t end() const { return offset + bytes; }
  };
  std::vector<Hole> holes_;  // in order
};

void check(const Plan::Call& call, const Extents& buffer_bytes) {
  if (call.places.size() != call.kernel->bytes.size())
    throw std::invalid_argument("a call has the wrong number of addresses");
  for (std::size_t i = 0; i < call.places.size(); ++i) {
    const auto [buffer, offset] = call.places[i];
    const int64_t reach = call.kernel->bytes[i];
    if (buffer == Plan::kAbsolute) continue;
    const int64_t bytes = buffer_bytes.at(buffer);
    if (reach > 0 && (offset < 0 || reach > bytes - offset))
      throw std::invalid_argument("a call reaches outside its buffer");
  }
}

}  // namespace

Plan::Plan(const Extents& buffer_bytes, const std::vector<Section>& sections) {
  constexpr int64_t kUnplaced = -1;
  std::vector<const Call*> last_call(buffer_bytes.size());
  for (const Section& section : sections)
    for (const Call& call : section.calls) {
      check(call, buffer_bytes);
      most_addresses_ = std::max(most_addresses_, call.places.size());
      for (const Place& place : call.places)
        if (place.buffer != kAbsolute) last_call[place.buffer] = &call;
    }
  const auto room = [&](int buffer) {
    return round_up<int64_t>(std::max<int64_t>(buffer_bytes[buffer], 1), kCacheLine) + kGap;
  };
  Arena arena;
  Extents offsets(buffer_bytes.size(), kUnplaced);
  std::vector<int> bases(buffer_bytes.size(), kArena);
  for (const Section& section : sections) {
    Bound& bound = sections_.emplace_back();
    for (const int buffer : section.given) {
      bases.at(buffer) = static_cast<int>(bound.bytes.size());
      bound.bytes.push_back(buffer_bytes[buffer]);
    }
    for (const Call& call : section.calls) {
      bound.kernels.push_back(call.kernel);
      for (const auto [buffer, offset] : call.places) {
        const int base = buffer == kAbsolute ? kAbsolute : bases[buffer];
        if (base == kArena && offsets[buffer] == kUnplaced)
          offsets[buffer] = arena.take(room(buffer));
        bound.addresses.push_back({base, offset + (base == kArena ? offsets[buffer] : 0)});
      }
      for (const auto [buffer, offset] : call.places)
        if (buffer != kAbsolute && last_call[buffer] == &call && offsets[buffer] != kUnplaced)
          arena.give_back(std::exchange(offsets[buffer], kUnplaced), room(buffer));
    }
    for (const int buffer : section.given) bases[buffer] = kArena;
  }
  arena_bytes_ = arena.size;
}

void Plan::run(const Context& context, std::size_t section, void* arena, void* const* given,
               std::vector<double>* seconds) const {
  using Clock = std::chrono::steady_clock;
  const Bound& bound = sections_[section];
  std::vector<void*> addresses(most_addresses_);
  const Address* next = bound.addresses.data();
  struct Restore {
    void* arena;
    int64_t bytes;
    ~Restore() { set_reachable(arena, bytes, true); }
  } const restore{arena, arena_bytes_};
  for (const auto& kernel : bound.kernels) {
    set_reachable(arena, arena_bytes_, false);
    for (std::size_t i = 0; i < kernel->bytes.size(); ++i) {
      const auto [base, offset] = *next++;
      void* const start = base == kArena ? arena : base == kAbsolute ? nullptr : given[base];
      addresses[i] = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(start) + offset);
      if (base == kArena) set_reachable(addresses[i], kernel->bytes[i], true);
    }
    const Clock::time_point start = seconds ? Clock::now() : Clock::time_point{};
    kernel->launch(context, addresses.data());
    if (seconds) seconds->push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
}

}  // namespace torchnnx::cpu
