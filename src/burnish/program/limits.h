#pragma once

#include <cstdint>
#include <optional>

#include "burnish/model/model.h"

namespace burnish {

/// How work is cut to fit a device. No limit changes a result beyond rounding.
struct Limits {
  int64_t micro_batch_tokens = 0;  ///< A longer sequence makes a micro-batch by itself.
  int64_t head_chunk_tokens = 0;
  int64_t activation_bytes = 0;       ///< For a micro-batch's records. Layers past it are recomputed.
  std::optional<bool> recompute_all;  ///< Overrides that, either way.
  int64_t live_sequences = 0;         ///< Decoded at once.
  int64_t decode_burst = 1;           ///< Tokens decoded between two reads by the host.
  int64_t cache_bytes = 0;            ///< For a rollout. The tape gets only what its cache leaves of this.
  int64_t tape_bytes = 0;

  /// Lowers them all, after running out of memory. Returns false if they were as low as they go.
  bool shrink();

  /// How many layers must keep only their input for a micro-batch of `tokens`.
  int64_t recomputed_layers(const Model& model, int64_t tokens) const;
};

/// How many layers' records for `tokens` fit in `bytes`, beside the inputs of the other layers.
int64_t whole_records(const Model& model, int64_t tokens, int64_t bytes);

/// The size of one layer's record for one token.
int64_t record_bytes(const Model& model);

/// The size of one token's keys and values, on the rank of a pipeline that has most layers.
int64_t cache_bytes(const Model& model);

}  // namespace burnish
