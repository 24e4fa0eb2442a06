#pragma once

#include "burnish/core/slice.h"
#include "burnish/model/model.h"
#include "burnish/parallel/options.h"
#include "burnish/parallel/world.h"

namespace burnish {

/// How the ranks share a run. A default mesh is this process alone.
///
/// A rank's number is (pipeline rank * copies + copy) * shards + shard. The ranks with one pipeline rank are
/// its replicas, and each has its own share of a batch.
struct Mesh {
  World world;
  Group shards;    ///< Between them they hold one copy of this rank's blocks.
  Group copies;    ///< They hold the same shard of the same blocks.
  Group replicas;  ///< The shards of all the copies.
  Group pipeline;  ///< This replica's way through the model.
  Group ends;      ///< Its first rank and its last, which both hold a tied embedding.
  ShardingOptions sharding;
  PipelineOptions pipelining;

  bool is_pipeline() const { return pipeline.size() > 1; }

  /// What a model must be loaded with to run on this mesh.
  Partition partition() const;

  /// Refuses groups that do not fit together, or a model that was loaded for others.
  void check(const Model& model) const;

  /// The tensor that the ranks' slices make, on `root` only or else on all. One that is not spread is a view.
  Tensor whole(const Slice& slice, std::optional<int64_t> root = {}) const;

  /// Every `step`th element of that tensor, on all ranks, on the host and in float32.
  Tensor sample(const Slice& slice, int64_t step) const;
};

}  // namespace burnish
