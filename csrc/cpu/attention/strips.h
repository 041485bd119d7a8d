// One thread's work on strips of queries, each against all the keys.
//
// With P the weights, D dropout's factors, G the cotangent, a dot for a direction, and [X] for X
// less its mean under P:
//
//   result   = (P D) V                       A  = [(G Vᵀ) D]       dS = P A
//   result˙  = (P T D) V + (P D) V˙          T  = [S˙]             dS˙ = P [T A + (G V˙ᵀ) D]
#pragma once

#include "cpu/attention/scores.h"

namespace torchnnx::TORCHNNX_ISA::attention {

// All of one matrix of keys or values, or of their directions.
template <class A>
class Packed : public Buffer<A> {
 public:
  explicit Packed(const Matrices& tensor)
      : Buffer<A>(bool(tensor), tensor.rows, tensor.columns), tensor_(tensor) {}

  void read(const Attention& op, int64_t matrix) {
    const Place place(tensor_, op.point[kQuery].batch, matrix);
    if (!tensor_ || place.offset == held_) return;
    held_ = place.offset;
    Slice<A>(tensor_, place, {0, tensor_.rows}).read(*this);
  }

 private:
  const Matrices& tensor_;
  int64_t held_ = -1;
};

// A strip of queries, of their directions or of the cotangent, times a factor, both ways round.
template <class A>
struct Strip {
  const Matrices& tensor;
  Buffer<A> across, down;  // a query is a column of the first, and a row of the second

  Strip(const Matrices& tensor, bool needs_rows)
      : tensor(tensor),
        across(bool(tensor), tensor.columns, kStrip),
        down(tensor && needs_rows, kStrip, tensor.columns) {
    across.clear(), down.clear();
  }

  void read(const Attention& op, int64_t matrix, Range queries, A factor) const {
    if (!tensor) return;
    const Slice<A> slice(tensor, Place(tensor, op.point[kQuery].batch, matrix), queries);
    if (queries.count < kStrip) across.clear();
    slice.read(across.transposed());
    if (down) slice.read(down);
    if (factor != 1)
      for (const Buffer<A>* buffer : {&across, &down})
        buffer->change([&](Vec<A> x) { return x * factor; });
  }
};

template <class A>
class Strips {
  using V = Vec<A>;

 public:
  // Each strip adds to these.
  const Buffer<A> key_gradient, value_gradient;

  explicit Strips(const Attention& op)
      : key_gradient(bool(op.gradient[kKey]), op.point[kKey].rows, op.point[kKey].columns),
        value_gradient(bool(op.gradient[kValue]), op.point[kKey].rows, op.point[kValue].columns),
        op_(op),
        all_keys_(op.point[kKey].rows),
        width_(op.point[kKey].columns),
        value_width_(op.point[kValue].columns),
        may_skip_(op.is_causal && !op.point[kMask]),
        pulls_scores_(op.gradient[kQuery] || op.gradient[kKey] || op.gradient[kMask]),
        key_(op.point[kKey]),
        value_(op.point[kValue]),
        key_direction_(op.direction[kKey]),
        value_direction_(op.direction[kValue]),
        query_(op.point[kQuery], bool(key_gradient)),
        query_direction_(op.direction[kQuery], bool(key_gradient)),
        cotangent_(op.cotangent, bool(value_gradient)),
        weights_(true, all_keys_, kStrip),
        dropout_(op.dropout > 0, all_keys_, kStrip),
        pulled_(pulls_scores_, all_keys_, kStrip),
        pushed_(op.has_direction, all_keys_, kStrip),
        second_(op.has_direction && pulls_scores_, all_keys_, kStrip),
        output_(true, std::max(width_, value_width_), kStrip) {}

