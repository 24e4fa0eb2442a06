#pragma once

#include "burnish/parallel/mesh.h"
#include "burnish/program/executor.h"
#include "burnish/program/simulator.h"

namespace burnish {

/// The first three costs are those of one rank's even share of the model.
struct CostModel {
  double forward_cost = 1;
  double input_gradient_cost = 1;
  double weight_gradient_cost = 1;
  double transfer_cost = 0;
  int64_t layers = 0;    ///< If positive, this many layers are split into stages. Otherwise stages are equal.
  double head_cost = 0;  ///< As a multiple of a layer.

  void visit(OptionVisitor& visit);
  void check() const;

  std::vector<StageCost> of(const StageLayout& stages) const;
};

/// The fastest schedule, by simulation, among those that hold at most `max_activations` (see `Simulation`).
/// If none does, the one that holds least.
std::string choose_schedule(const PipelineOptions& options, const CostModel& costs, double max_activations);

/// Verifies and simulates a training step. docs/parallelism.md lists the result's keys.
Json describe_schedule(const PipelineOptions& options, const CostModel& costs);

/// Returns the share of a training pass for which this rank's pipeline was idle, both as measured and as
/// simulated from the measured costs. The first `micro_batches` of the timings are the trained ones. All
/// ranks of the pipeline must call it.
Metrics pipeline_metrics(const Model& model, const Mesh& mesh, const std::vector<Timing>& timings,
                         int64_t micro_batches);

}  // namespace burnish
