#include "cpu/convolution/pairs.h"

#include <algorithm>
#include <utility>

#include "cpu/common/product.h"
#include "cpu/threads.h"

namespace torchnnx::TORCHNNX_ISA::convolution {
namespace {

constexpr int kRank = 2 + kAxes;

// `second` may be absent.
TORCHNNX_INLINE void zip(const BFloat16* first, const BFloat16* second, int64_t step, int64_t count,
                         std::uint32_t* to) {
  using Words = Vec<std::uint32_t>;
  const int64_t last = count - kWidth<Words>;  // the last vector may overlap the one before
  if (step == 1 && last >= 0) {
    for (int64_t next = 0; next < count; next += kWidth<Words>) {
      const int64_t i = std::min(next, last);
      const Words high = second ? bit_cast<Words>(load(second + i)) : Words{};
      store(to + i, bit_cast<Words>(load(first + i)) >> 16 | high);
    }
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    to[i] = first[i * step].bits | (second ? std::uint32_t{second[i * step].bits} << 16 : 0);
}

bool is_paired_in_memory(const View& tensor, int axis) {
  bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % 4 == 0;
  for (int i = 0; i < kRank; ++i)
    aligned &= i == axis || tensor.size[i] == 1 || tensor.stride[i] % 2 == 0;
  return aligned && tensor.stride[axis] == 1 && tensor.size[axis] % 2 == 0;
}

}  // namespace

bool multiplies_pairs(const Context& context, const Convolution& convolution, const View& weight) {
  const int64_t inputs = weight.size[1], outputs = weight.size[0] / convolution.groups;
  return kHasPairs && context.has_bfloat16_products && weight.dtype == DType::bfloat16 &&
         convolution.algorithm != Algorithm::direct &&
         std::min(inputs, outputs) >= tuning::convolution::kFewestPairedChannels &&
         (convolution.groups == 1 || (inputs % 2 == 0 && outputs % 2 == 0));
}

Pairs::Pairs(const Context& context, const View& tensor, int axis) : words_(tensor) {
  words_.dtype = DType::float32;
  words_.size[axis] = ceil_div<int64_t>(tensor.size[axis], 2);
  if (tensor.numel() == 0 || is_paired_in_memory(tensor, axis)) {
    for (int i = 0; i < kRank; ++i) words_.stride[i] = i == axis ? 1 : tensor.stride[i] / 2;
    return;
  }
  // The copy keeps the order of the axes in memory.
  int order[kRank] = {4, 3, 2, 1, 0};
  const auto place = [&](int i) {
    return tensor.size[i] == 1 || tensor.stride[i] == 0 ? INT64_MAX : tensor.stride[i];
  };
  std::stable_sort(order, order + kRank, [&](int a, int b) { return place(a) < place(b); });
  int64_t count = 1;
  for (const int i : order) words_.stride[i] = std::exchange(count, count * words_.size[i]);
  words_.data = storage_.emplace(count).data();

  // A run is the inner axes that continue each other.
  const int64_t step = tensor.stride[order[0]];
  int64_t run = 1;
  int inner = 0;
  while (order[inner] != axis && tensor.stride[order[inner]] == run * step)
    run *= tensor.size[order[inner++]];
  cpu::parallel_for(context, count / run, 0.5 * count, [&](int64_t begin, int64_t end) {
    int64_t index[kRank] = {};
    for (int64_t i = inner, rest = begin; i < kRank; rest /= words_.size[order[i++]])
      index[order[i]] = rest % words_.size[order[i]];
    for (int64_t row = begin; row < end; ++row) {
      const BFloat16* first = tensor.as<BFloat16>() + index[axis] * tensor.stride[axis];
      for (int i = 0; i < kRank; ++i) first += index[i] * tensor.stride[i];
      const bool has_second = 2 * index[axis] + 1 < tensor.size[axis];
      zip(first, has_second ? first + tensor.stride[axis] : nullptr, step, run,
          storage_->data() + row * run);
      for (int i = inner; i < kRank && ++index[order[i]] == words_.size[order[i]]; ++i)
        index[order[i]] = 0;
    }
  });
}

}  // namespace torchnnx::TORCHNNX_ISA::convolution
