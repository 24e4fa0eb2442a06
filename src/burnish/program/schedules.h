#pragma once

#include "burnish/parallel/mesh.h"
#include "burnish/program/simulator.h"

namespace burnish {

/// The schedule of a training step. It has more micro-batches than asked for if it needs them.
PipelineSchedule training_schedule(const PipelineOptions& options, int64_t micro_batches);

/// Forward only, with `in_flight` micro-batches at a time.
PipelineSchedule forward_schedule(const StageLayout& stages, int64_t micro_batches, int64_t in_flight);

/// Whether `forward_backward_overlap_scheduler` finds anything to pair in the options' schedule.
bool can_overlap(const PipelineOptions& options);

}  // namespace burnish
