// The norms and softmax. A team of threads takes a group through all the passes in one launch, and
// reads it again from the caches. A group that is cut into parts takes one launch for each pass.
#include "core/normalization/passes.h"
#include "cuda/chunks.h"
#include "cuda/normalization/teams.h"

namespace torchnnx::cuda {
namespace {

using passes::Constants;
using passes::Element;
using passes::Group;
using passes::kMostSums;
using passes::Values;

constexpr int kAllStages = -1;

// The dtype is a run-time matter, on which every thread branches alike.
template <class A>
TORCHNNX_DEVICE A read(const void* data, DType dtype, int64_t at) {
  if constexpr (sizeof(A) == 4) {
    if (dtype == DType::float16) return static_cast<A>(static_cast<const Half*>(data)[at]);
    if (dtype == DType::bfloat16) return static_cast<A>(static_cast<const BFloat16*>(data)[at]);
  }
  return static_cast<const A*>(data)[at];
}

template <class A>
TORCHNNX_DEVICE void write(void* data, [[maybe_unused]] DType dtype, int64_t at, A value) {
  if constexpr (sizeof(A) == 4) {
    if (dtype == DType::float16) return void(static_cast<Half*>(data)[at] = Half(value));
    if (dtype == DType::bfloat16) return void(static_cast<BFloat16*>(data)[at] = BFloat16(value));
  }
  static_cast<A*>(data)[at] = value;
}

template <class A>
TORCHNNX_DEVICE A parameter_or(A absent, const void* data, int64_t at) {
  return data ? static_cast<const A*>(data)[at] : absent;
}

template <class Pass, class A>
TORCHNNX_DEVICE Element<A> element_at(const Normalization& op, const Group<A>& group, int64_t at,
                                      [[maybe_unused]] int64_t parameter) {
  Element<A> element{};
  element.x = read<A>(op.x, op.dtype, at);
  if (op.cotangent) element.cotangent = read<A>(op.cotangent, op.dtype, at);
  if (op.direction) element.direction = read<A>(op.direction, op.dtype, at);
  if (Pass::kReadsExponential) element.exponential = passes::exponential_of(group, element.x);
  if constexpr (Pass::kReadsParameters) {
    element.weight = parameter_or<A>(1, op.weight, parameter);
    element.bias = parameter_or<A>(0, op.bias, parameter);
    element.weight_direction = parameter_or<A>(0, op.weight_direction, parameter);
    element.bias_direction = parameter_or<A>(0, op.bias_direction, parameter);
  }
  return element;
}

template <class A>
struct Launch {
  Normalization op;
  Constants<A> constants;
  Teams teams;
  Divider<int64_t> by_repeat;
  A* partials;     // (stage, sum, part, group), if there are parts
  A* projections;  // (sum, group), for the kernel that sums the parameters' gradients
};

template <class Pass, class A>
TORCHNNX_DEVICE Values<A, Pass::kSums> started() {
  Values<A, Pass::kSums> sums;
  TORCHNNX_UNROLL
  for (int i = 0; i < Pass::kSums; ++i) sums[i] = Pass::template start<A>(i);
  return sums;
}

// This thread's share of a pass.
template <class Pass, class A>
TORCHNNX_DEVICE Values<A, Pass::kSums> sweep(const Launch<A>& launch, const Teams::Share& share,
                                             const Group<A>& group) {
  const Normalization& op = launch.op;
  auto sums = started<Pass, A>();
  launch.teams.for_each_element(share, [&](int64_t at, int64_t column) {
    Element<A> element = element_at<Pass>(op, group, at, launch.by_repeat.quotient(column));
    Pass::step(sums, group, element, launch.constants);
    if (Pass::kWritesValue && op.value) write(op.value, op.dtype, at, element.value);
    if (Pass::kWritesGradient && op.gradient) write(op.gradient, op.dtype, at, element.gradient);
  });
  return sums;
}

// The pass of stage `own`, as far as this launch's `stage` has it. Returns whether to go on.
template <class Pass, class A>
TORCHNNX_DEVICE bool reduce(const Launch<A>& launch, const Teams::Share& share, Group<A>& group,
                            int own, int stage) {
  const Teams& teams = launch.teams;
  const auto partial = [&](int sum, int64_t part) -> A& {
    return launch
        .partials[((own * kMostSums + sum) * teams.parts + part) * teams.groups + share.group];
  };
  auto sums = started<Pass, A>();
  if (stage <= own) {
    sums = sweep<Pass>(launch, share, group);
  } else {
    for (int64_t part = teams.rank(); part < teams.parts; part += teams.size()) {
      TORCHNNX_UNROLL
      for (int i = 0; i < Pass::kSums; ++i) sums[i] = Pass::merge(i, sums[i], partial(i, part));
    }
  }
  teams.merge<Pass>(sums);
  if (stage != own) return Pass::finish(group, sums, launch.constants), true;
  TORCHNNX_UNROLL
  for (int i = 0; i < Pass::kSums; ++i)
    if (share.is_real && teams.rank() == 0) partial(i, share.part) = sums[i];
  return false;
}

template <class A, NormForm F, NormMode M>
TORCHNNX_KERNEL void normalize_groups(const TORCHNNX_GRID_CONSTANT Launch<A> launch, int stage) {
  using Apply = passes::Apply<F, M>;
  const Teams& teams = launch.teams;
  for (int64_t job = blockIdx.x; job < teams.jobs; job += gridDim.x) {
    const Teams::Share share = teams.share(job);
    const bool reports = share.is_real && share.part == 0 && teams.rank() == 0;
    [[maybe_unused]] A* const statistics =
        static_cast<A*>(launch.op.statistics) + (F < NormForm::softmax_slope ? share.group : 0);
    Group<A> group{};
    if constexpr (M != NormMode::value) {
      TORCHNNX_UNROLL
      for (int i = 0; i < (F < NormForm::softmax_slope ? kMean : 0); ++i)
        group[i] = statistics[i * teams.groups];
      using Projections = passes::Projections<F, M>;
      if (!launch.constants.is_fixed && !reduce<Projections>(launch, share, group, 0, stage))
        continue;
      TORCHNNX_UNROLL
      for (int i = 0; i < Projections::kSums; ++i)
        if (reports && launch.projections)
          launch.projections[i * teams.groups + share.group] = group[passes::kProjection + i];
    } else {
      if (launch.constants.is_fixed) {
        group[kMean] = statistics[kMean * teams.groups];
        group[kVariance] = statistics[kVariance * teams.groups];
        passes::complete_fixed(group, launch.constants);
      } else if (!reduce<passes::Extent<F == passes::kNorm>>(launch, share, group, 0, stage) ||
                 !reduce<passes::Spread<F>>(launch, share, group, 1, stage)) {
        continue;
      }
      TORCHNNX_UNROLL
      for (int i = 0; i < kStatistics; ++i)
        if (reports && (i < kMean || !launch.constants.is_fixed))
          statistics[i * teams.groups] = group[i];
    }
    sweep<Apply>(launch, share, group);
  }
}

template <class A, NormMode M>
TORCHNNX_KERNEL void sum_parameters(const TORCHNNX_GRID_CONSTANT Launch<A> launch, Chunks chunks,
                                    Divider<int64_t> by_rows, Divider<int64_t> by_width,
                                    Totals<A> weight, Totals<A> bias) {
  using Apply = passes::Apply<passes::kNorm, M>;
  const Normalization& op = launch.op;
  const int64_t groups = launch.teams.groups, in_block = by_width.quotient(op.columns);
  chunks.for_each_job<int64_t>([&](const Chunks::Job<int64_t>& job) {
    Values<A, 2> sums{};
    for (int64_t position = job.first; position < job.end; position += chunks.rows()) {
      int64_t row = position;
      const int64_t column = job.output * op.repeat + launch.by_repeat.split_off(row);
      const int64_t index = by_rows.quotient(row) * in_block + by_width.quotient(column);
      Group<A> group{};
      TORCHNNX_UNROLL
      for (int i = 0; i < kMean; ++i)
        group[i] = static_cast<const A*>(op.statistics)[i * groups + index];
      TORCHNNX_UNROLL
      for (int i = 0; i < (M == NormMode::second ? kMostSums : 0); ++i)
        group[passes::kProjection + i] = launch.projections[i * groups + index];
      Element<A> element = element_at<Apply>(op, group, row * op.columns + column, job.output);
      Apply::step(sums, group, element, launch.constants);
    }
    chunks.sum(job, Array<A, 2>{{sums[0], sums[1]}}, [&](int64_t output, int i, A total) {
      if (i == 0 && op.weight_gradient) weight.write(job.chunk, output, total);
      if (i == 1 && op.bias_gradient) bias.write(job.chunk, output, total);
    });
  });
}

template <class A, NormForm F, NormMode M>
void run(const Context& context, const Normalization& op) {
  const Teams teams(op);
  Launch<A> arguments{op, Constants<A>(op), teams, Divider<int64_t>(op.repeat), nullptr, nullptr};
  const auto scratch = [&](int64_t sums) {
    return static_cast<A*>(context.scratch(sums * teams.groups * sizeof(A)));
  };
  const int reductions = op.form == NormForm::fixed ? 0 : M == NormMode::value ? 2 : 1;
  const bool is_staged = reductions > 0 && teams.parts > 1;
  if (is_staged) arguments.partials = scratch(reductions * kMostSums * teams.parts);
  if (M == NormMode::second && op.sums_parameters()) arguments.projections = scratch(kMostSums);
  const Grid grid{std::min(teams.jobs, kMaxBlocks), kBlock, sizeof(A) * kMostSums * kBlock};
  for (int stage = 0; stage <= (is_staged ? reductions : 0); ++stage)
    launch(context, normalize_groups<A, F, M>, grid, arguments, is_staged ? stage : kAllStages);

  if constexpr (F == passes::kNorm && passes::kPulls<M>) {
    if (!op.sums_parameters()) return;
    const Chunks chunks(op.parameters(), 1, op.blocks * op.rows * op.repeat, op.repeat < kWarps);
    const Totals<A> weight(context, chunks, op.weight_gradient, op.parameters());
    const Totals<A> bias(context, chunks, op.bias_gradient, op.parameters());
    launch(context, sum_parameters<A, M>, chunks.grid<A, 2>(), arguments, chunks,
           Divider<int64_t>(op.rows), Divider<int64_t>(op.width), weight, bias);
    const DType dtype = sizeof(A) == 8 ? DType::float64 : DType::float32;
    if (op.weight_gradient) weight.finish(context, dtype);
    if (op.bias_gradient) bias.finish(context, dtype);
  }
}

}  // namespace

void normalization::normalize(const Context& context, const Normalization& op) {
  passes::with_form_and_mode(op, [&](auto form, auto mode) {
    constexpr NormForm F = decltype(form)::value;
    constexpr NormMode M = decltype(mode)::value;
    op.dtype == DType::float64 ? run<double, F, M>(context, op) : run<float, F, M>(context, op);
  });
}

}  // namespace torchnnx::cuda
