#include "cpu/normalization/sweeps.h"

#include "cpu/scratch.h"
#include "cpu/streaming.h"

namespace torchnnx::TORCHNNX_ISA::normalization {
namespace {

using passes::Element;
using passes::Group;
using passes::Values;
using tuning::normalization::kChunkRows;
using tuning::normalization::kRun;

// Access to whole vectors, and to the first lanes of a last one.
struct Whole {
  template <class A>
  TORCHNNX_INLINE Vec<A> read(const A* from) const {
    return load(from);
  }
  template <class A>
  TORCHNNX_INLINE void write(A* to, Vec<A> value) const {
    store(to, value);
  }
  template <class V>
  TORCHNNX_INLINE V choose(V inside, V) const {
    return inside;
  }
};

struct Tail {
  int64_t count;

  template <class A>
  TORCHNNX_INLINE Vec<A> read(const A* from) const {
    return load_first(from, count);
  }
  template <class A>
  TORCHNNX_INLINE void write(A* to, Vec<A> value) const {
    store_first(to, value, count);
  }
  template <class V>
  TORCHNNX_INLINE V choose(V inside, V outside) const {
    return iota<V>() < splat<V>(count) ? inside : outside;
  }
};

template <class Pass, class V>
TORCHNNX_INLINE Values<V, Pass::kSums> started() {
  Values<V, Pass::kSums> sums;
  unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED { sums[i] = Pass::template start<V>(i); });
  return sums;
}

template <int Distance>
struct Partner {
  static constexpr int source(int i, int) { return i ^ Distance; }
};

template <class Pass, class V, int Distance = kWidth<V> / 2>
TORCHNNX_INLINE Lane<V> merge_lanes(int i, V sums) {
  if constexpr (Distance == 0)
    return sums[0];
  else
    return merge_lanes<Pass, V, Distance / 2>(
        i, Pass::merge(i, sums, shuffle<Partner<Distance>>(sums, sums)));
}

// A norm's pullback takes its projections as if the weight were 1. Those sums are the gradients of
// the bias and the weight, and are weighted afterwards. That leaves its last pass only x's
// gradient.
struct Unweighted : passes::Projections<passes::kNorm, NormMode::pullback> {};
struct OnlyGradient : passes::Apply<passes::kNorm, NormMode::pullback> {
  template <class V, class A>
  static TORCHNNX_INLINE void step(Values<V, kSums>&, const Group<V>& group, Element<V>& e,
                                   const passes::Constants<A>&) {
    // Apply's formula, with the gain and the lift moved to the terms that a whole group shares.
    const V* const mean = &group[passes::kProjection];
    const V level = fma(mean[1], group[kLift], mean[0]), tilt = -mean[1] * group[kGain];
    const V scaled = fma(e.x, group[kScale], group[kShift]);
    e.gradient = group[kScale] * group[kGain] * fma(tilt, scaled, e.cotangent * e.weight - level);
  }
};

template <class Pass>
constexpr bool kIsUnweighted = std::is_same_v<Pass, Unweighted>;
template <class Pass>
constexpr bool kSumsParameters =
    kIsUnweighted<Pass> ||
    (Pass::kReadsParameters && Pass::kWritesGradient && !std::is_same_v<Pass, OnlyGradient>);

template <class Pass>
constexpr int parameter_of(int sum) {
  return kIsUnweighted<Pass> ? 1 - sum : sum;
}

// Adds a pass's sums to the parameters' own, which start at `first`.
template <class Pass, class A, class V, class Access>
TORCHNNX_INLINE void add_to_parameters(Rows<A> totals, int64_t first,
                                       const Values<V, Pass::kSums>& sums, Access access) {
  if constexpr (kSumsParameters<Pass>)
    if (totals.data)
      unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED {
        A* const total = totals[parameter_of<Pass>(i)] + first;
        access.write(total, access.read(total) + sums[i]);
      });
}

// Sum `i` of a group, with that of some more elements which share a weight.
template <class Pass, class V>
TORCHNNX_INLINE V joined(int i, V total, V sum, V weight) {
  return kIsUnweighted<Pass> ? fma(weight, sum, total) : Pass::merge(i, total, sum);
}

template <class V, class Read>
TORCHNNX_INLINE Element<V> with_parameters(Read read) {
  Element<V> element{};
  element.weight = read(kWeight);
  element.bias = read(kBias);
  element.weight_direction = read(kWeightDirection);
  element.bias_direction = read(kBiasDirection);
  return element;
}

template <class Pass, class A>
TORCHNNX_INLINE void fetch_along_with(const A* x, const Ahead& ahead) {
  constexpr bool kPulls = passes::kPulls<Pass::kMode>, kPushes = passes::kPushes<Pass::kMode>;
  constexpr bool kIsUsed[] = {true, kPulls, kPushes, kPushes || !kPulls, kPulls};
  unroll<kExponential>([&](int i) TORCHNNX_INLINED {
    if (kIsUsed[i]) prefetch(x, ahead[i]);
  });
}

