// A chain of elementwise ops as one kernel. It takes a block of elements through the whole program,
// an instruction at a time, in rows that stay in the first-level cache.
#include <numeric>

#include "cpu/activation/activator.h"
#include "cpu/runner/loops.h"
#include "cpu/runner/tasks.h"

namespace torchnnx::TORCHNNX_ISA::runner {
namespace {

using namespace tuning::runner;

// An instruction may need each of its sources converted.
constexpr std::size_t kMostSteps = 4 * kMostInstructions;

struct Axis {
  int64_t size, stride;
};

// How a tensor is reached from the number of an element.
struct Access {
  std::vector<Axis> axes;  // the innermost first, and merged where they continue each other
  int64_t element_bytes;
  Move move;
  bool has_row_type;

  bool is_dense() const { return axes[1].size == 1 && axes[0].stride == 1; }

  // Whether all blocks of this length hold the same elements.
  bool repeats_in(int64_t block) const {
    int64_t period = 1, span = 1;
    for (const Axis& axis : axes)
      if (span *= axis.size; axis.stride != 0) period = span;
    return block % period == 0;
  }

  // Moves `count` elements from or to `row`, or else returns where they lie in the tensor.
  void* transfer(void* data, int64_t begin, int64_t count, char* row, int64_t row_bytes,
                 bool may_stay) const {
    const Axis &inner = axes[0], &next = axes[1];
    for (int64_t done = 0; done < count;) {
      const int64_t column = (begin + done) % inner.size, left = count - done;
      int64_t rest = (begin + done) / inner.size, offset = column * inner.stride;
      const int64_t line = rest % next.size;
      for (const Axis* axis = &next; rest > 0; rest /= axis->size, ++axis)
        offset += rest % axis->size * axis->stride;
      Plane plane{1, std::min(left, inner.size - column), next.stride, inner.stride};
      char* const corner = static_cast<char*>(data) + offset * element_bytes;
      if (may_stay && has_row_type && inner.stride == 1 && plane.columns == count) return corner;
      if (plane.columns == inner.size) plane.rows = std::min(left / inner.size, next.size - line);
      move(corner, row + done * row_bytes, plane);
      done += plane.rows * plane.columns;
    }
    return row;
  }
};

enum class Kind : std::uint8_t { loop, activate, load, store, number };

struct Step {
  Kind kind;
  DType type;  // of its row
  int sources[3];
  int detail = 0;  // its access or its activator
  Loop loop = nullptr;
  std::uint64_t bits = 0;  // of a number
  int row = 0;
  int dense_address = -1;     // of a tensor that can stand in for the row
  bool is_invariant = false;  // the same in every block
};

class Interpreter {
 public:
  explicit Interpreter(const Elementwise& op) {
    for (const int64_t size : op.sizes) elements_ *= size;
    if (elements_ == 0) return;
    translate(op);
    // Invariant steps keep their rows, but which they are depends on the length of a row.
    for (int64_t bytes = kMostRowBytes;; bytes /= 2) {
      choose_block(bytes);
      if (assign_rows() * bytes <= kRowsBytes) break;
      if (bytes <= 8 * kLeastCount) throw std::invalid_argument("the program has too many values");
    }
  }

  void operator()(const Context& context, void* const* addresses) const {
    const int64_t blocks = elements_ <= block_ ? elements_ > 0 : ceil_div(elements_, block_);
    for_ranges(context, blocks, cycles_ * elements_,
               [&](int64_t first, int64_t last) { run(addresses, first, last); });
  }

 private:
  int add(Step step) {
    steps_.push_back(step);
    return static_cast<int>(steps_.size()) - 1;
  }

  int converted(int value, DType type) {
    const DType from = steps_[value].type;
    if (from == type) return value;
    return add({Kind::loop, type, {value, value, value}, 0, converting_loop(from, type)});
  }

