#pragma once

#include <span>

#include "burnish/core/range.h"
#include "burnish/core/tensor.h"
#include "burnish/ops/backend.h"

namespace burnish::ops {

/// Adds the outputs of one to four LoRA adapters to their modules' columns, like vLLM's lora_expand.
///
/// `low_rank` is [tokens, adapters * rank]. `up` is [sum of the columns' sizes, rank]: the adapters' B
/// matrices, stacked. Adapter i adds scale * low_rank[:, i * rank : (i + 1) * rank] · (its rows of up)ᵀ to
/// out[:, columns[i]], where `out` is [tokens, width]. The ranges ascend, and need not be adjacent or cover
/// `out`. All tensors are in the compute dtype.
void lora_expand(Backend backend, const Tensor& low_rank, const Tensor& up, std::span<const Range> columns,
                 float scale, const Tensor& out);

}  // namespace burnish::ops
