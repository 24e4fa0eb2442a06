#pragma once

#include <functional>
#include <span>

#include "burnish/core/meter.h"
#include "burnish/program/program.h"
#include "burnish/program/tape.h"

namespace burnish {

/// Reads a micro-batch's final state [outputs, hidden]. In training it returns that state's gradient.
using Readout = std::function<Tensor(int64_t micro_batch, const Tensor& state)>;

/// One model's part in a program.
struct Pass {
  const Model& model;
  std::span<const Batch> micro_batches;
  Readout readout;
  Tape* tape = nullptr;
};

/// Runs a program, whose actions name their model by its index in `passes`. It reads nothing from the device.
void execute(const Program& program, std::span<const Pass> passes, Meter* meter = nullptr);

/// Executes a forward-only program on one batch, and returns the logits [outputs, vocabulary] of its outputs.
Tensor read_logits(const Model& model, const Batch& batch, const Program& program, Meter& meter,
                   Tape* tape = nullptr);

/// The arithmetic in the program's matrix products, attention's aside.
double count_flops(const Program& program, std::span<const Pass> passes);

}  // namespace burnish
