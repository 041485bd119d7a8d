// Batched matrix products with any strides. Small ones go straight to the register-blocked product,
// with their offsets listed beforehand. A large single one is a dense layer or one of its
// gradients.
#include <cmath>

#include "core/convolution.h"
#include "core/runner.h"
#include "cpu/common/copy.h"
#include "cpu/common/offsets.h"
#include "cpu/common/product.h"
#include "cpu/runner/tasks.h"
#include "cpu/scratch.h"

namespace torchnnx::TORCHNNX_ISA::runner {
namespace {

using namespace tuning::runner;

enum Address { kLeft, kRight, kResult, kAddend };

MatrixStrides transposed(const MatrixStrides& m) { return {m.batch, m.column, m.row}; }

// The product that gives the transpose of the result.
MatrixProduct transposed(const MatrixProduct& op) {
  return {op.dtype,
          op.batch,
          op.columns,
          op.depth,
          op.rows,
          transposed(op.right),
          transposed(op.left),
          transposed(op.result),
          transposed(op.addend),
          op.has_addend};
}

// Either way round, each sum has the same terms in the same order.
template <class A>
double cycles_of(const MatrixProduct& op) {
  const double vectors = ceil_div<int64_t>(op.columns, kLanes<A>);
  const auto copying = [&](const MatrixStrides& m) {
    if (op.columns < 4) return 1.0 * op.columns + 1;
    return vectors * (m.column != 1 ? 4 : op.columns % kLanes<A> ? 2 : 0);
  };
  const double sums = std::max(0.5 * op.rows * vectors, 4 * std::ceil(vectors / 2));
  return op.depth * (sums + copying(op.right)) + op.rows * (vectors + copying(op.result));
}

template <class A>
class Blocked {
 public:
  explicit Blocked(const MatrixProduct& given)
      : swaps_(cycles_of<A>(transposed(given)) < cycles_of<A>(given)),
        op_(swaps_ ? transposed(given) : given),
        rows_(even_part(op_.rows, kBlockRows)),
        depth_(even_part(op_.depth, kBlockDepth)),
        columns_(even_part(op_.columns, kBlockColumns, L)),
        pitch_(pitch_for<A>(round_up(columns_, L))),
        tasks_(op_.batch * ceil_div(op_.rows, rows_) * ceil_div(op_.columns, columns_)),
        cycles_(op_.batch * cycles_of<A>(op_)) {
    const bool is_half = size_of(op_.dtype) == 2;
    const auto has_vectors = [&](const MatrixStrides& m) {
      return !is_half && m.column == 1 && op_.columns % L == 0;
    };
    stages_left_ = is_half;
    stages_right_ = !has_vectors(op_.right);
    stages_result_ = !has_vectors(op_.result);
    has_bias_ = op_.has_addend && op_.addend.row == 0 && has_vectors(op_.addend);
    for (int64_t i = 0; i < rows_; ++i) {
      left_rows_.push_back(i * (stages_left_ ? depth_ : op_.left.row));
      result_rows_.push_back(i * (stages_result_ ? pitch_ : op_.result.row));
    }
    for (int64_t i = 0; i < depth_; ++i) terms_.push_back(i * (stages_left_ ? 1 : op_.left.column));
    result_stage_ = stages_right_ * depth_ * pitch_;
    left_stage_ = result_stage_ + stages_result_ * rows_ * pitch_;
    stage_elements_ = left_stage_ + stages_left_ * rows_ * depth_;
  }

  void operator()(const Context& context, void* const* addresses) const {
    for_ranges(context, tasks_, cycles_, [&](int64_t first, int64_t last) {
      alignas(64) A nearby[kStackBytes / sizeof(A)];
      const bool fits = stage_elements_ * sizeof(A) <= sizeof(nearby);
      const cpu::Scratch<A> far(fits ? 0 : stage_elements_);
      for (int64_t task = first; task < last; ++task)
        run(addresses, task, fits ? nearby : far.data());
    });
  }

 private:
  static constexpr int64_t L = kLanes<A>;

  // Some rows and columns of one matrix.
  struct Part {
    View view;
    int64_t offset;
    Box box;

    // The lanes past the last column are zeros: leftovers might be subnormal, which is slow.
    A* read(A* to) const {
      const auto &columns = box[0], &rows = box[1];
      if (columns.size % L != 0 && rows.in_buffer >= round_up(columns.size, L))
        for (int64_t i = 0; i < rows.size; ++i)
          store(to + i * rows.in_buffer + columns.size / L * L, Vec<A>{});
      read_box(view, offset, to, box);
      return to;
    }
  };

