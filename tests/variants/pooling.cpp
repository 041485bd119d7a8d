#include "driver.h"

namespace torchnnx::variants {
namespace {

struct Pool {
  const char* name;
  int64_t batch, channels;
  Window window;
  DType dtype = DType::float32;
  Layout layout = Layout::contiguous;

  Array x() const { return {dtype, shape_of(batch, channels, window, &WindowAxis::input), layout}; }
  Array y() const { return y(dtype); }
  Array y(DType type) const {
    return {type, shape_of(batch, channels, window, &WindowAxis::output), layout};
  }
};

const Pool kPools[] = {
    {"2 by 2", 2, 19, make_window({{6, 2, 2}, {70, 2, 2}})},
    {"3 by 3, stride 2", 1, 35, make_window({{7, 3, 2, 1, 1}, {37, 3, 2, 1, 1}})},
    {"3 by 3, stride 1", 2, 3, make_window({{9, 3, 1, 1, 1}, {21, 3, 1, 1, 1}})},
    {"small planes", 3, 37, make_window({{4, 2, 2}, {4, 2, 2}})},
    {"adjoining, narrow", 2, 3, make_window({{4, 2, 2}, {4, 2, 2}, {20, 4, 4}})},
    {"one axis", 1, 5, make_window({{301, 4, 4}})},
    {"dilated, with empty windows", 1, 9, make_window({{5, 2, 1, 4, 0, 2}, {50, 3, 3, 1, 2, 2}})},
    {"three axes", 1, 18, make_window({{4, 2, 2}, {5, 3, 1, 1, 0}, {19, 2, 2, 0, 1}})},
    {"more than 255 taps", 2, 17, make_window({{17, 17}, {18, 16}})},
};

void run_max(Driver& driver, const Pool& pool) {
  const Kernels& kernels = driver.kernels;
  const Context& context = driver.context;
  const Array x =
      is_floating(pool.dtype) ? pool.x().quarters().add_extremes() : pool.x().randomize(100, 1);
  const Array y = pool.y(), y_alone = pool.y(), indices = pool.y(DType::int64),
              winners = pool.y(winner_dtype(pool.window.taps()));
  kernels.maxpool(context, pool.window, x, y, winners);
  driver.check("max", y);
  driver.check("winners", winners);
  kernels.maxpool(context, pool.window, x, y_alone, {});
  driver.check("max without winners", y_alone);
  kernels.maxpool_indices(context, pool.window, winners, indices);
  driver.check("indices", indices);

  if (!is_floating(pool.dtype)) return;
  const Array gathered = pool.y(), scattered = pool.x();
  kernels.maxpool_gather(context, pool.window, x, winners, gathered);
  driver.check("gather", gathered);
  kernels.maxpool_scatter(context, pool.window, pool.y().quarters(), winners, scattered);
  driver.check("scatter", scattered);
}

void run_mean(Driver& driver, const Pool& pool) {
  const Kernels& kernels = driver.kernels;
  const Array x = pool.x().randomize(1), y = pool.y().randomize(1);
  for (const Divisor& divisor : {Divisor{true}, Divisor{false}, Divisor{true, 7}}) {
    const Array mean = pool.y(), spread = pool.x();
    kernels.meanpool(driver.context, pool.window, divisor, x, mean);
    driver.check("mean", mean, kRounded);
    kernels.meanpool_transpose(driver.context, pool.window, divisor, y, spread);
    driver.check("mean_transpose", spread, kRounded);
  }
}

void run_norm(Driver& driver, const Pool& pool) {
  const Kernels& kernels = driver.kernels;
  const Context& context = driver.context;
  const Array x = pool.x().randomize(3), like_x = pool.x().randomize(1),
              like_y = pool.y().randomize(1);
  for (double p : {1.0, 2.0, 3.0, 2.5}) {
    const Array y = pool.y(), scale = pool.y(), gathered = pool.y(), scattered = pool.x();
    kernels.lpnormpool(context, pool.window, p, x, y, scale);
    driver.check("norm", y, kRounded);
    driver.check("scale", scale);
    kernels.power_gather(context, pool.window, {p - 1, true}, like_x, x, scale, gathered);
    driver.check("power_gather", gathered, kRounded);
    kernels.power_scatter(context, pool.window, {p - 1, false}, like_y, x, scale, scattered);
    driver.check("power_scatter", scattered, kRounded);
  }
}

void run_columns(Driver& driver, const Pool& pool) {
  Pool by_tap = pool;
  by_tap.channels *= pool.window.taps();
  const Array columns = by_tap.y(), image = pool.x();
  driver.kernels.im2col(driver.context, pool.window, pool.x().quarters(), columns);
  driver.check("im2col", columns);
  driver.kernels.col2im(driver.context, pool.window, by_tap.y().quarters(), image);
  driver.check("col2im", image);
}

}  // namespace

void run_pooling(Driver& driver) {
  for (Pool pool : kPools)
    for (Layout layout : {Layout::contiguous, Layout::channels_last})
      for (DType dtype : {DType::float64, DType::float32, DType::float16, DType::bfloat16,
                          DType::uint8, DType::int8, DType::int16, DType::int32, DType::int64}) {
        pool.layout = layout;
        pool.dtype = dtype;
        driver.begin(pool.name, dtype, layout);
        run_max(driver, pool);
        if (!is_floating(dtype)) continue;
        run_mean(driver, pool);
        if (size_of(dtype) >= 4) run_norm(driver, pool);
        if (layout == Layout::contiguous) run_columns(driver, pool);
      }

  const Pool large{"streamed stores", 1, 64, make_window({{128, 2, 2}, {128, 2, 2}}),
                   DType::float64};
  driver.begin(large.name, large.dtype);
  run_max(driver, large);
}

}  // namespace torchnnx::variants
