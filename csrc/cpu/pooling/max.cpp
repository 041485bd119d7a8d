// Each window's maximum and its winner.
#include "core/pooling.h"
#include "cpu/pooling/adjoining.h"
#include "cpu/pooling/sweep.h"

namespace torchnnx::TORCHNNX_ISA::pooling {
namespace {

// blend(wins, later, winner), for tap numbers that grow and fit in 32 bits.
template <class M>
TORCHNNX_INLINE M updated(M winner, M wins, M later) {
  if constexpr (kMaskRegisters) return blend(wins, later, winner);
  const auto a = bit_cast<Vec<std::int32_t>>(winner), b = bit_cast<Vec<std::int32_t>>(wins & later);
  return bit_cast<M>(a > b ? a : b);
}

// W is void if no winners are recorded. With kCarries, each source is itself the maximum along
// later axes, and comes with that part of its tap's number.
template <class A, class W, bool kCarries>
struct Maximum {
  const A* x;
  const std::int32_t* carried;
  A* y;
  W* winners;
  A lowest;

  template <class Place>
  TORCHNNX_INLINE Numbers<A> number(Place source, const Tap& tap) const {
    const auto own = splat<Numbers<A>>(tap.number);
    return kCarries ? own + source.template read_winners<A>(carried) : own;
  }

  template <class Place>
  TORCHNNX_INLINE void put(Place target, Vec<A> best, Numbers<A> winner) const {
    target.write(y, best);
    if constexpr (!std::is_void_v<W>) target.template write_winners<A>(winners, winner);
  }

  // Comparisons pass over a NaN that is not the first tap. Where a sum of the taps shows that there
  // may be one, this corrects what was stored.
  template <class G>
  __attribute__((noinline)) static void prefer_nans(Maximum rule, G group) {
    Vec<A> best = group.target(0).read(rule.y);
    Numbers<A> winner{};
    if constexpr (!std::is_void_v<W>)
      winner = group.target(0).template read_winners<A>(rule.winners);
    for (const Tap& tap : group.taps) {
      const Vec<A> value = group.source(0, tap).read(rule.x);
      best = blend(value != value, value, best);
      winner = blend(value != value, rule.number(group.source(0, tap), tap), winner);
    }
    rule.put(group.target(0), best, winner);
  }

  template <class G, int N = G::kSize>
  TORCHNNX_INLINE void operator()(const G& group) const {
    const auto none = splat<Numbers<A>>(kNoWinner);
    if (__builtin_expect(group.taps.empty(), 0)) {
      for (int i = 0; i < N; ++i) put(group.target(i), splat<Vec<A>>(lowest), none);
      return;
    }
    Vec<A> best[N], total{};
    Numbers<A> winner[N];
    const Tap& first = *group.taps.first;
    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) {
      best[i] = group.source(i, first).read(x);
      winner[i] = number(group.source(i, first), first);
    }
    for (const Tap& tap : Taps{&first + 1, group.taps.last}) {
      Vec<A> sum;
      TORCHNNX_UNROLL
      for (int i = 0; i < N; ++i) {
        const Vec<A> value = group.source(i, tap).read(x);
        const Vec<A> larger = value > best[i] ? value : best[i];
        winner[i] = updated(winner[i], larger > best[i], number(group.source(i, tap), tap));
        best[i] = larger;
        if constexpr (std::is_floating_point_v<A>) sum = i == 0 ? value : sum + value;
      }
      if constexpr (std::is_floating_point_v<A>) total += sum;
    }

    TORCHNNX_UNROLL
    for (int i = 0; i < N; ++i) {
      // An axis without a real tap leaves all of a window's sources without a winner.
      if constexpr (kCarries)
        winner[i] |= group.source(i, first).template read_winners<A>(carried) < 0;

      put(group.target(i), best[i], winner[i]);
    }
    if (__builtin_expect(any(total != total), 0))
      for (int i = 0; i < N; ++i) prefer_nans(*this, group.member(i));
  }
};

template <class A, class W>
void find_along(Tile& tile, const Pass& pass, const A* x, const std::int32_t* carried, A* y,
                W* winners, A lowest) {
  if (carried)
    sweep<A>(tile, pass, Maximum<A, W, true>{x, carried, y, winners, lowest});
  else
    sweep<A>(tile, pass, Maximum<A, W, false>{x, carried, y, winners, lowest});
}

// Rows come before columns in a tap's number, so the best of the rows' winners is the window's.
template <class A>
void find_maxima(Tile& tile, const View& x, const View& y, const View& winners, A lowest) {
  Pass passes[kAxes];
  const int count = tile.separated_passes(passes);
  const A* source = tile.read<A>(x, kInput);
  const std::int32_t* carried = nullptr;
  for (int i = 0; i < count; ++i) {
    const Pass& pass = passes[i];
    const bool last = i == count - 1;
    A* target = last ? tile.write<A>(y, kOutput) : tile.temporary<A>(pass.target_pixels);
    if (!winners.data) {
      sweep<A>(tile, pass, Maximum<A, void, false>{source, nullptr, target, nullptr, lowest});
    } else if (last && winners.dtype == DType::uint8) {
      find_along(tile, pass, source, carried, target, tile.write_winners<std::uint8_t>(winners),
                 lowest);
    } else {
      std::int32_t* found = last ? tile.write_winners<std::int32_t>(winners)
                                 : tile.temporary<std::int32_t>(pass.target_pixels);
      find_along(tile, pass, source, carried, target, found, lowest);
      carried = found;
    }
    source = target;
  }
}

}  // namespace

void maxpool(const Context& context, const Window& window, const View& x, const View& y,
             const View& winners) {
  if (adjoining::maxpool(context, window, x, y, winners)) return;
  with_any_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    using A = Computed<T>;
    A lowest = -std::numeric_limits<A>::infinity();
    if constexpr (std::is_integral_v<T>) lowest = std::numeric_limits<T>::min();
    for_each_tile(context, window, x, y, Direction::forward,
                  [&](Tile& tile) { find_maxima(tile, x, y, winners, lowest); });
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::pooling
