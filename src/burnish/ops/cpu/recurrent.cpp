// The causal convolution and the gated delta rule.

#include "burnish/ops/cpu/launch.h"
#include "burnish/ops/cpu/operators.h"

namespace burnish::ops::cpu {
namespace {

ConvArguments conv_arguments(const Tensor& input, const Tensor& taps, const Tensor& sources,
                             const Tensor& output) {
  require_within("One more than a convolution's source", sources + 1, input.size(0) + 1);
  return {.taps = taps.size(0),
          .channels = taps.size(1),
          .width = input.size(1),
          .input = array(input),
          .output = array(output),
          .weight = pointer(taps),
          .sources = pointer<int64_t>(sources)};
}

/// Converts to a pointer of any type.
struct AnyPointer {
  void* address;

  template <typename T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

template <typename T>
void run_tasks(void (*kernel)(const DeltaChunks<T>&, int64_t, float*), DeltaPass pass,
               const DeltaPasses& passes, burnish::Range depth) {
  const auto arguments =
      passes.arguments<T>(pass, depth, [](const Tensor& tensor) { return AnyPointer{address_of(tensor)}; });
  for_tasks(arguments.tasks, [&](int64_t task) {
    kernel(arguments, task,
           static_cast<float*>(scratch(delta_scratch_floats + int64_t{max_delta_dim} * max_delta_dim)));
  });
}

}  // namespace

Tensor causal_conv(const Tensor& input, const Tensor& taps, const Tensor& sources) {
  Tensor output = input.new_empty({sources.size(0), taps.size(1)});
  const ConvArguments task = conv_arguments(input, taps, sources, output);
  for_rows(output.size(0), taps.numel(), [&](Range rows) { kernels().causal_conv(task, rows, nullptr); });
  return output;
}

Tensor causal_conv_backward(const Tensor& output_gradient, const Tensor& input, const Tensor& taps,
                            const ConvIndex& index, const Tensor& input_gradient) {
  constexpr int64_t block_rows = 64;
  ConvArguments task = conv_arguments(input, taps, index.sources, output_gradient);
  task.input_gradient = array(input_gradient);
  task.reader_starts = pointer<int64_t>(index.reader_starts);
  task.readers = pointer<int64_t>(index.readers);
  const Tensor totals = taps.new_zeros({divide_up(input.size(0), block_rows), taps.size(0), taps.size(1)});
  for_blocks(input.size(0), block_rows, taps.numel(), [&](int64_t block, Range rows) {
    kernels().causal_conv(task, rows, pointer(totals) + block * taps.numel());
  });
  launch(kernels().conv_input_gradient, task, input.size(0), taps.numel());
  return totals.sum(0);
}

void delta_chunks(DeltaPass pass, const DeltaPasses& passes, burnish::Range depth) {
  if (passes.inputs.qkv.scalar_type() == at::kFloat)
    return run_tasks(kernels().delta_chunks, pass, passes, depth);
  run_tasks(kernels().bfloat16_delta_chunks, pass, passes, depth);
}

Tensor delta_rule_step(const DeltaInputs& inputs, DeltaShape shape, const Tensor& states,
                       const Tensor& slots) {
  require_within("A state's slot", slots, states.size(0));
  Tensor output = inputs.qkv.new_empty({slots.numel(), shape.value_width()});
  launch(kernels().delta_step,
         {shape, array(inputs.qkv), array(output), pointer(inputs.log_decay), pointer(inputs.beta),
          pointer(states), pointer<int64_t>(slots)},
         slots.numel() * shape.value_heads, shape.key_dim * shape.value_dim);
  return output;
}

}  // namespace burnish::ops::cpu
