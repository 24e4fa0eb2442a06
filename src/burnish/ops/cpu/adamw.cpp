#include <bit>
#include <cmath>
#include <memory>
#include <numeric>

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

std::unique_ptr<const DynamicCode> make_code(bool is_signed) {
  auto code = std::make_unique<DynamicCode>();
  std::copy_n(pointer(dynamic_map(is_signed)), 256, code->map);
  for (int index = 0; index < 255; ++index)
    code->bounds[index] = (code->map[index] + code->map[index + 1]) / 2;
  code->bounds[255] = INFINITY;
  if (!is_signed) code->bounds[0] = 0;  // No positive second moment is rounded to zero.
  for (uint32_t high = 0; high < std::size(code->lowest); ++high) {
    const auto least = std::bit_cast<float>(high << 16 | (high >= 0x8000 ? 0xffff : 0));
    code->lowest[high] = std::lower_bound(code->bounds, code->bounds + 255, least) - code->bounds;
  }
  return code;
}

template <bool is_signed>
Moment moment_of(const ops::Moment& moment) {
  if (!moment.scales.defined()) return {.values = pointer(moment.values)};
  static const auto code = make_code(is_signed);
  return {.codes = pointer<uint8_t>(moment.values), .scales = pointer(moment.scales), .code = code.get()};
}

}  // namespace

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
  const AdamArguments task{.master = array(buffers.master),
                           .compute = array(buffers.compute),
                           .gradient = pointer(buffers.gradient),
                           .first = moment_of<true>(buffers.first),
                           .second = moment_of<false>(buffers.second),
                           .size = buffers.master.numel(),
                           .factors = step.factors()};
  launch(kernels().adamw, task, divide_up(task.size, moment_block), moment_block);
}

}  // namespace burnish::ops::cpu
