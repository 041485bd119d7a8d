// Keeps exact zeros exact under Winograd's transforms. They add terms that are meant to cancel, and
// so would leave a rounding error where a direct sum has nothing but products with zero.
#pragma once

#include "cpu/convolution/winograd_squares.h"

namespace torchnnx::TORCHNNX_ISA::convolution::winograd {

// The forward pass and the data gradient. A transformed result depends on no input outside its own
// window, so only a patch with both zero and other weights needs care: it is summed directly.
template <class A, int R>
struct MaskedPatch {
  int64_t phase, offset;  // as in its Patch
  int64_t input, output;  // within the group
  A weights[R][R];

  // Adds its terms to the sums of one square.
  TORCHNNX_INLINE void add(const A* inputs, const Point& input_steps, A* sums,
                           const Point& sum_steps) const {
    A terms[2][2] = {};
    TORCHNNX_UNROLL
    for (int tap = 0; tap < R * R; ++tap) {
      const int h = tap / R, w = tap % R;
      if (weights[h][w] == 0) continue;
      TORCHNNX_UNROLL
      for (int at = 0; at < 4; ++at)
        terms[at / 2][at % 2] +=
            weights[h][w] * inputs[(h + at / 2) * input_steps[2] + (w + at % 2) * input_steps[3]];
    }
    TORCHNNX_UNROLL
    for (int at = 0; at < 4; ++at)
      sums[at / 2 * sum_steps[2] + at % 2 * sum_steps[3]] += terms[at / 2][at % 2];
  }
};
template <class A, int R>
using MaskedPatches = std::vector<MaskedPatch<A, R>>;

// The lanes in which some of the R x R vectors read(h, w) are zero, but not all.
template <int R, class Read>
TORCHNNX_INLINE auto partly_zero(Read read) {
  Mask<decltype(read(0, 0))> zeros{};
  TORCHNNX_UNROLL
  for (int tap = 0; tap < R * R; ++tap) zeros -= read(tap / R, tap % R) == 0;
  return (zeros > 0) & (zeros < R * R);
}

// Moves those lanes from `weights`, whose taps are `pitch` apart, to `masked`, and leaves zeros.
// `place` says where the first lane belongs.
template <class A, int R>
__attribute__((noinline)) void set_aside(MaskedPatch<A, R> place, const Patch<R>& patch, A* weights,
                                         int64_t pitch, MaskedPatches<A, R>& masked) {
  const auto lanes =
      partly_zero<R>([&](int h, int w) { return load(weights + patch.taps[h][w] * pitch); });
  for (int lane = 0; lane < kLanes<A>; ++lane, ++place.output) {
    if (!lanes[lane]) continue;
    for (int h = 0; h < R; ++h)
      for (int w = 0; w < R; ++w)
        place.weights[h][w] = std::exchange(weights[patch.taps[h][w] * pitch + lane], A{});
    masked.push_back(place);
  }
}

// The filter gradient. A tap is idle until it meets an input and a cotangent that are both not
// zero, and the sum of one that stays idle is set to 0. Dense data end the search within the first
// few squares.
template <class A, int R>
class IdleTaps {
 public:
  // A channels-last tile: where its squares begin, and the steps within one.
  struct Squares {
    const A* data;
    const std::vector<int64_t>& offsets;
    const Point& steps;
  };

  IdleTaps(const std::vector<Patch<R>>& patches, int64_t most_inputs, int64_t most_outputs)
      : patches_(patches),
        x_pitch_(round_up(most_inputs, L)),
        y_pitch_(round_up(most_outputs, L)),
        idle_(patches.size() * most_inputs * y_pitch_),
        x_bits_((R + 1) * (R + 1) * x_pitch_),
        y_bits_(4 * y_pitch_) {}

  // Makes all taps of a block idle.
  void restart(int64_t inputs, int64_t outputs) {
    inputs_ = inputs, outputs_ = outputs, some_are_idle_ = true;
    Word* idle = idle_.data();
    for (std::size_t row = 0; row < patches_.size() * inputs; ++row, idle += y_pitch_)
      for (int64_t output = 0; output < outputs; output += L)
        store(idle + output, as_words(iota<Words>() < Word(outputs - output)) & kAllTaps);
  }