// One vector of elements, each operand's at `address(operand)`. The unused loads compile to
// nothing.
template <class Pass, class V, class A, class Address, class Access>
TORCHNNX_INLINE void take_step(Values<V, Pass::kSums>& sums, const Group<V>& group,
                               Element<V> element, const passes::Constants<A>& constants,
                               Address address, Access access) {
  if constexpr (kIsUnweighted<Pass>) element.weight = splat<V>(1);
  element.x = access.read(address(kX));
  element.cotangent = access.read(address(kCotangent));
  element.direction = access.read(address(kDirection));
  if constexpr (Pass::kReadsExponential) element.exponential = access.read(address(kExponential));
  Values<V, Pass::kSums> added = sums;
  Pass::step(added, group, element, constants);
  unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED { sums[i] = access.choose(added[i], sums[i]); });
  if constexpr (Pass::kWritesExponential) access.write(address(kExponential), element.exponential);
  if constexpr (Pass::kWritesValue) access.write(address(kValue), element.value);
  if constexpr (Pass::kWritesGradient) access.write(address(kGradient), element.gradient);
}

// The vectors to a turn of the loop, each with sums of its own: few sums would wait for each other.
template <class Pass>
constexpr int kChains = std::is_same_v<Pass, passes::Moments> ? 4
                        : Pass::kIsLast                       ? 1 + !passes::kPushes<Pass::kMode>
                                                              : 1 + (Pass::kSums <= 3);

// `count` neighbours in one group, from `column` of the tile. Returns their sums by lane.
template <class Pass, bool kOneParameter, class A, class V = Vec<A>>
TORCHNNX_INLINE Values<V, Pass::kSums> over_run(const Patch<A>& patch, const Group<V>& group,
                                                int64_t row, int64_t column, int64_t parameter,
                                                int64_t count) {
  constexpr int L = kLanes<A>;
  const passes::Constants<A> constants = patch.constants;
  const Ahead ahead = patch.ahead;
  A* operands[kOperands];
  const A* parameters[kParameters];
  unroll<kOperands>([&](int i) TORCHNNX_INLINED { operands[i] = patch.operands[i][row] + column; });
  unroll<kParameters>([&](int i)
                          TORCHNNX_INLINED { parameters[i] = patch.parameters[i] + parameter; });
  const Rows<A> by_lane = patch.parameter_sums;
  Element<V> shared{};
  if constexpr (kOneParameter && Pass::kReadsParameters)
    shared = with_parameters<V>([&](int i) TORCHNNX_INLINED { return splat<V>(*parameters[i]); });

  const auto step = [&](auto& sums, int64_t at, auto access) TORCHNNX_INLINED {
    const auto address = [&](int i) TORCHNNX_INLINED { return operands[i] + at; };
    if constexpr (kOneParameter) {
      take_step<Pass>(sums, group, shared, constants, address, access);
    } else {
      const auto own = with_parameters<V>(
          [&](int i) TORCHNNX_INLINED { return access.read(parameters[i] + at); });
      if constexpr (kSumsParameters<Pass>) {
        Values<V, Pass::kSums> terms{-V{}, -V{}};  // adding to -0 compiles to nothing
        take_step<Pass>(terms, group, own, constants, address, access);
        add_to_parameters<Pass>(by_lane, parameter + at, terms, access);
        unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED {
          sums[i] = joined<Pass>(i, sums[i], terms[i], own.weight);
        });
      } else {
        take_step<Pass>(sums, group, own, constants, address, access);
      }
    }
  };
  auto sums = started<Pass, V>();
  int64_t at = 0;
  if constexpr (constexpr int N = kChains<Pass>; N > 1) {
    Values<V, Pass::kSums> chains[N];
    unroll<N>([&](int chain) TORCHNNX_INLINED { chains[chain] = sums; });
    for (; at + N * L <= count; at += N * L)
      unroll<N>([&](int chain) TORCHNNX_INLINED {
        if (chain * kVectorBytes % cpu::kCacheLine == 0)
          fetch_along_with<Pass>(operands[kX] + at + chain * L, ahead);
        step(chains[chain], at + chain * L, Whole{});
      });
    sums = chains[0];
    unroll<N - 1>([&](int chain) TORCHNNX_INLINED {
      unroll<Pass::kSums>(
          [&](int i) TORCHNNX_INLINED { sums[i] = Pass::merge(i, sums[i], chains[chain + 1][i]); });
    });
  }
  for (; at + L <= count; at += L) {
    fetch_along_with<Pass>(operands[kX] + at, ahead);
    step(sums, at, Whole{});
  }
  if (at < count) step(sums, at, Tail{count - at});
  return sums;
}

