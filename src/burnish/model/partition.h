#pragma once

#include <vector>

#include "burnish/core/range.h"

namespace burnish {

/// Where a pipeline's stages lie. Each rank has `chunks` of them, dealt in turn or, if `is_folded`, out and
/// back in a V.
struct Stages {
  int64_t ranks = 1;
  int64_t chunks = 1;
  bool is_folded = false;

  int64_t count() const { return ranks * chunks; }
  int64_t rank_of(int64_t stage) const {
    return is_folded && stage >= ranks ? count() - 1 - stage : stage % ranks;
  }
  int64_t stage_of(int64_t rank, int64_t chunk) const {
    return is_folded && chunk == 1 ? count() - 1 - rank : chunk * ranks + rank;
  }

  bool operator==(const Stages&) const = default;
};

/// Which part of a model one rank holds. By default that is all of it.
struct Partition {
  Stages stages;
  int64_t pipeline_rank = 0;
  int64_t shards = 1;
  int64_t shard = 0;
  bool offload = false;  ///< Whether it rests on the host.

  /// Whether a block's weights must be gathered before they are used.
  bool gathers() const { return shards > 1 || offload; }

  /// Whether some of the weights are on other ranks only.
  bool is_spread() const { return shards > 1 || stages.ranks > 1; }

  bool operator==(const Partition&) const = default;
};

/// Each stage's blocks, such that the ranks have about equal work. The heads cost as much as `head_cost`
/// layers, and may have a stage to themselves.
std::vector<Range> cut_stages(const Stages& stages, int64_t layers, double head_cost);

}  // namespace burnish
