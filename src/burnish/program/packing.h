#pragma once

#include <optional>
#include <span>
#include <vector>

#include "burnish/core/random.h"
#include "burnish/core/range.h"
#include "burnish/model/model.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// Sequences concatenated on the host with no padding. A prefix that several share, such as a group's prompt
/// or a system prompt, is stored once. The outputs keep the sequences' order.
struct Packed {
  std::vector<int64_t> tokens;
  std::vector<int64_t> positions;
  std::vector<ops::Segment> segments;
  std::vector<std::vector<int32_t>> rows;  ///< For each sequence, the row of each input that is not cached.
  std::vector<int64_t> output_rows;
  std::vector<int64_t> targets;  ///< The token after each output, or 0 at a sequence's end.
};

Packed pack(std::span<const Sequence> sequences);

/// Prepares sequences for the general path. A module gets all their tokens, as its plain forward pass would.
void for_module(std::span<Sequence> sequences, bool shares_prefixes);

/// Whether `for_model` changes anything for this model.
bool restricts_packing(const Model& model);

/// Prepares sequences for packing. A sequence past LongRoPE's threshold shares no prefix with a shorter one.
void for_model(std::span<Sequence> sequences, const Model& model);

/// The sequences with their rows in `packed`.
std::vector<HostSequence> host_sequences(std::span<const Sequence> sequences, const Packed& packed);

void require_in_vocabulary(const ModelConfig& config, int64_t token);

/// Checks the token ids and copies the batch to the model's device. With a `dropout` key, a token's dropout
/// mask depends only on that key and the tokens up to it, so packing does not change it.
Batch make_batch(const Model& model, std::span<const Sequence> sequences, const Packed& packed,
                 std::optional<RandomKey> dropout = {});

/// Gives the batch the sequences' `expert_picks`. A token that several share gets those of the last.
void replay_routing(std::span<const Sequence> sequences, const Packed& packed, Batch& batch);

}  // namespace burnish
