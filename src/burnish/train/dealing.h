#pragma once

#include <span>

#include "burnish/parallel/mesh.h"
#include "burnish/program/sequence.h"

// How a batch, which every rank has, is shared out. Each replica takes a run of its sequences.

namespace burnish {

struct Deal {
  int64_t unit = 1;         ///< This many adjacent sequences are never parted.
  int64_t most_tokens = 0;  ///< In a micro-batch.
                            /// Whether each replica takes what it generated, and not an even share of tokens.
  bool follows_tape = false;
};

/// This rank's micro-batches. Where replicas share a model they all have as many, so some may be empty.
std::vector<Range> own_micro_batches(std::span<const Sequence> sequences, const Mesh& mesh, const Deal& deal);

/// Whether following the tape saves more than its uneven shares lose.
bool is_worth_following_tape(std::span<const Sequence> sequences, const Mesh& mesh);

/// Throws on all ranks unless they have the same sequences. Returns whether `own_vote` is true on all.
bool agree_on_batch(std::span<const Sequence> sequences, const World& world, bool own_vote);

}  // namespace burnish
