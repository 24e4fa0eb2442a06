#pragma once

#include "burnish/program/pipeline.h"

namespace burnish {

/// The most that a rank holds at one time.
struct Peaks {
  int64_t records = 0;        ///< Of one block for one micro-batch.
  int64_t waiting_cargo = 0;  ///< Received, and on the device.
};

/// Proves the programs of a pipeline's ranks, by running them with no tensors: each block has each of its
/// actions once for each micro-batch, after those that it depends on, and nothing deadlocks even if a send
/// blocks and two ranks' messages pass strictly in order. Throws, naming the action, if not.
std::vector<Peaks> check_programs(const std::vector<Program>& programs, const PipelinePass& pass,
                                  int64_t feedback = 0);

}  // namespace burnish
