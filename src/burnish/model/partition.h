#pragma once

#include <vector>

#include "burnish/core/range.h"

namespace burnish {

/// Maps a pipeline's stages to its ranks. Each rank has `chunks` stages (virtual stages), assigned
/// round-robin or, if `is_v_shaped`, in rank order and then in reverse.
struct StageLayout {
  int64_t ranks = 1;
  int64_t chunks = 1;
  bool is_v_shaped = false;

  int64_t count() const { return ranks * chunks; }
  int64_t rank_of(int64_t stage) const {
    return is_v_shaped && stage >= ranks ? count() - 1 - stage : stage % ranks;
  }
  int64_t stage_of(int64_t rank, int64_t chunk) const {
    return is_v_shaped && chunk == 1 ? count() - 1 - rank : chunk * ranks + rank;
  }

  bool operator==(const StageLayout&) const = default;
};

/// Which part of a model one rank holds. By default that is all of it.
struct Partition {
  StageLayout stages;
  int64_t pipeline_rank = 0;
  int64_t shards = 1;
  int64_t shard = 0;
  bool offload = false;  ///< Whether its weights are stored on the host.

  /// Whether a block's weights must be gathered before they are used.
  bool needs_gather() const { return shards > 1 || offload; }

  /// Whether the model is sharded or pipelined, so that this rank lacks some of its weights.
  bool is_distributed() const { return shards > 1 || stages.ranks > 1; }

  bool operator==(const Partition&) const = default;
};

/// Assigns blocks to stages so that the ranks have about equal work. The heads cost as much as `head_cost`
/// layers, and may get a stage to themselves.
std::vector<Range> assign_stages(const StageLayout& stages, int64_t layers, double head_cost);

}  // namespace burnish
