#pragma once

#include "burnish/program/executor.h"

namespace burnish {

/// From this rank's timings of a training pass, whose first `micro_batches` learn: the share of the time that
/// its pipeline stood idle, and what the simulator makes of the same costs. All its ranks must call it.
Metrics pipeline_metrics(const Model& model, const Mesh& mesh, const std::vector<Timing>& timings,
                         int64_t micro_batches);

}  // namespace burnish
