#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"

namespace burnish::ops::cuda {

void dequantize(const QuantizedMatrix& matrix, const Tensor& out) {
  const Launcher on(out);
  dispatch_dtype(out, [&]<typename T>(T) {
    on.launch(Dequantize<T>{.matrix = {matrix.layout, on(matrix.bytes)}, .out = on(out)}, tiles_of(out));
  });
}

void quantized_linear(const Tensor& input, const QuantizedMatrix& weight, const Tensor& bias,
                      const Tensor& out) {
  const Launcher on(input);
  TORCH_CHECK(out.stride(1) == 1 || out.size(1) == 1, "A kernel got rows that are not contiguous");
  dispatch_dtype(input, [&]<typename T>(T) {
    on.launch(
        QuantizedLinear<T>{.weight = {weight.layout, on(weight.bytes)},
                           .input = on(input),
                           .bias = on(bias),
                           .out = on.strided(out),
                           .out_stride = out.stride(0),
                           .tokens = static_cast<int>(out.size(0)),
                           .outputs = static_cast<int>(out.size(1))},
        {divide_up(out.size(1), quantized_tile_outputs), divide_up(out.size(0), quantized_tile_tokens)});
  });
}

}  // namespace burnish::ops::cuda
