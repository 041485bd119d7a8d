// The norms and softmax. A team of threads takes a group through all the passes in one launch, and
// reads it again from the caches. A large group is cut into parts, which one launch sums and
// another takes to their results.
#include "cuda/chunks.h"
#include "cuda/normalization/member.h"
#include "cuda/normalization/normalization.h"

namespace torchnnx::cuda {
namespace {

template <class A, int L, NormForm F, NormMode M>
TORCHNNX_KERNEL_FOR(2)
void normalize_groups(const TORCHNNX_GRID_CONSTANT Launch<A> launch, int steps) {
  const Teams& teams = launch.teams;
  const int64_t skip = steps == kFinish ? teams.parts : 1;  // the first part finishes for all
  for (int64_t job = blockIdx.x * skip; job < teams.tiles * teams.parts; job += gridDim.x * skip)
    Member<A, L, F, M>(launch, job, steps).run();
}

TORCHNNX_KERNEL void copy_units(const std::uint16_t* from, std::uint16_t* to, int64_t count) {
  for (const int64_t i : GridStride<int64_t>(count)) to[i] = from[i];
}

// The packs decide the order of the sums, so an operand that does not start on one is copied. That
// is rare: torch's allocator aligns every tensor.
Normalization aligned_to_packs(const Context& context, Normalization op) {
  if (op.columns * size_of(accumulator_of(op.dtype)) % kAccessBytes != 0)
    return op;  // no pack fits a row
  const auto is_off = [](const void* data) {
    return !is_aligned(data, DType::uint8, kAccessBytes);
  };
  const auto align = [&](const void*& data, int64_t bytes) {
    if (!is_off(data)) return;
    auto* const copy = static_cast<std::uint16_t*>(context.scratch(bytes));
    launch(context, copy_units, grid_for(bytes / 2), static_cast<const std::uint16_t*>(data), copy,
           bytes / 2);
    data = copy;
  };
  if (is_off(op.value) || is_off(op.gradient))
    throw std::invalid_argument("normalize: a result must be aligned to 16 bytes");
  for (const void** data : {&op.x, &op.cotangent, &op.direction})
    align(*data, op.blocks * op.rows * op.columns * size_of(op.dtype));
  for (const void** data : {&op.weight, &op.bias, &op.weight_direction, &op.bias_direction})
    if (op.repeat == 1) align(*data, op.parameters() * size_of(accumulator_of(op.dtype)));
  return op;
}

template <class A, int L, NormForm F, NormMode M>
void run(const Context& context, const Normalization& op) {
  const int pack = L > 1 ? L : pack_within_groups(op);
  const Teams teams(op, pack, L);
  const bool is_fixed = op.form == NormForm::fixed;
  const bool factors_weight = op.form == NormForm::standardize && op.width == op.repeat;
  const bool is_cut = !is_fixed && teams.parts > 1;
  // Otherwise each part finishes for itself, from no more than one partial sum for each thread.
  const bool finishes_apart = is_cut && teams.parts * L > teams.size();
  const bool sums_again = op.sums_parameters() && !factors_weight;

  const auto scratch = [&](bool is_needed, int64_t each_group) {
    const std::size_t bytes = each_group * teams.groups * sizeof(A);
    return is_needed ? static_cast<A*>(context.scratch(bytes)) : nullptr;
  };
  const auto sums_for = [&](void* gradient) {
    return op.blocks == 1 ? static_cast<A*>(gradient) : scratch(gradient && factors_weight, 1);
  };
  const bool keeps_projections = M != NormMode::value && !is_fixed &&
                                 (finishes_apart || (sums_again && M == NormMode::second));
  const Launch<A> arguments{op,
                            Constants<A>(op),
                            teams,
                            Divider<int64_t>(op.repeat),
                            pack > 1,
                            factors_weight,
                            scratch(is_cut, kPartials * teams.parts),
                            scratch(keeps_projections, passes::kMostSums),
                            sums_for(op.weight_gradient),
                            sums_for(op.bias_gradient)};
  const auto take = [&](int steps) {
    constexpr int kSums = M == NormMode::value ? kSpreadSums : passes::Projections<F, M>::kSums;
    const int64_t jobs = teams.tiles * (steps == kFinish ? 1 : teams.parts);
    const Grid grid{std::min(jobs, kMaxBlocks), kBlock, sizeof(A) * L * kSums * kBlock};
    launch(context, normalize_groups<A, L, F, M>, grid, arguments, steps);
  };
  if (is_cut) take(kSum);
  if (finishes_apart) take(kFinish);
  take(is_fixed || finishes_apart ? kApply : is_cut ? kFinish | kApply : kSum | kFinish | kApply);

  if (sums_again) return sum_parameters(context, op, arguments.projections);
  const auto add_blocks = [&](const A* sums, void* gradient) {
    if (sums != gradient)
      add_chunks(context, accumulator_of(op.dtype), sums, op.blocks, op.parameters(), gradient);
  };
  add_blocks(arguments.weight_sums, op.weight_gradient);
  add_blocks(arguments.bias_sums, op.bias_gradient);
}

}  // namespace

void normalization::normalize(const Context& context, const Normalization& given) {
  const Normalization op = aligned_to_packs(context, given);
  passes::with_form_and_mode(op, [&](auto form, auto mode) {
    constexpr NormForm F = decltype(form)::value;
    // A pushforward is a second derivative without a cotangent, which shortens the build.
    constexpr NormMode M = passes::kPushes<decltype(mode)::value> ? NormMode::second : mode.value;
    if (op.dtype == DType::float64) return run<double, 1, F, M>(context, op);
    if (op.width == 1 && op.columns % kLanes<float> == 0)
      return run<float, kLanes<float>, F, M>(context, op);
    run<float, 1, F, M>(context, op);
  });
}

}  // namespace torchnnx::cuda