  int add_access(const Elementwise& op, const Instruction& each, const std::vector<int>& order) {
    const bool is_load = each.opcode == Opcode::load;
    const int address = static_cast<int>(accesses_.size());
    Access access{{},
                  size_of(each.dtype),
                  is_load ? reading_move(each.dtype) : writing_move(each.dtype),
                  each.dtype == row_type(each.dtype)};
    std::vector<Axis>& axes = access.axes;
    for (const int axis : order) {
      const Axis next{op.sizes[axis], each.strides[axis]};
      if (!axes.empty() && next.stride == axes.back().size * axes.back().stride)
        axes.back().size *= next.size;
      else
        axes.push_back(next);
    }
    while (axes.size() < 2) axes.push_back({1, 0});
    accesses_.push_back(std::move(access));
    return address;
  }

  // The axes longer than 1, in the order in which the first result has them in memory.
  static std::vector<int> innermost_first(const Elementwise& op) {
    const auto result = std::find_if(op.program.begin(), op.program.end(),
                                     [](const auto& each) { return each.opcode == Opcode::store; });
    if (result == op.program.end()) throw std::invalid_argument("the program has no result");
    std::vector<int> order;
    for (int axis = 0; axis < static_cast<int>(op.sizes.size()); ++axis) {
      if (op.sizes[axis] == 1) continue;
      auto place = order.begin();
      while (place != order.end() && result->strides[*place] < result->strides[axis]) ++place;
      order.insert(place, axis);
    }
    return order;
  }

  void translate(const Elementwise& op) {
    const std::vector<int> order = innermost_first(op);
    std::vector<int> values;
    for (const Instruction& each : op.program) {
      const DType type = row_type(each.dtype);
      int in[3] = {};
      for (std::size_t i = 0; i < 3 && !each.sources.empty(); ++i)
        in[i] = i < each.sources.size() ? converted(values[each.sources[i]], type) : in[0];
      Step step{Kind::loop, type, {in[0], in[1], in[2]}};
      if (each.opcode == Opcode::load || each.opcode == Opcode::store) {
        step.kind = each.opcode == Opcode::load ? Kind::load : Kind::store;
        step.detail = add_access(op, each, order);
        const Access& access = accesses_.back();
        if (access.is_dense() && access.has_row_type) step.dense_address = step.detail;
        Step* const source = step.kind == Kind::store ? &steps_[in[0]] : nullptr;
        if (source && source->kind <= Kind::activate && source->dense_address < 0)
          source->dense_address = step.dense_address;
      } else if (each.opcode == Opcode::number) {
        step.kind = Kind::number;
        step.bits = type == DType::int64 ? each.integer : bit_cast<std::uint64_t>(each.real);
        if (type == DType::float32)
          step.bits = bit_cast<std::uint32_t>(static_cast<float>(each.real)) * 0x100000001u;
      } else if (each.opcode == Opcode::copy) {
        if (each.dtype == type || each.dtype == DType::boolean) {
          values.push_back(in[0]);
          continue;
        }
        step.loop = rounding_loop(each.dtype);
      } else if (each.opcode >= Opcode::activate) {
        add_activator(step, each);
      } else {
        step.loop = arithmetic_loop(each.opcode, type);
      }
      values.push_back(add(step));
      widest_ = std::max(widest_, size_of(type));
      cycles_ += (each.opcode >= Opcode::divide ? 12.0 : 2.0) * size_of(type) / kVectorBytes;
    }
  }

  void add_activator(Step& step, const Instruction& each) {
    const int order = static_cast<int>(each.integer);
    step.kind = Kind::activate;
    step.bits = each.opcode == Opcode::activate_times;
    step.detail = static_cast<int>(step.type == DType::float64 ? doubles_.size() : floats_.size());
    if (step.type == DType::float64)
      doubles_.emplace_back(each.activation, order);
    else
      floats_.emplace_back(each.activation, order);
  }

  // Whole lines of a strided tensor, where they fit.
  void choose_block(int64_t row_bytes) {
    row_bytes_ = row_bytes;
    const int64_t most = row_bytes / widest_;
    int64_t line = kLeastCount;
    for (const Access& access : accesses_) {
      const int64_t own = access.axes[0].size;
      if (access.axes[1].size == 1 || own > most) continue;
      line = std::lcm(line, own) <= most ? std::lcm(line, own) : own;
    }
    block_ = std::min(elements_, most / line * line);
  }

