#pragma once

#include <functional>
#include <span>

#include "burnish/core/profiler.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/program.h"
#include "burnish/program/tape.h"

namespace burnish {

/// Applies the heads to a micro-batch's final hidden state [outputs, hidden]. In training it also computes
/// the loss, and returns that state's gradient.
using Readout = std::function<Tensor(int64_t micro_batch, const Tensor& state)>;

/// When an action computed, in seconds from the program's start. Time spent waiting is left out.
struct Timing {
  Action action;
  double start = 0;
  double end = 0;
};

/// What a program runs on.
struct ProgramInputs {
  const Model& model;
  std::span<const Batch> micro_batches;  ///< For one with no `tokens`, only the collectives run.
  Readout readout;
  Tape* tape = nullptr;
  const Mesh* mesh = nullptr;              ///< Needed if the program has transfers.
  std::vector<Timing>* timings = nullptr;  ///< Recording them makes the host wait for the device.
};

/// Runs a program without reading from the device. If compute fails on one of several ranks, that rank still
/// does its transfers before it throws, so that the others are not left waiting.
void execute(const Program& program, const ProgramInputs& inputs, Profiler* profiler = nullptr);

/// The FLOPs of the program's matrix products with weights. `execute` adds them to its profiler.
double count_flops(const Program& program, const ProgramInputs& inputs);

}  // namespace burnish
