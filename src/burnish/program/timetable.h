#pragma once

#include <vector>

#include "burnish/model/partition.h"

namespace burnish {

/// `backward` is the other two kinds of gradient as one piece of work.
enum class Work { forward, input_gradient, weight_gradient, backward };

/// One stage's work on one micro-batch.
struct Slot {
  Work work = Work::forward;
  int64_t stage = 0;
  int64_t micro_batch = 0;
  bool is_paired = false;  ///< A forward that runs block by block with the next slot, another's backward.
  double start = 0;        ///< These two come from a simulation.
  double end = 0;
};

/// What each rank of a pipeline does, in its order.
struct Timetable {
  Stages stages;
  int64_t micro_batches = 0;
  std::vector<std::vector<Slot>> ranks;

  /// In decoding, a micro-batch starts from the tokens of the one this many before it. 0 otherwise.
  int64_t feedback = 0;
};

/// The time that a stage takes for one micro-batch.
struct StageCost {
  double forward = 0;
  double input_gradient = 0;
  double weight_gradient = 0;

  double of(Work work) const;
};

/// Such that each kind of pass through all of a rank's stages costs 1.
std::vector<StageCost> even_costs(const Stages& stages);

/// In units of a layer's forward pass. The fused head forms its gradients in the forward pass of a stage that
/// `learns`.
std::vector<StageCost> estimate_costs(const std::vector<Range>& stages, double head_cost, bool learns);

struct Simulation {
  double step_time = 0;
  double idle_share = 0;
  std::vector<double> peak_activations;  ///< By rank. 1 is one micro-batch through all of its stages.

  double most_activations() const;
};

/// Starts each slot as soon as its rank is free and its input has had `transfer` to come from another rank.
/// Throws if some never can.
Simulation simulate(Timetable& timetable, const std::vector<StageCost>& costs, double transfer = 0);

}  // namespace burnish
