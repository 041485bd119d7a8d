// The inputs that each output of an axis reads, and their weights, for every mode and backend.
//
// Positions are rounded as stock rounds them, in the accumulator type A and with one fused
// multiply-add. So an output that lies between two inputs reads the same one here, and far along a
// float32 axis it has the same weights.
#pragma once

#include <cmath>

#include "core/resampling.h"

namespace torchnnx {

// I holds 16 times either size of the axis and, for means, their product.
template <class A, class I = int64_t>
class AxisTaps {
 public:
  // An output reads the inputs from `first` up to `end`.
  struct Row {
    I first, end;
    I anchor;  // the input at or before the output's position
    A value;   // what the mode makes its weights from
  };
  // The outputs that read an input are first + j * step for j below `count`. A reflection has
  // three candidates instead: see `reader`.
  struct Readers {
    I first, count, step;
  };

  AxisTaps() = default;
  // A caller that knows the mode passes it as a constant, and so gets that mode's code alone.
  TORCHNNX_INLINE AxisTaps(const SampledAxis& axis, Sampling mode)
      : mode_(mode),
        inputs_(static_cast<I>(axis.inputs)),
        outputs_(static_cast<I>(axis.outputs)),
        low_(static_cast<I>(axis.low)),
        step_(static_cast<A>(axis.step)),
        centre_(static_cast<A>(axis.centre)),
        shift_(static_cast<A>(axis.shift)) {}
  TORCHNNX_INLINE explicit AxisTaps(const SampledAxis& axis) : AxisTaps(axis, axis.mode) {}

  TORCHNNX_INLINE Row row(I output) const {
    if (mode_ < Sampling::nearest) return padded_row(output - low_);
    if (mode_ == Sampling::mean) {
      const I first = output * inputs_ / outputs_;
      const I end = ((output + 1) * inputs_ - 1) / outputs_ + 1;
      return {first, end, first, 1 / static_cast<A>(end - first)};
    }
    const A position = std::fma(step_, static_cast<A>(output) + centre_, -shift_);
    if (mode_ == Sampling::nearest) {
      const I input = least(static_cast<I>(static_cast<float>(position + shift_)), inputs_ - 1);
      return {input, input + 1, input, 1};
    }
    if (mode_ == Sampling::linear) {
      const I before = least(static_cast<I>(position), inputs_ - 1);
      const A beyond = position - before;  // clamped at 0 without a branch, so that it vectorizes
      return {before, least(before + 2, inputs_), before, (beyond + std::fabs(beyond)) / 2};
    }
    if (mode_ == Sampling::cubic) {
      const I before = position < 0 ? -1 : least(static_cast<I>(position), inputs_ - 1);
      return {most<I>(before - 1, 0), least(before + 3, inputs_), before,
              least<A>(position - before, 1)};
    }
    const A radius = mode_ == Sampling::antialiased_linear  ? 1
                     : mode_ == Sampling::antialiased_cubic ? 2
                                                            : 3;
    const A reach = radius * most<A>(step_, 1);
    const I end = least(rounded(position + reach), inputs_);
    return {least(most<I>(rounded(position - reach), 0), end), end, 0, position};
  }

  // Of an input in the row. An antialiased one's is still to be divided by the row's `total`.
  TORCHNNX_INLINE A weight(const Row& row, I input) const {
    if (mode_ <= Sampling::nearest) return 1;
    if (mode_ == Sampling::mean) return row.value;
    if (mode_ == Sampling::linear)
      return input > row.first ? row.value : row.end > input + 1 ? 1 - row.value : 1;
    if (mode_ == Sampling::cubic) {
      // The inputs at either end also take the taps that lie beyond them.
      const I last = input == inputs_ - 1 ? 2 : input - row.anchor;
      A sum = 0;
      for (I tap = input == 0 ? -1 : input - row.anchor; tap <= last; ++tap)
        sum += keys(std::fabs(row.value - tap), A(-0.75));
      return sum;
    }
    const A distance = std::fabs((input - row.value + A(0.5)) / most<A>(step_, 1));
    if (mode_ == Sampling::antialiased_linear) return most<A>(1 - distance, 0);
    return mode_ == Sampling::antialiased_cubic ? keys(distance, A(-0.5)) : lanczos(distance);
  }

