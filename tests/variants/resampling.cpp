#include <vector>

#include "driver.h"

namespace torchnnx::variants {

// The two last axes go from 9 to 14 by two taps for each listed output.
void run_resampling(Driver& driver) {
  for (const DType dtype : kFloats) {
    for (const int64_t inner : {1, 3, 70}) {
      for (const int64_t plain : {0, 8}) {
        const int64_t rows = 14 - plain;
        std::vector<int64_t> starts, sources;
        for (int64_t row = 0; row <= rows; ++row) starts.push_back(2 * row);
        for (int64_t tap = 0; tap < 2 * rows; ++tap) sources.push_back(tap * 5 % 9);
        const DType wide = dtype == DType::float64 ? dtype : DType::float32;
        const Array weights = Array(wide, {2 * rows, 1, 1, 1, 1}).quarters();
        const AxisMap map{9,           14, 3, plain, 1, 2 * rows, starts.data(), sources.data(),
                          weights.data};
        const Array x = Array(dtype, {5, 9, 9, inner, 1}).quarters(),
                    y(dtype, {5, 14, 14, inner, 1});
        driver.begin("resample", dtype);
        driver.kernels.resample(driver.context,
                                {dtype, 5, inner, {{}, map, map}, 0, x.data, y.data});
        driver.check("result", y);
      }
    }
  }
}

}  // namespace torchnnx::variants
