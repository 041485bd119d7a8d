#include "driver.h"

namespace torchnnx::variants {

// Every weight has at most two bits, so every variant's sums are exact.
void run_resampling(Driver& driver) {
  const SampledAxis axes[] = {
      {Sampling::reflect, 9, 14, 3},
      {Sampling::nearest, 9, 14, 0, 9.0 / 14},
      {Sampling::linear, 9, 18, 0, 0.5, 0.5, 0.5},
      {Sampling::mean, 48, 3, 0, 16},
  };
  for (const DType dtype : kFloats)
    for (const SampledAxis& axis : axes)
      for (const int64_t inner : {1, 3, 70})
        for (const bool is_image : {false, true})
          for (const bool transposed : {false, true}) {
            Resampling op{dtype,      3, inner,   {{}, is_image ? axis : SampledAxis{}, axis},
                          transposed, 0, nullptr, nullptr};
            const Array x = Array(dtype, {3, op.read(1), op.read(2), inner, 1}).quarters(),
                        y(dtype, {3, op.written(1), op.written(2), inner, 1});
            op.x = x.data, op.result = y.data;
            driver.begin("resample", dtype);
            driver.kernels.resample(driver.context, op);
            driver.check("result", y);
          }
}

}  // namespace torchnnx::variants