  TORCHNNX_INLINE A total(const Row& row) const {
    A sum = 0;
    for (I input = row.first; input < row.end; ++input) sum += weight(row, input);
    return sum == 0 ? 1 : sum;
  }

  TORCHNNX_INLINE Readers readers(I input) const {
    if (mode_ == Sampling::reflect) return {input, 3, 0};
    if (mode_ == Sampling::circular) {
      const I place = input - first_kept();
      if (place < 0 || place >= kept()) return {0, 0, 1};
      const I first = (place + most<I>(low_, 0)) % kept();
      return {first, first < outputs_ ? (outputs_ - 1 - first) / kept() + 1 : 0, kept()};
    }
    I first = input + low_, end = first + 1;
    if (mode_ == Sampling::replicate) {
      if (input == 0) first = 0;
      if (input == inputs_ - 1) end = outputs_;
    } else if (mode_ != Sampling::constant) {
      const A guess = step_ > 0 ? least<A>(input / step_, static_cast<A>(outputs_)) : 0;
      first = first_output_past(input, &Row::end, static_cast<I>(guess));
      end = first_output_past(input, &Row::first, first + 1);
    }
    first = most<I>(first, 0);
    return {first, most<I>(least(end, outputs_) - first, 0), 1};
  }

  // Negative for a reflection's candidate that is no output.
  TORCHNNX_INLINE I reader(const Readers& readers, I j) const {
    if (mode_ != Sampling::reflect) return readers.first + j * readers.step;
    const I input = readers.first, last = inputs_ - 1;
    if ((j == 0 && input == 0) || (j == 2 && input == last)) return -1;
    const I output = low_ + (j == 0 ? -input : j == 1 ? input : 2 * last - input);
    return output < outputs_ ? output : -1;
  }

 private:
  template <class T>
  static TORCHNNX_INLINE T least(T a, T b) {
    return b < a ? b : a;
  }
  template <class T>
  static TORCHNNX_INLINE T most(T a, T b) {
    return b > a ? b : a;
  }
  static TORCHNNX_INLINE I rounded(A position) { return static_cast<I>(position + A(0.5)); }

  // Keys's cubic convolution kernel.
  static TORCHNNX_INLINE A keys(A distance, A a) {
    if (distance < 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
    return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * a : 0;
  }

  static TORCHNNX_INLINE A lanczos(A distance) {
    constexpr A kPi = A(3.14159265358979323846);
    if (distance >= 3 || distance == 0) return distance == 0;
#ifdef __CUDA_ARCH__
    const A sine = sinpi(distance / 3);  // `sin` would need local memory for large angles
#else
    const A sine = std::sin(kPi / 3 * distance);
#endif
    // The sine of three times the angle follows from this one.
    const A ratio = sine / (kPi * distance);
    return 3 * ratio * ratio * (3 - 4 * sine * sine);
  }

  // A circular padding wraps around what cropping leaves.
  TORCHNNX_INLINE I first_kept() const { return least(most<I>(-low_, 0), inputs_ - 1); }
  TORCHNNX_INLINE I kept() const {
    return most<I>(least(inputs_, outputs_ - low_) - first_kept(), 1);
  }

  TORCHNNX_INLINE Row padded_row(I place) const {
    if (mode_ == Sampling::constant && (place < 0 || place >= inputs_)) return {0, 0, 0, 1};
    if (mode_ == Sampling::reflect) {
      place = most(place, -place);
      place = least(place, 2 * (inputs_ - 1) - place);
    } else if (mode_ == Sampling::circular) {
      place = (place - first_kept()) % kept();
      place += first_kept() + (place < 0 ? kept() : 0);
    }
    place = least(most<I>(place, 0), inputs_ - 1);
    return {place, place + 1, place, 1};
  }

  // The first output whose row has this bound beyond `input`. The search leaves `probe` in
  // doubling strides, and bisects once it has passed the answer.
  TORCHNNX_INLINE I first_output_past(I input, I Row::* bound, I probe) const {
    I before = -1, found = outputs_;
    for (I stride = 1; found - before > 1; stride *= 2) {
      if (probe <= before || probe >= found) probe = before + (found - before) / 2, stride = 0;
      if (row(probe).*bound > input)
        found = probe, probe -= stride;
      else
        before = probe, probe += stride;
    }
    return found;
  }

  Sampling mode_;
  I inputs_, outputs_, low_;
  A step_, centre_, shift_;
};

}  // namespace torchnnx
