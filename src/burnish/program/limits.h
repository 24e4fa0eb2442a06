#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "burnish/model/model.h"

namespace burnish {

/// How work is split to fit a device's memory. No limit changes a result beyond rounding.
struct MemoryLimits {
  int64_t micro_batch_tokens = 0;  ///< A longer sequence is a micro-batch by itself.
  int64_t head_chunk_tokens = 0;
  int64_t activation_bytes = 0;       ///< For a micro-batch's records. Layers that do not fit are recomputed.
  std::optional<bool> recompute_all;  ///< If set, recompute all layers or none.
  int64_t live_sequences = 0;         ///< How many sequences decode at once.
  int64_t steps_per_sync = 1;         ///< How many decode steps run before the host reads their tokens.
  int64_t cache_bytes = 0;            ///< For generation. The tape may use what the KV cache leaves of this.
  int64_t tape_bytes = 0;
  /// A micro-batch with more tokens keeps its recomputed layers' inputs on the host.
  int64_t offload_above_tokens = std::numeric_limits<int64_t>::max();

  /// Lowers the limits after running out of memory. Returns false if they cannot go lower.
  bool shrink();

  /// How many layers must be recomputed in a micro-batch of `tokens`.
  int64_t recomputed_layers(const Model& model, int64_t tokens) const;
};

/// How many layers' records for `tokens` fit in `bytes`, if the other layers keep only their input.
int64_t records_that_fit(const Model& model, int64_t tokens, int64_t bytes);

}  // namespace burnish
