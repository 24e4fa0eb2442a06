#pragma once

#include "burnish/parallel/options.h"
#include "burnish/program/timetable.h"

// What schedules would do, with no model and no device.

namespace burnish {

/// What a pipeline's work costs. The first three are for an even share of the model, on one rank.
struct CostModel {
  double forward_cost = 1;
  double input_gradient_cost = 1;
  double weight_gradient_cost = 1;
  double transfer_cost = 0;
  int64_t layers = 0;    ///< If given, the stages are cut from this many. Otherwise they are even.
  double head_cost = 0;  ///< As a multiple of a layer.

  void visit(OptionVisitor& visit);
  void check() const;

  std::vector<StageCost> of(const Stages& stages) const;
};

/// The fastest schedule, by simulation, among those that hold at most `most_activations` (see `Simulation`).
/// If none does, the one that holds least.
std::string choose_schedule(const PipelineOptions& options, const CostModel& costs, double most_activations);

/// Proves a training step and simulates it. docs/parallelism.md lists the keys.
Json describe_schedule(const PipelineOptions& options, const CostModel& costs);

}  // namespace burnish