template <class Pass, bool kOneParameter, class A>
void along_groups(const Patch<A>& patch) {
  using V = Vec<A>;
  const Tile tile = patch.tile;
  const int64_t width = tile.within.count, repeat = patch.repeat;
  for (int64_t block = 0, index = 0; block < tile.blocks.count; ++block) {
    for (int64_t first = 0; first < tile.groups.count * width; first += width, ++index) {
      Group<V> group{};
      unroll<Pass::kKnown>([&](int i)
                               TORCHNNX_INLINED { group[i] = splat<V>(patch.groups[i][index]); });
      auto totals = started<Pass, V>();
      for (int64_t row = block * tile.rows.count; row < (block + 1) * tile.rows.count; ++row) {
        for (int64_t done = 0, count; done < width; done += count) {
          count = std::min(kRun, width - done);
          int64_t parameter = Pass::kReadsParameters ? patch.first_column + first + done : 0;
          if constexpr (kOneParameter && Pass::kReadsParameters) {
            count = std::min(count, repeat - parameter % repeat);
            parameter /= repeat;
          }
          // Not const, or GCC keeps these in memory all through the run.
          auto sums =
              over_run<Pass, kOneParameter>(patch, group, row, first + done, parameter, count);
          unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED {
            const A weight = kOneParameter ? patch.parameters[kWeight][parameter] : 1;
            totals[i] = joined<Pass>(i, totals[i], sums[i], splat<V>(weight));
            if (kOneParameter && kSumsParameters<Pass> && patch.parameter_sums.data)
              patch.parameter_sums[parameter_of<Pass>(i)][parameter] +=
                  merge_lanes<Pass>(i, sums[i]);
          });
        }
      }
      if constexpr (!Pass::kIsLast)
        unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED {
          patch.sums[i][index] = merge_lanes<Pass>(i, totals[i]);
        });
    }
  }
}

// A few rows of `count` lanes, `apart` rows from each other. `lanes` has each lane's group.
template <class Pass, class A>
void over_chunk(const Patch<A>& patch, Rows<A> lanes, Rows<A> totals, int64_t first_row,
                int64_t rows, int64_t apart, int64_t count) {
  using V = Vec<A>;
  const passes::Constants<A> constants = patch.constants;
  const Ahead ahead = patch.ahead;
  Rows<A> operands[kOperands];
  unroll<kOperands>([&](int i) TORCHNNX_INLINED {
    operands[i] = {patch.operands[i][first_row], patch.operands[i].pitch * apart};
  });
  const auto column = [&](int64_t at, auto access) TORCHNNX_INLINED {
    Group<V> group{};
    unroll<Pass::kKnown>([&](int i) TORCHNNX_INLINED { group[i] = load(lanes[i] + at); });
    Element<V> element{};
    if constexpr (Pass::kReadsParameters)
      element = with_parameters<V>([&](int i) TORCHNNX_INLINED {
        return access.read(patch.parameters[i] + patch.first_column + at);
      });
    auto sums = started<Pass, V>();
    for (int64_t row = 0; row < rows; ++row) {
      const auto address = [&](int i) TORCHNNX_INLINED { return operands[i][row] + at; };
      fetch_along_with<Pass>(address(kX), ahead);
      take_step<Pass>(sums, group, element, constants, address, access);
    }
    add_to_parameters<Pass>(patch.parameter_sums, patch.first_column + at, sums, access);
    if constexpr (!Pass::kIsLast)
      unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED {
        access.write(totals[i] + at,
                     joined<Pass>(i, access.read(totals[i] + at), sums[i], element.weight));
      });
  };
  int64_t at = 0;
  for (; at + kLanes<A> <= count; at += kLanes<A>) column(at, Whole{});
  if (at < count) column(at, Tail{count - at});
}

// Gives each lane of a folded row its group's fields.
template <class A>
void spread_fields(const Patch<A>& patch, Rows<A> groups, int fields) {
  for (int field = 0; field < fields; ++field) {
    A* lane = patch.spare[field];
    for (int64_t fold = 0; fold < patch.folded_rows; ++fold)
      for (int64_t group = 0; group < patch.tile.groups.count; ++group)
        lane = std::fill_n(lane, patch.tile.within.count, groups[field][group]);
  }
}

