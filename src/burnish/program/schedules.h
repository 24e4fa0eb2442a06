#pragma once

#include "burnish/parallel/options.h"
#include "burnish/program/timetable.h"

namespace burnish {

/// A training step in the options' schedule. It has more micro-batches than asked for if it needs them.
Timetable training_timetable(const PipelineOptions& options, int64_t micro_batches);

/// Forward only, with `in_flight` micro-batches at a time.
Timetable forward_timetable(const Stages& stages, int64_t micro_batches, int64_t in_flight);

/// Whether `forward_backward_overlap_scheduler` finds anything to pair in the options' schedule.
bool can_overlap(const PipelineOptions& options);

}  // namespace burnish
