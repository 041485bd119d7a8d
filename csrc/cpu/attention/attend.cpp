// Shares the strips among threads. A task has some strips of one matrix, and sums of its own for
// the gradients that other tasks add to as well. It adds them when all earlier tasks have.
#include <thread>

#include "cpu/attention/strips.h"

namespace torchnnx::TORCHNNX_ISA::attention {
namespace {

struct Schedule {
  int64_t matrices = 1, strips, tasks_per_matrix;
  bool shares_sums = false;

  explicit Schedule(const Attention& op) {
    using namespace tuning::attention;
    const Matrices& query = op.point[kQuery];
    for (const int64_t size : query.batch) matrices *= size;
    strips = ceil_div(query.rows, kStrip);
    tasks_per_matrix = std::clamp<int64_t>(strips / kStripsPerTask, 1, kMostTasks);
    bool sums = false;
    for (const int i : {kKey, kValue, kMask}) {
      sums |= bool(op.gradient[i]);
      shares_sums |=
          op.gradient[i] && (tasks_per_matrix > 1 || op.gradient[i].batch != query.batch);
    }
    if (!sums && matrices < kMostTasks) tasks_per_matrix = std::min(strips, kMostTasks);
  }
};

template <class A>
class Worker {
 public:
  Worker(const Attention& op, const Schedule& schedule)
      : op_(op),
        schedule_(schedule),
        mask_(op.gradient[kMask]),
        strips_(op),
        mask_sums_(bool(mask_),
                   (mask_.rows > 1 ? ceil_div(schedule.strips, schedule.tasks_per_matrix) : 1) *
                       mask_.columns,
                   kStrip),
        earlier_(schedule.shares_sums, op.point[kKey].rows,
                 std::max({op.point[kKey].columns, op.point[kValue].columns, kStrip})) {
    earlier_.clear();
  }

  void compute(int64_t task) {
    matrix_ = task / schedule_.tasks_per_matrix, first_strip_ = task % schedule_.tasks_per_matrix;
    strips_.key_gradient.clear(), strips_.value_gradient.clear(), mask_sums_.clear();
    for_each_strip([&](Range queries, Matrix<A> mask_sums) {
      const Buffer<A>& gradient = strips_.run(matrix_, queries);
      for (int64_t key = 0; mask_ && key < op_.point[kKey].rows; ++key) {
        std::fill(gradient[key] + queries.count, gradient[key] + kStrip, A{});
        add_to(mask_sums[mask_.columns > 1 ? key : 0], gradient[key], kStrip);
      }
    });
  }

  void commit() const {
    const Range keys{0, op_.point[kKey].rows};
    commit(op_.gradient[kKey], keys, strips_.key_gradient, first_strip_ == 0, false);
    commit(op_.gradient[kValue], keys, strips_.value_gradient, first_strip_ == 0, false);
    if (mask_.rows > 1)
      return for_each_strip(
          [&](Range queries, Matrix<A> sums) { commit(mask_, queries, sums, true, true); });
    for (int64_t key = 0; key < mask_.columns; ++key)
      for (int64_t half = kStrip / 2; half > 0; half /= 2)
        for (int64_t i = 0; i < half; ++i) mask_sums_[key][i] += mask_sums_[key][half + i];
    commit(mask_, {0, 1}, mask_sums_, first_strip_ == 0, true);
  }

 private:
  // Taking the strips in turns gives the tasks of a causal matrix like amounts of work.
  template <class Body>
  void for_each_strip(Body body) const {
    Matrix<A> sums = mask_sums_;
    for (int64_t strip = first_strip_; strip < schedule_.strips;
         strip += schedule_.tasks_per_matrix) {
      body(Range{strip * kStrip, std::min(kStrip, op_.point[kQuery].rows - strip * kStrip)}, sums);
      if (mask_.rows > 1) sums.data = sums[mask_.columns];
    }
  }

  void commit(const Matrices& gradient, Range rows, Matrix<A> sums, bool leads,
              bool transposed) const {
    if (!gradient) return;
    const Place place(gradient, op_.point[kQuery].batch, matrix_);
    const Slice<A> slice(gradient, place, rows);
    if (!leads || !place.is_first) {
      slice.read(transposed ? earlier_.transposed() : Matrix<A>(earlier_));
      const int64_t lanes =
          round_up<int64_t>(transposed ? rows.count : gradient.columns, kLanes<A>);
      for (int64_t row = 0; row < (transposed ? gradient.columns : rows.count); ++row)
        add_to(sums[row], earlier_[row], lanes);
    }
    slice.write(transposed ? sums.transposed() : sums);
  }

  const Attention& op_;
  const Schedule& schedule_;
  const Matrices& mask_;
  Strips<A> strips_;
  const Buffer<A> mask_sums_, earlier_;
  int64_t matrix_ = 0, first_strip_ = 0;
};

template <class A>
void run(const Context& context, const Attention& op) {
  const Schedule schedule(op);
  const auto& [query, key, value, mask] = op.point;
  const int64_t tasks = schedule.matrices * schedule.tasks_per_matrix;
  const double cycles = 1.0 * schedule.matrices * query.rows * key.rows *
                        (key.columns + value.columns + 32) / kLanes<A>;
  // One task at a time and in order, so that whichever a thread waits for is already running.
  std::atomic<int64_t> next{0}, committed{0};
  cpu::parallel(context, tasks, cycles, [&](cpu::TaskQueue&) {
    Worker<A> worker(op, schedule);
    for (int64_t task; (task = next++) < tasks; ++committed) {
      worker.compute(task);
      while (schedule.shares_sums && committed != task) std::this_thread::yield();
      worker.commit();
    }
  });
}

}  // namespace

void attend(const Context& context, const Attention& op) {
  op.dtype == DType::float64 ? run<double>(context, op) : run<float>(context, op);
}

}  // namespace torchnnx::TORCHNNX_ISA::attention
