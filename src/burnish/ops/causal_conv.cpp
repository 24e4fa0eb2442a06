#include "burnish/ops/causal_conv.h"

#include <numeric>

#include "burnish/ops/dispatch.h"
#include "burnish/ops/recurrent_arguments.h"
#include "burnish/ops/rows.h"

namespace burnish::ops {
namespace plain {
namespace {

/// [tokens, taps, channels] float32
Tensor windows_of(const Tensor& input, int64_t channels, const Tensor& sources) {
  return input.narrow(1, 0, channels)
      .index({sources.clamp_min(0)})
      .to(at::kFloat)
      .masked_fill((sources < 0).unsqueeze(2), 0);
}

}  // namespace

Tensor causal_conv(const Tensor& input, const Tensor& taps, const Tensor& sources) {
  return at::silu((windows_of(input, taps.size(1), sources) * taps).sum(1)).to(input.scalar_type());
}

Tensor causal_conv_backward(const Tensor& output_gradient, const Tensor& input, const Tensor& taps,
                            const ConvIndex& index, const Tensor& input_gradient) {
  const Tensor windows = windows_of(input, taps.size(1), index.sources);
  const Tensor gradient =
      at::silu_backward(output_gradient.to(at::kFloat), (windows * taps).sum(1)).unsqueeze(1);
  const Tensor sums = taps.new_zeros({input.size(0) + 1, taps.size(1)});
  add_rows(sums, index.sources.flatten() + 1, (gradient * taps).flatten(0, 1));
  input_gradient.narrow(1, 0, taps.size(1)).copy_(sums.slice(0, 1));
  return (gradient * windows).sum(0);
}

}  // namespace plain

namespace {

/// Checks the arguments, and returns the weight as the back ends take it: [taps, channels] float32.
Tensor checked_taps(const Tensor& input, const Tensor& weight, const Tensor& sources) {
  check_tensor("The convolution's input", input, {input.size(0), std::max(input.size(1), weight.size(0))},
               compute_dtype("The convolution's weight", weight));
  require(weight.size(1) <= max_conv_taps, "A convolution has at most {} taps, but this one has {}.",
          max_conv_taps, weight.size(1));
  check_tensor("The convolution's sources", sources, {sources.size(0), weight.size(1)}, at::kLong);
  return weight.new_empty({weight.size(1), weight.size(0)}, at::kFloat).copy_(weight.t());
}

}  // namespace

ConvIndex index_conv(const std::vector<Segment>& segments, int64_t taps, at::Device device) {
  std::vector<int64_t> sources;
  for (const Segment& segment : segments) {
    int64_t previous = -1;
    if (segment.prefix >= 0) previous = segments[segment.prefix].start + segments[segment.prefix].length - 1;
    for (int64_t row = segment.start; row < segment.start + segment.length; previous = row++) {
      for (int64_t tap = 1; tap < taps; ++tap)
        sources.push_back(previous < 0 ? -1 : sources[previous * taps + tap]);
      sources.push_back(row);
    }
  }
  std::vector<int64_t> starts(sources.size() / taps + 1);
  for (const int64_t row : sources) starts[row + 1] += row >= 0 ? 1 : 0;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int64_t> readers(starts.back());
  std::vector<int64_t> next = starts;
  for (int64_t element = 0; element < std::ssize(sources); ++element) {
    if (sources[element] >= 0) readers[next[sources[element]]++] = element;
  }
  return {to_tensor(sources, device).view({-1, taps}), to_tensor(starts, device), to_tensor(readers, device)};
}

Tensor causal_conv(Backend backend, const Tensor& input, const Tensor& weight, const Tensor& sources) {
  return dispatch(backend, plain::causal_conv, cpu::causal_conv, cuda::causal_conv)(
      input, checked_taps(input, weight, sources), sources);
}

void causal_conv_backward(Backend backend, const Tensor& output_gradient, const Tensor& input,
                          const Tensor& weight, const ConvIndex& index, const Tensor& input_gradient,
                          const Tensor& weight_gradient) {
  const Tensor taps = checked_taps(input, weight, index.sources);
  check_tensor("The convolution's output gradient", output_gradient, {input.size(0), weight.size(0)},
               input.scalar_type());
  check_tensor("The convolution's input gradient", input_gradient, input.sizes(), input.scalar_type());
  check_tensor("The convolution's readers", index.reader_starts, {input.size(0) + 1}, at::kLong);
  const Tensor taps_gradient =
      dispatch(backend, plain::causal_conv_backward, cpu::causal_conv_backward, cuda::causal_conv_backward)(
          output_gradient, input, taps, index, input_gradient);
  if (weight_gradient.defined()) weight_gradient.add_(taps_gradient.t());
}

}  // namespace burnish::ops