  void run(void* const* addresses, int64_t matrix, A* stages) const {
    const Range columns = take_block(matrix, op_.columns, columns_);
    const Range rows = take_block(matrix, op_.rows, rows_);
    const auto corner = [&](const MatrixStrides& m, Range down, Range across) {
      return matrix * m.batch + down.first * m.row + across.first * m.column;
    };
    const auto in_place = [&](int address, const MatrixStrides& m, Range down, Range across) {
      return static_cast<A*>(addresses[address]) + corner(m, down, across);
    };
    const auto part = [&](int address, const MatrixStrides& m, Range down, Range across,
                          int64_t pitch) {
      return Part{{addresses[address], op_.dtype},
                  corner(m, down, across),
                  {Span{across.count, m.column, 1}, Span{down.count, m.row, pitch}}};
    };
    const int left = swaps_ ? kRight : kLeft, right = swaps_ ? kLeft : kRight;
    A* const result =
        stages_result_ ? stages + result_stage_ : in_place(kResult, op_.result, rows, columns);
    const bool is_started = op_.has_addend && !has_bias_;
    if (is_started)
      part(kAddend, op_.addend, rows, columns, stages_result_ ? pitch_ : op_.result.row)
          .read(result);

    constexpr Form kForm = Form::scalar_by_vector;
    const int64_t vectors = ceil_div(columns.count, L), width = panel_columns(kForm, vectors);
    Product<A> product{};
    product.rows = left_rows_.data(), product.row_count = rows.count;
    product.depth = terms_.data(), product.result_rows = result_rows_.data();
    product.panel_step = stages_right_ ? pitch_ : op_.right.row;
    for (int64_t term = 0; term == 0 || term < op_.depth; term += depth_) {
      const Range terms{term, std::min(depth_, op_.depth - term)};
      product.depth_count = terms.count;
      product.table = stages_left_
                          ? part(left, op_.left, rows, terms, depth_).read(stages + left_stage_)
                          : in_place(left, op_.left, rows, terms);
      const A* const panel = stages_right_
                                 ? part(right, op_.right, terms, columns, pitch_).read(stages)
                                 : in_place(right, op_.right, terms, columns);
      for (int64_t vector = 0; vector < vectors; vector += width) {
        product.columns = static_cast<int>(std::min(width, vectors - vector));
        product.panel = panel + vector * L;
        product.result = result + vector * L;
        product.start = term > 0 || is_started ? nullptr
                        : has_bias_ ? in_place(kAddend, op_.addend, rows, columns) + vector * L
                                    : kZeros<A>;
        multiply(kForm, product);
      }
    }
    if (!stages_result_) return;
    const Part to = part(kResult, op_.result, rows, columns, pitch_);
    write_box(to.view, to.offset, result, to.box);
  }

  bool swaps_;
  MatrixProduct op_;
  int64_t rows_, depth_, columns_, pitch_;  // of a block
  int64_t tasks_;
  double cycles_;
  bool stages_left_, stages_right_, stages_result_, has_bias_;
  int64_t result_stage_, left_stage_, stage_elements_;  // the right's stage comes first
  std::vector<int64_t> left_rows_, terms_, result_rows_;
};

bool is_layer(const MatrixProduct& op) {
  const bool is_dense =
      (op.columns == 1 || op.result.column == 1) && (op.rows == 1 || op.result.row == op.columns);
  return op.batch == 1 && is_dense && (!op.has_addend || op.addend.row == 0) &&
         1.0 * op.rows * op.depth * std::max<int64_t>(op.columns, 8) >= kLayerProducts;
}

void run_layer(const Context& context, const MatrixProduct& op, void* const* addresses) {
  const auto view = [&](int address, int64_t rows, int64_t columns, const MatrixStrides& m) {
    return View{addresses[address], op.dtype, {rows, columns, 1, 1, 1}, {m.row, m.column, 1, 1, 1}};
  };
  const View left = view(kLeft, op.rows, op.depth, op.left);
  const View right = view(kRight, op.depth, op.columns, op.right);
  const View result = view(kResult, op.rows, op.columns, {0, op.columns, 1});
  const View bias = op.has_addend ? view(kAddend, 1, op.columns, op.addend) : View{};
  if (!op.has_addend && op.left.row <= op.left.column)
    convolution::conv_filter_grad(context, {}, right,
                                  view(kLeft, op.depth, op.rows, transposed(op.left)), result);
  else if (op.right.column < op.right.row)
    convolution::conv_data_grad(context, {}, left, right, bias, result);
  else
    convolution::conv(context, {}, left, view(kRight, op.columns, op.depth, transposed(op.right)),
                      bias, result);
}

}  // namespace

void prepare_product(const Context&, const MatrixProduct& op, Launch& launch) {
  if (is_layer(op))
    launch = [op](const Context& context, void* const* at) { run_layer(context, op, at); };
  else if (op.dtype == DType::float64)
    launch = Blocked<double>(op);
  else
    launch = Blocked<float>(op);
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