  void look_at(const Squares& x, const Squares& y) {
    const int64_t total = y.offsets.size();
    for (int64_t first = 0; first < total && some_are_idle_; first += kBits) {
      const Range squares{first, std::min(kBits, total - first)};
      mark<2>(y, 0, squares, outputs_, y_bits_.data(), y_pitch_);
      some_are_idle_ = false;
      Word* idle = idle_.data();
      for (const Patch<R>& patch : patches_) {
        mark<R + 1>(x, patch.offset, squares, inputs_, x_bits_.data(), x_pitch_);
        for (int64_t input = 0; input < inputs_; ++input, idle += y_pitch_)
          some_are_idle_ |= wake(idle, &x_bits_[input]);
      }
    }
  }

  // The sums are [input][tap][output], with `pitch` to a tap.
  void zero_their_sums(A* sums, int64_t taps, int64_t pitch) const {
    if (!some_are_idle_) return;
    const Word* idle = idle_.data();
    for (const Patch<R>& patch : patches_)
      for (int64_t input = 0; input < inputs_; ++input, idle += y_pitch_)
        for (int64_t output = 0; output < outputs_; output += L) {
          const Words bits = load(idle + output);
          if (!any(bits != 0)) continue;
          for (int tap = 0; tap < R * R; ++tap) {
            A* const at = sums + (input * taps + patch.taps[tap / R][tap % R]) * pitch + output;
            store(at, (bits >> tap & 1) != 0 ? Vec<A>{} : load(at));
          }
        }
  }

 private:
  using Word = std::conditional_t<sizeof(A) == 8, std::uint64_t, std::uint32_t>;
  using Words = Vec<Word>;
  static constexpr int64_t L = kLanes<A>, kBits = 8 * sizeof(Word);
  static constexpr Word kAllTaps = (1 << R * R) - 1;

  static TORCHNNX_INLINE Words as_words(Mask<Words> mask) { return bit_cast<Words>(mask); }

  // For each pixel of a square and each channel, a bit for each square in which that is not zero.
  template <int Side>
  static void mark(const Squares& tile, int64_t offset, Range squares, int64_t channels, Word* bits,
                   int64_t pitch) {
    const int64_t* const offsets = tile.offsets.data() + squares.first;
    const int64_t across = tile.steps[3];
    for (int h = 0; h < Side; ++h)
      for (int64_t channel = 0; channel < channels; channel += L) {
        const A* const from = tile.data + offset + h * tile.steps[2] + channel;
        Words row[Side] = {};
        for (int64_t square = 0; square < squares.count; ++square) {
          TORCHNNX_UNROLL
          for (int w = 0; w < Side; ++w)
            row[w] += row[w] - bit_cast<Words>(load(from + offsets[square] + w * across) != 0);
        }
        TORCHNNX_UNROLL
        for (int w = 0; w < Side; ++w) store(bits + (h * Side + w) * pitch + channel, row[w]);
      }
  }

  // Clears the taps of one input that meet something in the marked squares. Returns whether some
  // are left.
  bool wake(Word* idle, const Word* x_bits) const {
    Word in_any_pixel = 0;
    for (int pixel = 0; pixel < (R + 1) * (R + 1); ++pixel)
      in_any_pixel |= x_bits[pixel * x_pitch_];
    Words left{};
    for (int64_t output = 0; output < outputs_; output += L) {
      Words taps = load(idle + output);
      for (int at = 0; at < 4 && any(taps != 0); ++at) {
        const Words y = load(&y_bits_[at * y_pitch_ + output]);
        if (!any((taps != 0) & ((y & in_any_pixel) != 0))) continue;
        const Word* const x = x_bits + (at / 2 * (R + 1) + at % 2) * x_pitch_;
        Words apart{};
        TORCHNNX_UNROLL
        for (int tap = R * R - 1; tap >= 0; --tap)
          apart += apart - as_words((y & x[(tap / R * (R + 1) + tap % R) * x_pitch_]) == 0);
        taps &= apart;
      }
      store(idle + output, taps);
      left |= taps;
    }
    return any(left != 0);
  }

  const std::vector<Patch<R>>& patches_;
  const int64_t x_pitch_, y_pitch_;
  cpu::Scratch<Word> idle_;             // [patch][input][output], a bit for each tap
  cpu::Scratch<Word> x_bits_, y_bits_;  // [pixel of a square][channel]
  int64_t inputs_ = 0, outputs_ = 0;
  bool some_are_idle_ = true;
};

}  // namespace torchnnx::TORCHNNX_ISA::convolution::winograd
