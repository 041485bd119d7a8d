// The gradients of weights and biases that several groups share, or that a group has several of.
#include "cuda/chunks.h"
#include "cuda/normalization/normalization.h"
#include "cuda/normalization/packs.h"

namespace torchnnx::cuda {
namespace {

template <class A>
struct Summing {
  Normalization op;
  Constants<A> constants;
  const void* projections;
  bool is_packed;
  int64_t groups_in_block;
  Divider<int64_t> by_packs, by_rows, by_width;  // the first: a parameter's packs in a row
};

// An output of the chunks is L neighbouring parameters.
template <class A, int L, NormMode M>
TORCHNNX_KERNEL_FOR(2)
void sum_parameter_packs(const TORCHNNX_GRID_CONSTANT Summing<A> summing, Chunks chunks,
                         Totals<A> weight, Totals<A> bias) {
  const Normalization& op = summing.op;
  const int64_t groups = op.blocks * summing.groups_in_block;
  chunks.for_each_job<int64_t>([&](const Chunks::Job<int64_t>& job) {
    Array<Values<A, 2>, L> sums{};
    with_operands<A, L>(op.dtype, summing.is_packed, [&](auto operands) {
      constexpr int N = operands.kCount;
      TORCHNNX_NO_UNROLL
      for (int64_t position = job.first; position < job.end; position += chunks.rows()) {
        int64_t row = position;
        const int64_t column =
            L > 1 ? job.output * L : job.output * op.repeat + summing.by_packs.split_off(row) * N;
        operands.template read<M>(op, row * op.columns + column);
        const int64_t index = summing.by_rows.quotient(row) * summing.groups_in_block +
                              summing.by_width.quotient(column);
        Group<A> group{};
        TORCHNNX_UNROLL
        for (int i = 0; i < N; ++i) {
          if (i == 0 || (L > 1 && op.width == 1)) {
            read_fields<0, kMean>(group, op.statistics, groups, index + i);
            if (M == NormMode::second && summing.projections)
              read_fields<passes::kProjection, passes::kMostSums>(group, summing.projections,
                                                                  groups, index + i);
          }
          Element<A> element = operands.element(i);  // these sums do not read the parameters
          passes::Apply<passes::kNorm, M>::step(sums[i % L], group, element, summing.constants);
        }
      }
    });
    chunks.sum(job, bit_cast<Array<A, 2 * L>>(sums), [&](int64_t output, int i, A total) {
      if (i % 2 == 0 && op.weight_gradient) weight.write(job.chunk, output * L + i / 2, total);
      if (i % 2 == 1 && op.bias_gradient) bias.write(job.chunk, output * L + i / 2, total);
    });
  });
}

template <class A, int L>
void run(const Context& context, const Normalization& op, const void* projections) {
  const int pack = op.repeat > 1 ? pack_within_groups(op) : 1;
  const int64_t packs = op.repeat / pack;
  const Chunks chunks(op.parameters() / L, 1, op.blocks * op.rows * packs, packs < kWarps);
  const Totals<A> weight(context, chunks, op.weight_gradient, op.parameters());
  const Totals<A> bias(context, chunks, op.bias_gradient, op.parameters());
  const Summing<A> summing{op,
                           Constants<A>(op),
                           projections,
                           pack > 1,
                           op.groups(),
                           Divider<int64_t>(packs),
                           Divider<int64_t>(op.rows),
                           Divider<int64_t>(op.width)};
  launch(context,
         op.mode == NormMode::second ? sum_parameter_packs<A, L, NormMode::second>
                                     : sum_parameter_packs<A, L, NormMode::pullback>,
         chunks.grid<A, 2 * L>(), summing, chunks, weight, bias);
  if (op.weight_gradient) weight.finish(context, accumulator_of(op.dtype));
  if (op.bias_gradient) bias.finish(context, accumulator_of(op.dtype));
}

}  // namespace

void sum_parameters(const Context& context, const Normalization& op, const void* projections) {
  const auto with_lanes = [&](auto wide) {
    using A = decltype(wide);
    constexpr int L = kLanes<A>;
    const bool has_lanes = op.repeat == 1 && (op.width == 1 ? op.columns : op.width) % L == 0;
    has_lanes ? run<A, L>(context, op, projections) : run<A, 1>(context, op, projections);
  };
  op.dtype == DType::float64 ? with_lanes(double{}) : with_lanes(float{});
}

}  // namespace torchnnx::cuda
