#include <cmath>
#include <numeric>

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {

Tensor sum_of_squares(const Tensor& values) {
  constexpr int64_t block_size = 4096;
  const float* data = pointer(values);
  std::vector<float> sums(divide_up(values.numel(), block_size));
  for_blocks(values.numel(), block_size, 1,
             [&](int64_t block, Range range) { sums[block] = kernels().sum_of_squares(data, range); });
  return at::scalar_tensor(static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0)),
                           values.options());
}

void adamw(const AdamBuffers& buffers, const AdamStep& step) {
  const AdamArguments task{
      .master = pointer(buffers.master),
      .gradient = pointer(buffers.gradient),
      .first_moment = pointer(buffers.first_moment),
      .second_moment = pointer(buffers.second_moment),
      .compute = array(buffers.compute),
      .gradient_scale = static_cast<float>(step.gradient_scale),
      .one_minus_beta1 = static_cast<float>(1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .one_minus_beta2 = static_cast<float>(1 - step.beta2),
      .epsilon = static_cast<float>(step.epsilon),
      .decay = static_cast<float>(1 - step.learning_rate * step.weight_decay),
      .step_size = static_cast<float>(step.learning_rate / step.correction(step.beta1)),
      .inverse_sqrt_correction = static_cast<float>(1 / std::sqrt(step.correction(step.beta2))),
  };
  launch(kernels().adamw, task, buffers.master.numel(), 1);
}

}  // namespace burnish::ops::cpu