  // Returns how many rows it takes.
  int assign_rows() {
    const int count = static_cast<int>(steps_.size());
    std::vector<int> last_use(count), free;
    for (int i = 0; i < count; ++i)
      if (steps_[i].kind != Kind::load && steps_[i].kind != Kind::number)
        for (const int source : steps_[i].sources) last_use[source] = i;
    int rows = 0;
    for (int i = 0; i < count; ++i) {
      Step& step = steps_[i];
      const bool repeats = step.kind == Kind::number ||
                           (step.kind == Kind::load && accesses_[step.detail].repeats_in(block_));
      step.is_invariant = repeats && elements_ > block_;
      if (step.kind != Kind::store) {
        step.row = step.is_invariant || free.empty() ? rows++ : free.back();
        if (!free.empty() && step.row == free.back()) free.pop_back();
      }
      for (const int source : step.sources)
        if (last_use[source] == i && source != i && !steps_[source].is_invariant)
          free.push_back(steps_[source].row), last_use[source] = -1;
    }
    return rows;
  }

  template <class A>
  static void activate(const Activator<A>& activator, const Step& step, void* to,
                       void* const* values, int64_t count) {
    Run<A> run{static_cast<A*>(to), static_cast<const A*>(values[step.sources[0]])};
    if (step.bits) run.multipliers[0] = static_cast<const A*>(values[step.sources[1]]);
    activator(run, count);
  }

  void run(void* const* addresses, int64_t first, int64_t last) const {
    alignas(64) char rows[kRowsBytes];
    void* values[kMostSteps];
    for (int64_t block = first; block < last; ++block) {
      const int64_t begin = block * block_, count = std::min(block_, elements_ - begin);
      // Fewer elements than a vector are copied, so that the loops stay inside the tensors.
      const bool is_short = count < kLeastCount;
      const int64_t padded = std::max(count, kLeastCount);
      void** value = values;
      for (const Step& step : steps_) {
        void*& own = *value++;
        if (step.is_invariant && block > first) continue;
        const int64_t bytes = step.type == DType::float32 ? 4 : 8;
        char* const row = rows + step.row * row_bytes_;
        const bool is_direct = step.dense_address >= 0 && !is_short;
        own = is_direct ? static_cast<char*>(addresses[step.dense_address]) + begin * bytes : row;
        const auto source = [&](int i) { return values[step.sources[i]]; };
        switch (step.kind) {
          case Kind::loop: step.loop(own, source(0), source(1), source(2), padded); break;
          case Kind::activate:
            if (bytes == 4)
              activate(floats_[step.detail], step, own, values, padded);
            else
              activate(doubles_[step.detail], step, own, values, padded);
            break;
          case Kind::number:
            for (int64_t at = 0; at < padded * bytes; at += kVectorBytes)
              store(reinterpret_cast<std::uint64_t*>(row + at),
                    splat<Vec<std::uint64_t>>(step.bits));
            break;
          case Kind::load:
            if (is_direct) break;
            if (is_short) memset(row, 0, 8 * kLeastCount);
            own = accesses_[step.detail].transfer(addresses[step.detail], begin, count, row, bytes,
                                                  !is_short);
            break;
          case Kind::store:
            if (!is_direct || own != source(0))
              accesses_[step.detail].transfer(addresses[step.detail], begin, count,
                                              static_cast<char*>(source(0)), bytes, false);
        }
      }
    }
  }

  std::vector<Step> steps_;
  std::vector<Access> accesses_;
  std::vector<Activator<float>> floats_;
  std::vector<Activator<double>> doubles_;
  int64_t elements_ = 1, widest_ = 4, block_ = 1, row_bytes_ = 0;
  double cycles_ = 0;  // to an element
};

}  // namespace

void prepare_elementwise(const Context&, const Elementwise& op, Launch& launch) {
  launch = Interpreter(op);
}

}  // namespace torchnnx::TORCHNNX_ISA::runner
