// What the direct convolution kernels share: how channels and taps are divided among threads.
#pragma once

#include "core/convolution.h"
#include "cuda/window/plan.h"

namespace torchnnx::cuda {

void forward(const Context&, const Convolution&, const View& x, const View& weight,
             const View& bias, const View& y);
void data_grad(const Context&, const Convolution&, const View& y, const View& weight,
               const View& bias, const View& x);
constexpr int kBlockChannels = 4;
constexpr int kStripLength = 4;

// A thread computes Results channels from Sources channels at a time. With several sources the
// layer is depthwise, and each feeds the result in its own lane.
template <int Sources, int Results>
struct Lanes {
  static constexpr int kSources = Sources, kResults = Results;

  TORCHNNX_INLINE static constexpr int source_of(int result) { return Sources > 1 ? result : 0; }
};
using OneChannel = Lanes<1, 1>;
using SharedSource = Lanes<1, kBlockChannels>;
using SideBySide = Lanes<kBlockChannels, kBlockChannels>;

// The channels of one group, on the side that is summed over and on the other.
struct Groups {
  int64_t count, sources, results;
};

// Cuts each group's result channels into blocks, one per thread.
template <class L, class I>
class ChannelBlocks {
 public:
  struct Block {
    I source, result, valid;  // its group's first source, its first result, and how many exist
  };

  explicit ChannelBlocks(const Groups& groups)
      : sources(groups.sources),
        results_(groups.results * L::kSources),
        per_group_(ceil_div<int64_t>(results_, L::kResults)) {
    count = groups.count / L::kSources * per_group_.divisor();
  }

  bool are_whole() const { return results_ % L::kResults == 0; }

  TORCHNNX_DEVICE Block operator[](I block) const {
    const I first = per_group_.split_off(block) * L::kResults;
    return {block * sources * L::kSources, block * results_ + first, results_ - first};
  }

  I count, sources;

 private:
  I results_;
  Divider<I> per_group_;
};

template <class WalkType, class LanesType, class I>
struct Choice {
  using Walk = WalkType;
  using L = LanesType;
  using Index = I;
  using P = Plan<Walk, L::kSources, I>;
};

// The walks of one direction: a general one, and fixed strips, narrowest first for each stride.
template <class General, class... Fixed>
struct Walks {};

template <int Taps, int Stride>
using OutputStrip = OverOutputs<Strip<Taps, Stride, kStripLength>>;
using OutputWalks = Walks<OutputStrip<1, 0>, OutputStrip<3, 1>, OutputStrip<5, 1>,
                          OutputStrip<7, 1>, OutputStrip<3, 2>, OutputStrip<5, 2>>;

template <int Taps>
using InputStrip = OverInputs<Strip<Taps, 2, kStripLength / 2>>;
using InputWalks = Walks<OneInput, InputStrip<3>, InputStrip<5>>;

// Calls body(Choice{}). float64 and huge tensors take the general walk, which keeps the build
// short. Over outputs, a kernel wider than every strip takes the widest in several steps.
template <class T, class General, class... Fixed, class Body>
void choose(Walks<General, Fixed...>, const Planner& planner, const WindowAxis& width,
            const Groups& groups, Body&& body) {
  if (!planner.is_narrow()) return body(Choice<General, OneChannel, int64_t>{});
  const auto with_lanes = [&](auto lanes) {
    using L = decltype(lanes);
    if constexpr (!std::is_same_v<T, double>) {
      if (((Fixed::Strip::spans(width) && (body(Choice<Fixed, L, int>{}), true)) || ...)) return;
      if constexpr (!std::is_same_v<General, OneInput>) {
        if (OutputStrip<7, 1>::Strip::serves(width))
          return body(Choice<OutputStrip<7, 1>, L, int>{});
        if (OutputStrip<5, 2>::Strip::serves(width))
          return body(Choice<OutputStrip<5, 2>, L, int>{});
      }
    }
    body(Choice<General, L, int>{});
  };
  if (groups.results > 1) return with_lanes(SharedSource{});
  if (groups.sources == 1 && planner.packs_channels(kBlockChannels))
    return with_lanes(SideBySide{});
  with_lanes(OneChannel{});
}

}  // namespace torchnnx::cuda
