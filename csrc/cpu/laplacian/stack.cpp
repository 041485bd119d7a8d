// A jet through several dense layers, and back, a cache-sized chunk of points at a time.
//
// In a chunk, the rows are (channel, point), and each is a layer's width in whole vectors.
#include "core/laplacian.h"
#include "cpu/common/copy.h"
#include "cpu/common/offsets.h"
#include "cpu/common/product.h"
#include "cpu/common/sums.h"

namespace torchnnx::TORCHNNX_ISA::laplacian {
namespace {

using namespace tuning::laplacian;

template <class A>
constexpr int64_t pitch(int64_t width) {
  return round_up<int64_t>(width, kLanes<A>);
}

template <class A>
View matrix_at(const void* data) {
  return {const_cast<void*>(data), sizeof(A) == 8 ? DType::float64 : DType::float32};
}

// The sizes that all threads share. They follow from the shapes alone, as does each sum's order.
template <class A>
struct Layout {
  const JetStack& stack;
  const int64_t channels = stack.coordinates + 2, depth = stack.layers.size();
  int64_t widest = 0, saved_width = 0, chunk;
  // Where each layer's weights begin, in room for them either way round and then for its bias.
  std::vector<int64_t> places{0};
  double cycles = 0;

  explicit Layout(const JetStack& stack) : stack(stack) {
    for (const JetLayer& layer : stack.layers) {
      const int64_t inputs = pitch<A>(layer.inputs), outputs = pitch<A>(layer.outputs);
      widest = std::max({widest, inputs, outputs});
      saved_width += stack.saves(layer) ? outputs : 0;
      places.push_back(places.back() + (inputs + 1) * outputs);
      cycles += 1.0 * channels * stack.points * (layer.inputs + 8) * outputs / kLanes<A>;
    }
    const int64_t rows = std::min<int64_t>(kChunkBytes / sizeof(A) / widest, kMostChunkRows);
    chunk = std::clamp<int64_t>(rows / channels, 1, stack.points);
  }

  int64_t chunks() const { return ceil_div(stack.points, chunk); }
  int64_t bias_place(int64_t layer) const {
    return places[layer + 1] - pitch<A>(stack.layers[layer].outputs);
  }
};

// Cuts the columns of a matrix into the product's panels.
template <class A, class Body>
void for_each_panel(int64_t columns, Body body) {
  const int64_t all = pitch<A>(columns);
  const int64_t most = kLanes<A> * panel_columns(Form::scalar_by_vector, all / kLanes<A>);
  for (int64_t first = 0; first < all; first += most) body(first, std::min(most, all - first));
}

// Every layer's weights as panels, padded with zeros, and its bias.
template <class A>
struct Weights : cpu::Scratch<A> {
  Weights(const Layout<A>& layout, bool for_gradient) : cpu::Scratch<A>(layout.places.back()) {
    std::fill_n(this->data(), layout.places.back(), A{});
    for (int64_t i = 0; i < layout.depth; ++i) {
      const JetLayer& layer = layout.stack.layers[i];
      Span terms{layer.inputs, 1}, columns{layer.outputs, layer.inputs};
      if (for_gradient) std::swap(terms, columns);
      for_each_panel<A>(columns.size, [&](int64_t first, int64_t width) {
        read_box(matrix_at<A>(layer.weight), first * columns.in_tensor,
                 this->data() + layout.places[i] + first * terms.size,
                 {Span{std::min(width, columns.size - first), columns.in_tensor, 1},
                  Span{terms.size, terms.in_tensor, width}});
      });
      if (layer.bias)
        memcpy(this->data() + layout.bias_place(i), layer.bias, layer.outputs * sizeof(A));
    }
  }
};

template <class A>
class Worker {
 public:
  Worker(const Layout<A>& layout, const A* weights) : layout_(layout), weights_(weights) {}

  void forward(int64_t chunk, A* result) {
    begin(chunk);
    A* saved = saved_;
    const A* input = read(stack_.jet, stack_.layers.front().inputs, buffer(0));
    for (int64_t i = 0; i < layout_.depth; ++i) {
      const JetLayer& layer = stack_.layers[i];
      const int64_t width = pitch<A>(layer.outputs);
      A* z = buffer(input == buffer(1) ? 2 : 1);
      if (saved && stack_.saves(layer)) z = std::exchange(saved, saved + rows_ * width);
      multiply_rows(input, layer.inputs, i, layer.outputs, z);
      if (layer.bias)
        for (int64_t point = 0; point < points_; ++point)
          add_to(z + point * width, weights_ + layout_.bias_place(i), width);
      input = activated(layer, z, buffer(0));
    }
    write(result, stack_.layers.back().outputs, input);
  }

