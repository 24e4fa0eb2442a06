#pragma once

#include <span>
#include <vector>

#include "burnish/core/range.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// Cuts sequences into runs of about equal work and at most about `most_tokens`, never inside a run of
/// `unit`. Only neighbours are counted on to share a prefix.
std::vector<Range> cut_micro_batches(std::span<const Sequence> sequences, int64_t most_tokens,
                                     int64_t unit = 1);

/// The same into exactly `count` runs. The last may be empty.
std::vector<Range> cut_evenly(std::span<const Sequence> sequences, int64_t count, int64_t unit = 1);

/// How many tokens the sequences pack to, if only neighbours share a prefix.
int64_t packed_tokens(std::span<const Sequence> sequences);

}  // namespace burnish
