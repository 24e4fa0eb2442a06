#include "burnish/program/limits.h"

namespace burnish {

bool MemoryLimits::shrink() {
  if (micro_batch_tokens == 1 && head_chunk_tokens == 1 && live_sequences <= 1) return false;
  for (int64_t* limit : {&micro_batch_tokens, &head_chunk_tokens, &live_sequences})
    *limit = std::max<int64_t>(*limit / 2, 1);
  // This falls faster than the token limit, so that a long sequence, which cannot be split, gets recomputed.
  activation_bytes /= 8;
  tape_bytes = 0;
  offload_above_tokens /= 4;
  return true;
}

int64_t MemoryLimits::recomputed_layers(const Model& model, int64_t tokens) const {
  if (recompute_all) return *recompute_all ? model.layer_count() : 0;
  return model.layer_count() - records_that_fit(model, tokens, activation_bytes);
}

int64_t records_that_fit(const Model& model, int64_t tokens, int64_t bytes) {
  const BlockSizes& layer = model.max_layer_sizes();
  const int64_t spare = bytes / std::max<int64_t>(tokens, 1) - model.layer_count() * layer.input_bytes;
  return std::clamp<int64_t>(spare / (layer.record_bytes - layer.input_bytes), 0, model.layer_count());
}

}  // namespace burnish