  // Adds the gradients of the weights to `sums`, which is laid out like them, [input][output].
  void backward(int64_t chunk, const void* cotangent, A* jet_gradient, A* sums) {
    begin(chunk);
    const A* z = saved_ + rows_ * layout_.saved_width;
    if (stack_.saves(stack_.layers.back())) z -= rows_ * pitch<A>(stack_.layers.back().outputs);
    A *gradient = read(cotangent, stack_.layers.back().outputs, buffer(0)), *spare = buffer(1);
    for (int64_t i = layout_.depth - 1; i >= 0; --i) {
      const JetLayer& layer = stack_.layers[i];
      if (layer.activation) {
        jet_activation_grad({}, activation_of(layer, z, spare), gradient);
        std::swap(gradient, spare);
      }
      if (i > 0) z -= rows_ * pitch<A>(layer.inputs);
      if (layer.weight_gradient)
        add_products(i > 0 ? activated(stack_.layers[i - 1], z, buffer(2))
                           : read(stack_.jet, layer.inputs, buffer(2)),
                     gradient, layer, sums + layout_.places[i]);
      if (layer.bias_gradient) add_values(gradient, layer, sums + layout_.bias_place(i));
      if (i == 0 && !jet_gradient) return;
      multiply_rows(gradient, layer.outputs, i, layer.inputs, spare);
      std::swap(gradient, spare);
    }
    write(jet_gradient, stack_.layers.front().inputs, gradient);
  }

 private:
  void begin(int64_t chunk) {
    first_ = chunk * layout_.chunk;
    points_ = std::min(layout_.chunk, stack_.points - first_);
    rows_ = layout_.channels * points_;
    saved_ = static_cast<A*>(stack_.saved);
    if (saved_) saved_ += first_ * layout_.channels * layout_.saved_width;
  }

  A* buffer(int index) const { return buffers_.data() + index * buffer_elements_; }

  // 0, step, 2 * step and so on, for as many rows or columns as there can be.
  const int64_t* multiples(int64_t step) {
    std::vector<int64_t>& list = multiples_[step / kLanes<A>];
    if (list.empty())
      append_offsets(list, 0, {1, 1, 1, std::max(layout_.channels * layout_.chunk, layout_.widest)},
                     {0, 0, 0, step});
    return list.data();
  }

  Box box(int64_t width) const {
    return {Span{width, 1, 1}, Span{points_, width, pitch<A>(width)},
            Span{layout_.channels, stack_.points * width, points_ * pitch<A>(width)}};
  }
  A* read(const void* jet, int64_t width, A* to) const {
    if (width < pitch<A>(width)) std::fill_n(to, rows_ * pitch<A>(width), A{});
    read_box(matrix_at<A>(jet), first_ * width, to, box(width));
    return to;
  }
  void write(A* jet, int64_t width, const A* from) const {
    write_box(matrix_at<A>(jet), first_ * width, from, box(width));
  }

  JetActivation activation_of(const JetLayer& layer, const A* z, A* result) const {
    const int64_t elements = points_ * pitch<A>(layer.outputs);
    return {layer.activation, stack_.dtype, stack_.coordinates, stack_.summed, elements, z, result};
  }
  const A* activated(const JetLayer& layer, const A* z, A* result) const {
    if (!layer.activation) return z;
    jet_activation({}, activation_of(layer, z, result));
    return result;
  }

  void multiply_rows(const A* rows, int64_t terms, int64_t layer, int64_t columns, A* result) {
    Product<A> p;
    p.table = rows;
    p.rows = multiples(pitch<A>(terms));
    p.row_count = rows_;
    p.depth = multiples(1);
    p.depth_count = terms;
    p.result_rows = multiples(pitch<A>(columns));
    p.start = kZeros<A>;
    for_each_panel<A>(columns, [&](int64_t first, int64_t width) {
      p.panel = weights_ + layout_.places[layer] + first * terms;
      p.panel_step = width;
      p.columns = static_cast<int>(width / kLanes<A>);
      p.result = result + first;
      multiply(Form::scalar_by_vector, p);
    });
  }

