// The plans that the pooling kernels share.
#pragma once

#include "core/pooling.h"
#include "cuda/window/plan.h"

namespace torchnnx::cuda {

// The element types that get packed and strip kernels as well as the general ones.
template <class T>
constexpr bool is_tuned = std::is_same_v<T, float> || is_half_type<T>;

// Strips for the usual windows, each `Inputs` wide, or a whole stride if that is more.
template <template <class> class Over, int Inputs, int V, class Body>
bool with_pooling_strip(const Planner& planner, Body& body) {
  constexpr int kHalf = std::max(Inputs / 2, 1), kQuarter = std::max(Inputs / 4, 1);
  return planner.with_spanning<V, Over<Strip<2, 2, kHalf>>, Over<Strip<3, 2, kHalf>>,
                               Over<Strip<4, 4, kQuarter>>>(body);
}

// Threads keep four or more loads in flight: two packs of each row, or four taps of one window.
template <class T, bool kTuned = is_tuned<T>, class Body>
void with_output_plan(const Planner& planner, Body&& body) {
  using AnyWindow = OverOutputs<Strip<4, 0, 1>>;
  if constexpr (!kTuned)
    planner.with_scalars<OneOutput>(body);
  else if (planner.has_channels_innermost() ||
           !with_pooling_strip<OverOutputs, 8, 1>(planner, body))
    planner.with_channel_packs<AnyWindow, kChannelPack<T>>(body);
}

// A thread writes one pack of a row, or one pack of channels at each position of a stride.
template <class T, bool kTuned = is_tuned<T>, class Body>
void with_input_plan(const Planner& planner, Body&& body) {
  constexpr int kPack = kChannelPack<T>;
  if constexpr (!kTuned) {
    planner.with_scalars<OneInput>(body);
  } else {
    const bool has_strip = planner.has_channels_innermost()
                               ? planner.packs_channels(kPack) &&
                                     with_pooling_strip<OverInputs, 1, kPack>(planner, body)
                               : with_pooling_strip<OverInputs, kPack, 1>(planner, body);
    if (!has_strip) planner.with_channel_packs<OneInput, kPack>(body);
  }
}

}  // namespace torchnnx::cuda
