#include "burnish/ops/lora.h"

#include "burnish/ops/cuda/kernels.h"
#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace {

void check_lora(const Tensor& low_rank, const Tensor& up, std::span<const Range> columns, const Tensor& out) {
  require(!columns.empty() && std::ssize(columns) <= cuda::max_lora_adapters,
          "lora_expand takes 1 to {} adapters, but got {}.", cuda::max_lora_adapters, columns.size());
  require(up.dim() == 2 && up.size(1) > 0 && out.dim() == 2,
          "LoRA's B matrices and output must be matrices, with a rank of at least 1, but are {} and {}.",
          up.sizes(), out.sizes());
  int64_t rows = 0;
  int64_t previous_end = 0;
  for (const Range range : columns) {
    require(previous_end <= range.first && range.size() > 0 && range.end <= out.size(1),
            "An adapter's columns must be a non-empty part of [{}, {}), but are [{}, {}).", previous_end,
            out.size(1), range.first, range.end);
    rows += range.size();
    previous_end = range.end;
  }
  const at::ScalarType dtype = compute_dtype("LoRA's output", out);
  check_tensor("LoRA's output", out, out.sizes(), dtype);
  check_tensor("The stack of LoRA's B matrices", up, {rows, up.size(1)}, dtype);
  check_tensor("LoRA's low-rank input", low_rank, {out.size(0), std::ssize(columns) * up.size(1)}, dtype);
}

}  // namespace

void lora_expand(Backend backend, const Tensor& low_rank, const Tensor& up, std::span<const Range> columns,
                 float scale, const Tensor& out) {
  check_lora(low_rank, up, columns, out);
  if (backend == Backend::cuda) return cuda::lora_expand(low_rank, up, columns, scale, out);

  // This is the plain definition. The CPU's path differs only in its matrix product.
  const Tensor scaled = low_rank * scale;
  const int64_t rank = up.size(1);
  int64_t first_row = 0;
  for (int64_t adapter = 0; adapter < std::ssize(columns); ++adapter) {
    const Range range = columns[adapter];
    matmul(backend, scaled.narrow(1, adapter * rank, rank), up.narrow(0, first_row, range.size()).t(),
           out.narrow(1, range.first, range.size()), Write::add);
    first_row += range.size();
  }
}

}  // namespace burnish::ops
