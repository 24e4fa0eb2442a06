#pragma once

#include <functional>
#include <span>

#include "burnish/core/meter.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/program.h"
#include "burnish/program/tape.h"

namespace burnish {

/// Reads a micro-batch's final state [outputs, hidden]. In training it returns that state's gradient.
using Readout = std::function<Tensor(int64_t micro_batch, const Tensor& state)>;

/// An action's compute, with no waiting, in seconds from the program's start.
struct Timing {
  Action action;
  double start = 0;
  double end = 0;
};

/// One model's part in a program.
struct Pass {
  const Model& model;
  std::span<const Batch> micro_batches;  ///< One with no `tokens` is absent, and only joins the collectives.
  Readout readout;
  Tape* tape = nullptr;
  const Mesh* mesh = nullptr;              ///< For a program with transfers.
  std::vector<Timing>* timings = nullptr;  ///< Asking for them has the host wait for the device.
};

/// Runs a program, whose actions name their model by its index in `passes`. It reads nothing from the device.
/// If compute fails on one of several ranks, that one still does its transfers before it throws, so that the
/// others are not left waiting.
void execute(const Program& program, std::span<const Pass> passes, Meter* meter = nullptr);

}  // namespace burnish
