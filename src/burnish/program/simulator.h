#pragma once

#include <vector>

#include "burnish/model/partition.h"

namespace burnish {

/// `backward` computes both gradients as one piece of work.
enum class Computation { forward, input_gradient, weight_gradient, backward };

/// One stage's work on one micro-batch.
struct StageAction {
  Computation computation = Computation::forward;
  int64_t stage = 0;
  int64_t micro_batch = 0;
  bool is_paired =
      false;  ///< A forward that is interleaved with the next action, a backward of another micro-batch.
  double start = 0;  ///< A simulation sets these two.
  double end = 0;
};

/// What each rank of a pipeline computes, in order.
struct PipelineSchedule {
  StageLayout stages;
  int64_t micro_batches = 0;
  std::vector<std::vector<StageAction>> ranks;

  /// In decoding, a micro-batch takes the tokens sampled by the one this many before it. Otherwise 0.
  int64_t feedback = 0;
};

/// The time that a stage takes for one micro-batch.
struct StageCost {
  double forward = 0;
  double input_gradient = 0;
  double weight_gradient = 0;

  double of(Computation computation) const;
};

/// Costs with which each kind of pass through all of a rank's stages takes 1.
std::vector<StageCost> even_costs(const StageLayout& stages);

/// Costs in units of one layer's forward pass. In training, the fused head computes its gradients during the
/// last stage's forward pass.
std::vector<StageCost> estimate_costs(const std::vector<Range>& stages, double head_cost, bool is_training);

struct Simulation {
  double step_time = 0;
  double idle_share = 0;
  std::vector<double> peak_activations;  ///< By rank. 1 is one micro-batch through all of its stages.

  double max_activations() const;
};

/// Times each action, starting it once its rank is free and its input has arrived. A transfer between ranks
/// takes `transfer`. Throws on a deadlock.
Simulation simulate(PipelineSchedule& schedule, const std::vector<StageCost>& costs, double transfer = 0);

}  // namespace burnish
