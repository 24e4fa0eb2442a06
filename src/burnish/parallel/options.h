#pragma once

#include <optional>
#include <string>

#include "burnish/core/options.h"
#include "burnish/model/partition.h"

namespace burnish {

struct ShardingOptions {
  bool reshard_after_forward = true;  ///< False keeps gathered weights until a pass has no more use for them.
  bool no_sync = false;               ///< Keeps whole gradients, and reduces them after the last micro-batch.
  bool offload = false;

  void visit(OptionVisitor& visit);
};

/// Under PaddleNLP's names, where it has them.
struct PipelineOptions {
  int64_t pipeline_parallel_degree = 1;
  int64_t virtual_pp_degree = 1;
  std::optional<std::string> pipeline_schedule;  ///< Unset: by Paddle's rules.
  int64_t micro_batches = 1;                     ///< The fewest in a step.
  bool best_unbalanced_scheduler = false;
  bool forward_backward_overlap_scheduler = false;
  bool enable_offload_queue = false;
  bool enable_timer = false;

  void visit(OptionVisitor& visit);
  void check() const;

  /// gpipe, 1f1b, interleaved, zero_bubble, zbv or dualpipev.
  std::string schedule() const;
  Stages stages() const;

  /// Whether the schedule parts input gradients from weight gradients.
  bool splits_backward() const;

  /// The schedule cannot run with fewer.
  int64_t least_micro_batches() const;
};

}  // namespace burnish