  void add_products(const A* input, const A* gradient, const JetLayer& layer, A* sums) {
    const int64_t inputs = pitch<A>(layer.inputs), outputs = pitch<A>(layer.outputs);
    const int64_t part = even_part(rows_, kPanelElements / std::min(outputs, kWidestPanel));
    Product<A> p;
    p.rows = multiples(1);
    p.row_count = layer.inputs;
    p.depth = multiples(inputs);
    p.panel_step = outputs;
    p.result_rows = multiples(outputs);
    p.start = nullptr;
    for (int64_t row = 0; row < rows_; row += part)
      for_each_panel<A>(layer.outputs, [&](int64_t first, int64_t width) {
        p.table = input + row * inputs;
        p.depth_count = std::min(part, rows_ - row);
        p.panel = gradient + row * outputs + first;
        p.columns = static_cast<int>(width / kLanes<A>);
        p.result = sums + first;
        multiply(Form::scalar_by_vector, p);
      });
  }

  void add_values(const A* gradient, const JetLayer& layer, A* sums) const {
    const int64_t width = pitch<A>(layer.outputs);
    for (int64_t column = 0; column < width; column += kLanes<A>) {
      Vec<A> total{};
      for (int64_t point = 0; point < points_; ++point)
        total += load(gradient + point * width + column);
      store(sums + column, load(sums + column) + total);
    }
  }

  const Layout<A>& layout_;
  const JetStack& stack_ = layout_.stack;
  const A* weights_;
  const int64_t buffer_elements_ = pitch_for<A>(layout_.channels * layout_.chunk * layout_.widest);
  const cpu::Scratch<A> buffers_{3 * buffer_elements_};
  std::vector<std::vector<int64_t>> multiples_{
      static_cast<std::size_t>(layout_.widest / kLanes<A> + 1)};

  int64_t first_ = 0, points_ = 0, rows_ = 0;
  A* saved_ = nullptr;
};

template <class A>
void forward(const Context& context, const JetStack& stack, void* result) {
  const Layout<A> layout(stack);
  const Weights<A> weights(layout, false);
  cpu::parallel(context, layout.chunks(), layout.cycles, [&](cpu::TaskQueue& queue) {
    Worker<A> worker(layout, weights.data());
    queue.for_each([&](int64_t chunk) { worker.forward(chunk, static_cast<A*>(result)); });
  });
  if (A* const saved = static_cast<A*>(stack.saved)) {
    const int64_t rows = layout.channels * stack.points;
    std::fill(saved + rows * layout.saved_width, saved + rows * stack.saved_width(), A{});
  }
}

// The chunks of a slab are summed in order, and then the slabs.
template <class A>
void backward(const Context& context, const JetStack& stack, const void* cotangent,
              void* jet_gradient) {
  const Layout<A> layout(stack);
  const Weights<A> weights(layout, true);
  const int64_t chunks = layout.chunks(), elements = layout.places.back();
  const int64_t slabs = std::max<int64_t>(
      1, std::min<int64_t>({chunks, layout.channels * stack.points / kSlabRows, kMostSlabs,
                            kMostSlabBytes / elements / static_cast<int64_t>(sizeof(A))}));
  const SlabSums<A> sums(slabs, elements);
  cpu::parallel(context, slabs, 2 * layout.cycles, [&](cpu::TaskQueue& queue) {
    Worker<A> worker(layout, weights.data());
    queue.for_each([&](int64_t slab) {
      std::fill_n(sums[slab], elements, A{});
      const auto [first, count] = part_of(chunks, slabs, slab);
      for (int64_t chunk = first; chunk < first + count; ++chunk)
        worker.backward(chunk, cotangent, static_cast<A*>(jet_gradient), sums[slab]);
    });
  });
  const A* const totals = sums.add_up(context);
  cpu::parallel_for(context, layout.depth, 0.5 * elements, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const JetLayer& layer = stack.layers[i];
      if (layer.weight_gradient)
        write_box(
            matrix_at<A>(layer.weight_gradient), 0, totals + layout.places[i],
            {Span{layer.outputs, layer.inputs, 1}, Span{layer.inputs, 1, pitch<A>(layer.outputs)}});
      if (layer.bias_gradient)
        memcpy(layer.bias_gradient, totals + layout.bias_place(i), layer.outputs * sizeof(A));
    }
  });
}

}  // namespace

void jet_stack(const Context& context, const JetStack& stack, void* result) {
  (stack.dtype == DType::float64 ? forward<double> : forward<float>)(context, stack, result);
}

void jet_stack_grad(const Context& context, const JetStack& stack, const void* cotangent,
                    void* jet_gradient) {
  (stack.dtype == DType::float64 ? backward<double> : backward<float>)(context, stack, cotangent,
                                                                       jet_gradient);
}

}  // namespace torchnnx::TORCHNNX_ISA::laplacian
