#include "burnish/train/throughput.h"

#include "burnish/core/device.h"
#include "burnish/core/meter.h"
#include "burnish/ops/matmul.h"

namespace burnish {

double measure_gemm_rate(const Model& model, int64_t rows) {
  // More rows would be no faster, and might not fit.
  rows = std::min<int64_t>(rows, model.device().is_cpu() ? 1024 : 16384);
  const ModelConfig& config = model.config();
  const auto filled = [&](int64_t height, int64_t width) {
    return at::full({height, width}, 0.1, at::device(model.device()).dtype(model.weights().dtype()));
  };
  const Tensor input = filled(rows, config.hidden);
  const Tensor weight = filled(config.mlp_input_width(), config.hidden);
  const Tensor output = filled(rows, config.mlp_input_width());
  double least_seconds = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < 4; ++trial) {
    synchronize(model.device());
    const Meter clock(model.device());
    ops::linear(model.backend(), input, weight, {}, output);
    synchronize(model.device());
    least_seconds = std::min(least_seconds, clock.seconds());
  }
  return 2.0 * static_cast<double>(rows * weight.numel()) / least_seconds;
}

}  // namespace burnish
