#pragma once

#include "burnish/program/program.h"
#include "burnish/program/timetable.h"

namespace burnish {

/// Some micro-batches' way through a model's stages.
struct PipelinePass {
  std::vector<Range> stages;
  std::vector<Route> routes;  ///< One for each of the timetable's micro-batches, numbered consecutively.
  bool learns = false;
  bool offloads_waiting_cargo = false;
};

/// Each rank's program, from a timetable that has been simulated with costs above 0.
///
/// All transfers follow one order, that of the simulated times at which their cargo is ready. So none can
/// wait for another in a circle, and a receive is posted before the work that it is to run beside.
std::vector<Program> pipeline_programs(const Timetable& timetable, const PipelinePass& pass);

}  // namespace burnish
