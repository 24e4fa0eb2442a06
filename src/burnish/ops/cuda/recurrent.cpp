// The causal convolution and the gated delta rule.

#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {
namespace {

/// A block takes several tokens only if there are many, and loads the weights once for all of them.
int64_t conv_blocks(const Tensor& sources) {
  return std::min(sources.size(0), 2 * multiprocessors);
}

void launch_conv(const Tensor& input, const Tensor& taps, const Tensor& sources, const Tensor& output,
                 const Tensor& weight_partials = {}) {
  const Launcher on(input);
  dispatch_dtype(input, [&]<typename T>(T) {
    on.launch(CausalConv<T>{.input = on(input),
                            .weight = on(taps),
                            .sources = on(sources),
                            .output = on(output),
                            .weight_partials = on(weight_partials),
                            .tokens = sources.size(0),
                            .channels = taps.size(1),
                            .width = input.size(1),
                            .taps = static_cast<int>(taps.size(0))},
              {conv_blocks(sources), tiles_of(output).y});
  });
}

}  // namespace

Tensor causal_conv(const Tensor& input, const Tensor& taps, const Tensor& sources) {
  Tensor output = input.new_empty({sources.size(0), taps.size(1)});
  launch_conv(input, taps, sources, output);
  return output;
}

Tensor causal_conv_backward(const Tensor& output_gradient, const Tensor& input, const Tensor& taps,
                            const ConvIndex& index, const Tensor& input_gradient) {
  const Tensor partials = taps.new_empty({conv_blocks(index.sources), taps.size(0), taps.size(1)});
  launch_conv(input, taps, index.sources, output_gradient, partials);
  const Launcher on(input);
  dispatch_dtype(input, [&]<typename T>(T) {
    on.launch(ConvInputGradient<T>{.gradient = on(output_gradient),
                                   .weight = on(taps),
                                   .reader_starts = on(index.reader_starts),
                                   .readers = on(index.readers),
                                   .input_gradient = on(input_gradient),
                                   .channels = taps.size(1),
                                   .width = input.size(1),
                                   .taps = static_cast<int>(taps.size(0))},
              tiles_of(output_gradient));
  });
  return partials.sum(0);
}

void delta_chunks(DeltaPass pass, const DeltaPasses& passes, Range depth) {
  const Tensor& qkv = passes.inputs.qkv;
  const Launcher on(qkv);
  dispatch_dtype(qkv, [&]<typename T>(T) {
    DeltaChunks<T> kernel = passes.arguments<T>(pass, depth, on);
    const int64_t blocks = std::min(kernel.tasks, multiprocessors);
    const Tensor scratch = empty_floats({blocks, delta_scratch_floats}, qkv);
    kernel.scratch = on(scratch);
    on.launch(kernel, {blocks});
  });
}

Tensor delta_rule_step(const DeltaInputs& inputs, DeltaShape shape, const Tensor& states,
                       const Tensor& slots) {
  const Launcher on(states);
  Tensor output = inputs.qkv.new_empty({slots.numel(), shape.value_width()});
  dispatch_dtype(output, [&]<typename T>(T) {
    on.launch(DeltaStep<T>{.shape = shape,
                           .qkv = on(inputs.qkv),
                           .log_decay = on(inputs.log_decay),
                           .beta = on(inputs.beta),
                           .slots = on(slots),
                           .states = on(states),
                           .output = on(output)},
              {slots.numel(), shape.value_heads});
  });
  return output;
}

}  // namespace burnish::ops::cuda
