#pragma once

#include "burnish/program/program.h"
#include "burnish/program/simulator.h"

namespace burnish {

/// A pass of some micro-batches through a model's stages.
struct PipelinePass {
  std::vector<Range> stages;
  std::vector<MicroBatchPlan>
      plans;  ///< One for each of the schedule's micro-batches, numbered consecutively.
  bool is_training = false;
  bool offloads_waiting_payload = false;
};

/// Turns a schedule into each rank's program, adding sends and receives. The schedule must have been
/// simulated with positive costs.
///
/// All transfers are ordered by the simulated time at which their payload is ready. So they cannot deadlock,
/// and each receive is posted before the compute that it should overlap with.
std::vector<Program> pipeline_programs(const PipelineSchedule& schedule, const PipelinePass& pass);

}  // namespace burnish