  // Returns the gradient of the strip's scores, if there is one.
  const Buffer<A>& run(int64_t matrix, Range queries) {
    enter(matrix, queries);
    const Scores<A> scores(keys_, queries, weights_.rows->step);
    const auto times = [](V a, V b) { return a * b; };
    const auto drop = [&](const Buffer<A>& buffer) {
      if (dropout_) scores.set(buffer.data, times, buffer.data, dropout_.data);
    };
    A *const p = weights_.data, *const a = pulled_.data, *const t = pushed_.data,
             *const e = second_.data;

    to_scores(weights_, key_, query_, read_mask(scores, weights_, op_.point[kMask]));
    if (op_.is_causal) scores.hide_later_keys(p);
    scores.softmax(p);
    if (dropout_)
      scores.draw_dropout(dropout_.data,
                          static_cast<const int64_t*>(op_.seeds.data)[place(op_.seeds).offset],
                          op_.dropout);
    if (pulled_) {
      to_scores(pulled_, value_, cotangent_, false);
      drop(pulled_);
      pushed_ ? scores.template centre<false>(a, p) : scores.template centre<true>(a, p);
    }
    if (pushed_) {
      bool has_terms = read_mask(scores, pushed_, op_.direction[kMask]);
      has_terms = to_scores(pushed_, key_, query_direction_, has_terms);
      if (!to_scores(pushed_, key_direction_, query_, has_terms)) pushed_.clear();
      second_ ? scores.template centre<false>(t, p) : scores.template centre<true>(t, p);
    }
    if (second_) {
      if (to_scores(second_, value_direction_, cotangent_, false)) {
        drop(second_);
        scores.set(e, [](V x, V y, V z) { return fma(x, y, z); }, t, a, e);
      } else {
        scores.set(e, times, t, a);
      }
      scores.template centre<true>(e, p);
      scores.set(a, times, a, p);
      scores.set(t, times, t, p);
    }
    drop(weights_);
    if (pushed_) drop(pushed_);

    const Buffer<A>&applied = pushed_ ? pushed_ : weights_, &gradient = second_ ? second_ : pulled_;
    write_rows(op_.result, 1, value_, applied, value_direction_, weights_);
    write_rows(op_.gradient[kQuery], op_.scale, key_, gradient, key_direction_, pulled_);
    add_to_keys(value_gradient, applied, cotangent_);
    add_to_keys(key_gradient, gradient, query_);
    add_to_keys(key_gradient, pulled_, query_direction_);
    return gradient;
  }

 private:
  Place place(const Matrices& tensor) const { return {tensor, op_.point[kQuery].batch, matrix_}; }

  void enter(int64_t matrix, Range queries) {
    matrix_ = matrix, queries_ = queries;
    for (Packed<A>* packed : {&key_, &value_, &key_direction_, &value_direction_})
      packed->read(op_, matrix);
    query_.read(op_, matrix, queries, op_.scale);
    query_direction_.read(op_, matrix, queries, op_.scale);
    cotangent_.read(op_, matrix, queries, 1);
    keys_ = may_skip_ ? std::min(all_keys_, queries.first + queries.count) : all_keys_;
  }

  bool read_mask(const Scores<A>& scores, const Buffer<A>& to, const Matrices& mask) const {
    if (!mask) return false;
    const Matrices whole{mask.data,
                         {},
                         {},
                         queries_.count,
                         all_keys_,
                         mask.rows > 1 ? mask.row_stride : 0,
                         mask.columns > 1 ? mask.column_stride : 0};
    const Slice<A> slice(whole, place(mask), queries_);
    if (whole.row_stride == 0)
      return scores.fill_rows(to.data, slice.data(), whole.column_stride), true;
    if (queries_.count % kLanes<A>) to.clear();
    return slice.read(to.transposed()), true;
  }

  // Returns whether `result` has any term now.
  bool to_scores(const Buffer<A>& result, const Buffer<A>& keys, const Strip<A>& strip,
                 bool adds) const {
    if (!keys || !strip.tensor) return adds;
    return multiply<A>(result, keys, strip.across, {keys_, strip.tensor.columns, queries_.count},
                       adds),
           true;
  }

  // factor * (scores x + other_scores direction)
  void write_rows(const Matrices& result, A factor, const Buffer<A>& x, const Buffer<A>& scores,
                  const Buffer<A>& direction, const Buffer<A>& other_scores) const {
    if (!result) return;
    const Sizes sizes{result.columns, keys_, queries_.count};
    multiply<A>(output_, x.transposed(), scores, sizes, false);
    if (direction) multiply<A>(output_, direction.transposed(), other_scores, sizes, true);
    if (factor != 1)
      Scores<A>(result.columns, queries_, output_.rows->step)
          .set(output_.data, [&](V value) { return value * factor; }, output_.data);
    Slice<A>(result, place(result), queries_).write(output_.transposed());
  }

  void add_to_keys(const Buffer<A>& sums, const Buffer<A>& scores, const Strip<A>& strip) const {
    if (sums && strip.tensor)
      multiply<A>(sums, scores, strip.down, {keys_, queries_.count, strip.tensor.columns}, true);
  }

  const Attention& op_;
  const int64_t all_keys_, width_, value_width_;
  const bool may_skip_, pulls_scores_;
  Packed<A> key_, value_, key_direction_, value_direction_;
  const Strip<A> query_, query_direction_, cotangent_;
  const Buffer<A> weights_, dropout_, pulled_, pushed_, second_, output_;
  int64_t matrix_ = 0, keys_ = 0;
  Range queries_{};
};

}  // namespace torchnnx::TORCHNNX_ISA::attention
