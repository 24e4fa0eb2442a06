#pragma once

#include "burnish/program/pipeline.h"

namespace burnish {

/// The most that a rank holds at one time.
struct PeakUsage {
  int64_t records = 0;          ///< Each is of one block and one micro-batch.
  int64_t waiting_payload = 0;  ///< Received tensors that wait on the device.
};

/// Verifies the programs of a pipeline's ranks by simulating them with no tensors. Each action of each block
/// must run once for each micro-batch, after those that it depends on. Nothing may deadlock, even if sends
/// block and messages between two ranks are matched strictly in order. Throws otherwise, naming the action.
std::vector<PeakUsage> check_programs(const std::vector<Program>& programs, const PipelinePass& pass,
                                      int64_t feedback = 0);

}  // namespace burnish
