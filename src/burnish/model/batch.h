#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "burnish/core/tensor.h"
#include "burnish/ops/causal_conv.h"
#include "burnish/ops/delta_rule.h"
#include "burnish/ops/paged_attention.h"

namespace burnish {

/// One layer's part of a `Paging`.
struct LayerPaging {
  ops::LayerCache cache;
  Tensor slots;
  std::optional<ops::PageTable> table;
  Tensor past_slots;

  /// The cached keys and values that a prefill attends to, if any. Read them before storing the new ones,
  /// which may overwrite the oldest of a sliding window.
  Tensor past() const { return past_slots.defined() ? ops::read_cache(cache, past_slots) : Tensor(); }
};

/// What a recurrent layer keeps of each sequence during generation. A slot holds one sequence.
struct RecurrentCache {
  Tensor conv_inputs;  ///< [slots, taps, channels]: the input at position p is in place p % taps.
  Tensor states;       ///< [slots, any] float32
};

/// Where a batch's sequences are in each `RecurrentCache`. All are int64.
struct StateSlots {
  Tensor slots;       ///< [sequences]
  Tensor conv_slots;  ///< [stored]: slot * taps + place, for each input of the convolution that is kept.
  Tensor conv_rows;   ///< [stored]: in a prefill, the token for each of those.
  Tensor segments;    ///< [sequences]: in a prefill, the segment in which each ends.
};

/// Where generation stores a batch's keys and values, for each of the model's `CacheGroups`. Index tensors
/// are int64.
struct Paging {
  std::vector<ops::LayerCache> cache;  ///< For each block, or for each of a module's attention calls.
  Tensor slots;                        ///< [groups, stored]: each entry's position in the cache.
  Tensor rows;  ///< [stored]: in a prefill, the token for each slot. A shared token has several slots.
  /// Present in a decode step, which stores one entry for each row. Its pages are [groups, rows, max pages].
  std::optional<ops::PageTable> table;
  std::vector<RecurrentCache> states;  ///< For each block.
  StateSlots state_slots;
  Tensor past_slots;  ///< [groups, cached]: in a prefill that continues sequences, their earlier tokens.

  LayerPaging of(size_t layer) const {
    LayerPaging part{cache.at(layer), slots[cache[layer].group], table};
    if (part.table) part.table->pages = part.table->pages[part.cache.group];
    if (past_slots.defined()) part.past_slots = past_slots[part.cache.group];
    return part;
  }
};

/// One RoPE's values for a batch's tokens, in float32.
struct Rotation {
  Tensor cosines_and_sines;  ///< [tokens, width]
  Tensor query_scale;        ///< [tokens, 1], or absent.
};

/// One sequence of a batch, on the host.
struct HostSequence {
  std::vector<int32_t> tokens;
  std::vector<int32_t> outputs;  ///< Positions.
  std::vector<int32_t> rows;     ///< Each token's row in the packed batch. Empty in a decode step.
  int64_t images = 0;
};

/// What a `Module` needs beside the packed tokens, since it may have to run each sequence as a row of its
/// own.
struct ModuleBatch {
  std::vector<HostSequence> sequences;
  bool is_training = false;
  bool has_backward = false;
  int64_t recomputed_layers = 0;
  bool needs_router_logits = false;
  bool needs_own_loss = false;
  /// Returns what the module's outputs other than its state add to the loss. All three may be absent.
  std::function<Tensor(const Tensor& router_logits, const Tensor& own_loss)> auxiliary_loss;
};

/// A loss on the routers' probabilities [tokens, experts] in float32, for one batch.
class RouterLoss {
 public:
  virtual ~RouterLoss() = default;

  /// Only the first call for each layer counts.
  virtual void observe(int64_t layer, const Tensor& probabilities) = 0;

  /// The probabilities' gradient, which is the same in each layer. All layers must have picked their experts.
  virtual Tensor gradient() = 0;
};

/// The tokens of one forward pass, packed with no padding, and how they attend to each other.
struct Batch {
  Tensor tokens;                    ///< [tokens] int64
  Tensor positions;                 ///< [tokens] int64
  std::vector<Rotation> rotations;  ///< For each of the config's RoPEs.
  ops::Layout layout;               ///< Unused in a decode step.
  Tensor output_rows;   ///< [outputs] int64: the tokens whose final hidden state is wanted. Absent: all.
  Tensor dropout_keys;  ///< [tokens] int64. Absent: no dropout.
  Tensor tape_rows;     ///< [tokens] int64: the tape's row for each token, if a tape is used.
  std::optional<Paging> paging;

  // Only recurrent layers use these two. In a decode step, the convolution's sources are rows of its cache.
  // In a prefill that continues sequences, those rows follow the batch's own.
  ops::ConvIndex conv;
  ops::DeltaLayout delta;

  /// [tokens, layers, experts per token] int16, or absent. A layer with experts uses those that are given
  /// here, and replaces each -1 by its own pick.
  Tensor expert_picks;
  RouterLoss* router_loss = nullptr;

  /// For sequences that are too long for the device. A layer's feed-forward part takes at most this many
  /// tokens at a time, if it is not 0, and the inputs that recomputed layers keep may wait on the host.
  int64_t feed_forward_tokens = 0;
  bool offloads_inputs = false;

  ModuleBatch for_module;  ///< Empty on the native path.
};

}  // namespace burnish
