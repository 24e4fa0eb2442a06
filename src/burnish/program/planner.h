#pragma once

#include <span>

#include "burnish/core/random.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/limits.h"
#include "burnish/program/program.h"
#include "burnish/program/sequence.h"
#include "burnish/program/tape.h"

namespace burnish {

// Turns sequences into this rank's micro-batches and program. Every rank has the whole batch, and each
// data-parallel replica takes a consecutive part of it. A pipeline's programs are verified before they run.

/// A forward pass over some sequences, and a backward pass over the first `num_with_backward` of them.
struct PassRequest {
  std::span<const Sequence> sequences;
  int64_t num_with_backward = 0;
  int64_t keep_together = 1;  ///< Groups of this many consecutive sequences are never split.
  RandomKey dropout_key = 0;
  bool has_dropout = false;  ///< Whether the sequences with no backward pass get dropout too.
  bool replays_routing = false;
  Tape* tape = nullptr;  ///< If given, each replica takes the sequences that it generated.
};

struct MicroBatch {
  Range sequences;  ///< Of the request.
  Range outputs;    ///< Among the outputs of all the request's sequences.
  bool is_training = false;
  std::vector<int64_t> targets;            ///< The token after each output.
  std::vector<std::vector<int32_t>> rows;  ///< As in `Packed`.
};

struct PassPlan {
  std::vector<MicroBatch> micro_batches;  ///< All replicas have the same number, so some may be empty.
  std::vector<Batch> batches;             ///< The packed tokens of each.
  int64_t outputs = 0;                    ///< The number in the whole request.
  Program program;
};

/// A collective that throws unless all ranks have the same sequences. It returns the request's tape if they
/// can all use theirs and that is faster than balancing their work, and otherwise null.
Tape* agree_on_tape(const PassRequest& request, const Mesh& mesh);

PassPlan plan_pass(const Model& model, const Mesh& mesh, const MemoryLimits& limits,
                   const PassRequest& request);

/// The program that runs micro-batches of prompts forward, and fills `taped_layers` layers of a tape.
Program prefill_program(const Model& model, const Mesh& mesh, int64_t micro_batches, int64_t taped_layers);

/// A pipeline's `steps` decode steps for each of `groups`. Step s of group g is micro-batch s * groups + g.
Program pipeline_decode_program(const Model& model, const Mesh& mesh, int64_t groups, int64_t steps);

}  // namespace burnish
