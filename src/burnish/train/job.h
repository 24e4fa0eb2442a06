#pragma once

#include "burnish/train/runner.h"

namespace burnish {

/// One trip of some sequences through a model.
struct Job {
  const Model& model;
  std::span<const Sequence> sequences;
  const Objective& objective;
  Tape* tape = nullptr;
  int64_t trained = 0;  ///< This many of the first sequences learn, and the rest are only scored.
  RandomKey dropout = 0;
  bool scores_tokens = true;
};

/// Cuts and packs this rank's share, writes and executes its program, and gives the outcome of all ranks'.
Outcome perform(Job job, const Mesh& mesh, const Limits& limits, Meter& meter);

}  // namespace burnish
