#pragma once

#include "burnish/program/packing.h"
#include "burnish/rollout/decode_step.h"

namespace burnish {

/// Makes the batch of a prefill, which stores its tokens in the cache. `rows` say where each of the `prompts`
/// is stored. Either all of them have cached tokens, or none has.
Batch prefill_batch(const DecodeContext& context, std::span<const Sequence> prompts,
                    std::span<const DecodeRow> rows, const Packed& packed);

}  // namespace burnish
