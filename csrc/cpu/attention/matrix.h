// Attention's buffers, their products, and their copies from and to a tensor.
#pragma once

#include "core/attention.h"
#include "cpu/common/copy.h"
#include "cpu/common/offsets.h"
#include "cpu/common/product.h"
#include "cpu/common/sums.h"

namespace torchnnx::TORCHNNX_ISA::attention {

using tuning::attention::kBlock;

// The offsets of one block of a product, along an axis with this step.
struct Steps {
  int64_t step, offsets[kBlock];

  explicit Steps(int64_t step) : step(step) {
    for (int64_t i = 0; i < kBlock; ++i) offsets[i] = i * step;
  }
};

template <class A>
struct Matrix {
  A* data;
  const Steps *rows, *columns;

  A* operator[](int64_t row) const { return data + row * rows->step; }
  Matrix transposed() const { return {data, columns, rows}; }
};

// Rows of whole vectors. One that is not `used` has no memory.
template <class A>
class Buffer : public Matrix<A> {
 public:
  Buffer(bool used, int64_t rows, int64_t columns)
      : down_(pitch_for<A>(round_up<int64_t>(columns, kLanes<A>))),
        size_(used ? rows * down_.step : 0),
        memory_(size_) {
    static const Steps across(1);
    Matrix<A>::operator=({memory_.data(), &down_, &across});
  }

  explicit operator bool() const { return size_ > 0; }
  void clear() const { std::fill_n(this->data, size_, A{}); }

  template <class Change>
  void change(Change change) const {
    for (A *at = this->data, *end = at + size_; at < end; at += kLanes<A>)
      store(at, change(load(at)));
  }

 private:
  Steps down_;
  int64_t size_;
  cpu::Scratch<A> memory_;
};

struct Sizes {
  int64_t rows, depth, columns;
};

// result = left right, or result += left right. Only `left` may be transposed.
template <class A>
void multiply(Matrix<A> result, Matrix<A> left, Matrix<A> right, Sizes sizes, bool adds) {
  constexpr Form kForm = Form::scalar_by_vector;
  const int64_t vectors = ceil_div<int64_t>(sizes.columns, kLanes<A>),
                panel = panel_columns(kForm, vectors);
  Product<A> product{};
  product.rows = left.rows->offsets;
  product.depth = left.columns->offsets;
  product.result_rows = result.rows->offsets;
  product.panel_step = right.rows->step;
  for (int64_t row = 0; row < sizes.rows; row += kBlock) {
    product.row_count = std::min(kBlock, sizes.rows - row);
    for (int64_t term = 0; term < sizes.depth; term += kBlock) {
      product.depth_count = std::min(kBlock, sizes.depth - term);
      product.table = left[row] + term * left.columns->step;
      product.start = adds || term > 0 ? nullptr : kZeros<A>;
      for (int64_t vector = 0; vector < vectors; vector += panel) {
        product.columns = static_cast<int>(std::min(panel, vectors - vector));
        product.panel = right[term] + vector * kLanes<A>;
        product.result = result[row] + vector * kLanes<A>;
        TORCHNNX_ISA::multiply(kForm, product);
      }
    }
  }
}

// Where one matrix of the whole batch finds its own in an operand.
struct Place {
  int64_t offset = 0;
  bool is_first = true;  // of those that share it

  Place(const Matrices& operand, const std::vector<int64_t>& batch, int64_t matrix) {
    for (std::size_t axis = operand.batch.size(); axis-- > 0; matrix /= batch[axis]) {
      const int64_t index = matrix % batch[axis], sharing = batch[axis] / operand.batch[axis];
      offset += index / sharing * operand.batch_strides[axis];
      is_first &= index % sharing == 0;
    }
  }
};

// Some rows of one matrix of a tensor.
template <class A>
class Slice {
 public:
  Slice(const Matrices& tensor, const Place& place, Range rows)
      : tensor_(tensor),
        view_{tensor.data, sizeof(A) == 8 ? DType::float64 : DType::float32},
        offset_(place.offset + rows.first * tensor.row_stride),
        rows_(rows.count) {}

  const A* data() const { return view_.as<A>() + offset_; }
  void read(Matrix<A> to) const { read_box(view_, offset_, to.data, box(to)); }
  void write(Matrix<A> from) const { write_box(view_, offset_, from.data, box(from)); }

 private:
  Box box(Matrix<A> buffer) const {
    return {Span{tensor_.columns, tensor_.column_stride, buffer.columns->step},
            Span{rows_, tensor_.row_stride, buffer.rows->step}};
  }

  const Matrices& tensor_;
  View view_;
  int64_t offset_, rows_;
};

}  // namespace torchnnx::TORCHNNX_ISA::attention
