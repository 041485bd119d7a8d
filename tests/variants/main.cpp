#include <algorithm>
#include <cmath>
#include <sstream>

#include "cpu/dispatch.h"
#include "driver.h"

namespace torchnnx::variants {
namespace {

bool agree(double value, double expected, DType dtype, double roundings) {
  if (value == expected || (std::isnan(value) && std::isnan(expected))) return true;
  if (roundings == kExact || !std::isfinite(expected)) return false;
  constexpr double kSteps[] = {0x1p-52, 0x1p-23, 0x1p-10, 0x1p-7};
  const double rounding = dtype == DType::float64 ? 0x1p-53 : 0x1p-24, size = std::abs(expected);
  return std::abs(value - expected) <=
         roundings * rounding * std::max(size, 1.0) + kSteps[static_cast<int>(dtype)] * size;
}

}  // namespace

// An element that no kernel writes differs between the two runs, and so does the thread count.
Driver::Driver(const Kernels& kernels, std::FILE* record, bool compares)
    : kernels(kernels), record_(record), compares_(compares) {
  Array::filler = compares ? 0x55 : 0x33;
  context.threads = compares ? 3 : 1;
}

void Driver::begin(const std::string& name, DType dtype, Layout layout) {
  constexpr const char* kDTypes[] = {"float64", "float32", "float16", "bfloat16", "bool",
                                     "uint8",   "int8",    "int16",   "int32",    "int64"};
  constexpr const char* kLayouts[] = {"contiguous", "channels-last", "strided"};
  case_ =
      name + ", " + kDTypes[static_cast<int>(dtype)] + ", " + kLayouts[static_cast<int>(layout)];
}

void Driver::check(const char* what, const Array& result, double roundings) {
  ++results;
  if (!result.margins_are_untouched()) fail(what, "was written out of bounds");
  if (!compares_) {
    if (std::fwrite(result.data, result.bytes(), 1, record_) != 1) fail(what, "was not recorded");
    return;
  }
  const Array expected(result.dtype, {result.numel(), 1, 1, 1, 1});
  if (std::fread(expected.data, expected.bytes(), 1, record_) != 1)
    return fail(what, "is not in the record");
  if (memcmp(result.data, expected.data, result.bytes()) == 0) return;
  for (int64_t i = 0; i < result.numel(); ++i) {
    if (agree(result.get(i), expected.get(i), result.dtype, roundings)) continue;
    std::ostringstream complaint;
    complaint.precision(17);
    complaint << "has " << result.get(i) << " at " << i << ", not " << expected.get(i);
    return fail(what, complaint.str());
  }
}

void Driver::fail(const char* what, const std::string& complaint) {
  ++failures;
  std::fprintf(stderr, "%s: %s %s\n", case_.c_str(), what, complaint.c_str());
}

}  // namespace torchnnx::variants

int main(int count, char** arguments) {
  using namespace torchnnx;
  const std::string mode = count == 4 ? arguments[1] : "";
  if (mode != "record" && mode != "compare") {
    std::fprintf(stderr, "usage: driver record|compare VARIANT FILE\n");
    return 2;
  }
  // A record may be of any variant. A comparison also checks the choice that the module would make.
  const std::vector<cpu::Variant> supported = cpu::supported_variants();
  const std::string name = arguments[2];
  const auto variant = std::find_if(supported.begin(), supported.end(),
                                    [&](const cpu::Variant& each) { return name == each.name; });
  if (variant == supported.end() ||
      (mode == "compare" && variant->kernels != supported.back().kernels)) {
    std::fprintf(stderr, "expected %s, but this processor gets %s\n", name.c_str(),
                 supported.empty() ? "nothing" : supported.back().name);
    return 1;
  }
  std::FILE* record = std::fopen(arguments[3], mode == "record" ? "wb" : "rb");
  if (!record) return std::perror(arguments[3]), 1;

  variants::Driver driver(variant->kernels(), record, mode == "compare");
  driver.context.has_bfloat16_products = variant->has_bfloat16_products;
  variants::run_convolutions(driver);
  variants::run_pooling(driver);
  variants::run_activations(driver);
  variants::run_smooth_functions(driver);
  variants::run_resampling(driver);
  variants::run_runner(driver);
  std::printf("%s %s: %d results, %d failed\n", mode.c_str(), name.c_str(), driver.results,
              driver.failures);
  return std::fclose(record) != 0 || driver.failures > 0;
}
