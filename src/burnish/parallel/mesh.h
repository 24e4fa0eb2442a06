#pragma once

#include <optional>
#include <string>

#include "burnish/core/options.h"
#include "burnish/core/slice.h"
#include "burnish/model/model.h"
#include "burnish/model/partition.h"
#include "burnish/parallel/world.h"

namespace burnish {

struct ShardingOptions {
  bool reshard_after_forward = true;  ///< False keeps gathered weights until their last use in a pass.
  bool no_sync = false;  ///< Keeps unsharded gradients, and reduces them after the last micro-batch.
  bool offload = false;

  void visit(OptionVisitor& visit);
};

/// The names are PaddleNLP's, where it has them.
struct PipelineOptions {
  int64_t pipeline_parallel_degree = 1;
  int64_t virtual_pp_degree = 1;
  std::optional<std::string> pipeline_schedule;  ///< Unset: chosen by Paddle's rules.
  int64_t micro_batches = 1;                     ///< The minimum number in a step.
  bool best_unbalanced_scheduler = false;
  bool forward_backward_overlap_scheduler = false;
  bool enable_offload_queue = false;
  bool enable_timer = false;

  void visit(OptionVisitor& visit);
  void check() const;

  /// gpipe, 1f1b, interleaved, zero_bubble, zbv or dualpipev.
  std::string schedule() const;
  StageLayout stages() const;

  /// Whether the schedule computes input gradients and weight gradients separately.
  bool splits_backward() const;

  /// The fewest micro-batches that the schedule can run with.
  int64_t min_micro_batches() const;
};

/// The process groups of a run, like PyTorch's `DeviceMesh`. A default mesh is this process alone.
///
/// A rank's number is (pipeline rank * replicate size + replicate rank) * shard size + shard rank.
struct Mesh {
  World world;
  Group shard_group;      ///< The ranks that shard one copy of this stage's blocks (FSDP).
  Group replicate_group;  ///< The ranks that hold the same shard of the same blocks (DDP).
  Group data_parallel;    ///< Both of those together. Each of these replicas takes a share of a batch.
  Group pipeline;         ///< The stages of this replica's pipeline.
  Group embedding_group;  ///< The pipeline's first and last ranks, which both hold a tied embedding.
  ShardingOptions sharding;
  PipelineOptions pipeline_options;

  bool is_pipeline() const { return pipeline.size() > 1; }

  /// The part of a model that this rank holds.
  Partition partition() const;

  /// Throws if the groups are inconsistent, or if the model was loaded for another mesh.
  void check(const Model& model) const;

  /// Gathers the full tensor from the ranks' slices, on `root` or else on all ranks. If the model is not
  /// distributed, the result is a view.
  Tensor gather(const Slice& slice, std::optional<int64_t> root = {}) const;

  /// Gathers every `step`th element of the full tensor on all ranks, on the host and in float32.
  Tensor sample(const Slice& slice, int64_t step) const;
};

}  // namespace burnish