// One copy serves all passes whose sums start and merge like those of `Pass`.
template <class Pass, class A, class OverChunk>
__attribute__((noinline)) void in_chunks(const Patch<A>& patch, OverChunk over_chunk,
                                         int known_fields, int sums) {
  const Tile tile = patch.tile;
  const int64_t width = tile.within.count, columns = tile.groups.count * width;
  const int64_t fold = patch.folded_rows, rows = tile.rows.count / fold;
  const bool is_lane_a_group = width == 1 && fold == 1;
  for (int64_t block = 0; block < tile.blocks.count; ++block) {
    const int64_t first_row = block * tile.rows.count, index = block * tile.groups.count;
    Rows<A> lanes{patch.groups.data + index, patch.groups.pitch};
    Rows<A> totals{patch.sums.data + index, patch.sums.pitch};
    if (!is_lane_a_group) {
      spread_fields(patch, lanes, known_fields);
      lanes = patch.spare;
      totals = {patch.spare[passes::kFields], patch.spare.pitch};
    }
    for (int i = 0; i < sums; ++i)
      std::fill_n(totals[i], fold * columns, Pass::template start<A>(i));
    for (int64_t row = 0; row < rows; row += kChunkRows)
      over_chunk(patch, lanes, totals, first_row + row * fold, std::min(kChunkRows, rows - row),
                 fold, fold * columns);
    if (const int64_t left = tile.rows.count - rows * fold)
      over_chunk(patch, lanes, totals, first_row + rows * fold, 1, fold, left * columns);

    for (int i = 0; !is_lane_a_group && i < sums; ++i)
      for (int64_t group = 0; group < tile.groups.count; ++group) {
        A sum = Pass::template start<A>(i);
        for (int64_t first = group * width; first < fold * columns; first += columns)
          for (int64_t lane = first; lane < first + width; ++lane)
            sum = Pass::merge(i, sum, totals[i][lane]);
        patch.sums[i][index + group] = sum;
      }
  }
}

template <class Pass, class A>
void across_groups(const Patch<A>& patch) {
  constexpr bool kAdds =
      !std::is_same_v<Pass, passes::Extent<true>> && !std::is_same_v<Pass, passes::Extent<false>>;
  in_chunks<std::conditional_t<kAdds, passes::Pass, Pass>>(patch, over_chunk<Pass, A>, Pass::kKnown,
                                                           Pass::kIsLast ? 0 : Pass::kSums);
}

template <class Pass, class A>
void merge(Rows<A> sums, Rows<A> others, int64_t count) {
  for (int i = 0; i < Pass::kSums; ++i)
    for (int64_t at = 0; at < count; at += kLanes<A>)
      store(sums[i] + at, Pass::merge(i, load(sums[i] + at), load(others[i] + at)));
}

template <class Pass, class A>
void finish(Rows<A> groups, Rows<A> sums, int64_t count, const passes::Constants<A>& constants) {
  for (int64_t at = 0; at < count; at += kLanes<A>) {
    Group<Vec<A>> group;
    Values<Vec<A>, Pass::kSums> totals;
    unroll<passes::kFields>([&](int i) TORCHNNX_INLINED { group[i] = load(groups[i] + at); });
    unroll<Pass::kSums>([&](int i) TORCHNNX_INLINED { totals[i] = load(sums[i] + at); });
    Pass::finish(group, totals, constants);
    unroll<passes::kFields>([&](int i) TORCHNNX_INLINED { store(groups[i] + at, group[i]); });
  }
}

template <class Pass, class A>
Sweep<A> sweep_of(Lanes lanes) {
  Sweep<A> sweep;
  sweep.run = lanes == Lanes::across_groups ? across_groups<Pass, A>
              : lanes == Lanes::in_group    ? along_groups<Pass, !Pass::kReadsParameters, A>
                                            : along_groups<Pass, true, A>;
  if constexpr (!Pass::kIsLast) sweep.merge = merge<Pass, A>, sweep.finish = finish<Pass, A>;
  sweep.reads_exponential = Pass::kReadsExponential;
  sweep.writes_exponential = Pass::kWritesExponential;
  return sweep;
}

}  // namespace

template <class A>
Sweeps<A>::Sweeps(const Normalization& op, Lanes lanes)
    : exponentials(sweep_of<passes::Exponentials<false>, A>(lanes)) {
  passes::with_form_and_mode(op, [&](auto form, auto mode) {
    constexpr NormForm F = decltype(form)::value;
    constexpr NormMode M = decltype(mode)::value;
    if (op.form != NormForm::fixed) {
      if constexpr (M == NormMode::value) {
        in_order[count++] = sweep_of<passes::Extent<F == passes::kNorm>, A>(lanes);
        in_order[count++] = sweep_of<passes::Spread<F>, A>(lanes);
      } else if constexpr (F == passes::kNorm && M == NormMode::pullback) {
        in_order[count++] = sweep_of<Unweighted, A>(lanes);
        in_order[count++] = sweep_of<OnlyGradient, A>(lanes);
        return;
      } else {
        in_order[count++] = sweep_of<passes::Projections<F, M>, A>(lanes);
      }
    }
    in_order[count++] = sweep_of<passes::Apply<F, M>, A>(lanes);
  });
}

template struct Sweeps<float>;
template struct Sweeps<double>;

}  // namespace torchnnx::TORCHNNX_ISA::normalization
