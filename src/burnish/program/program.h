#pragma once

#include <string_view>
#include <vector>

#include "burnish/core/range.h"

namespace burnish {

enum class Verb {
  forward,          ///< Carries the micro-batch through the blocks.
  recompute,        ///< Fills the rest of a block's record from the input in it.
  store,            ///< Moves the blocks' records to the tape.
  restore,          ///< Fills a block's record from the tape.
  resume,           ///< Takes the micro-batch up at a block, whose input the tape has.
  readout,          ///< Applies the heads and, in training, the loss, which starts the gradient.
  input_gradient,   ///< Carries the gradient back through a block.
  weight_gradient,  ///< Adds a block's gradients, and lets its record go.

  // These only start a transfer. The action that needs its result waits for it.
  gather,   ///< Fetches a block's weights from their shards, or from the host.
  release,  ///< Lets them go.
  reduce,   ///< Adds the replicas' gradients of a block to where they rest.
  send,     ///< Hands a peer the cargo that the block takes next.
  receive,
  offload,  ///< Moves received cargo to the host until it is needed.
};

std::string_view name_of(Verb verb);

/// What a forward pass leaves in a block's record. A readout that keeps `everything` learns.
enum class Keep { nothing, input, everything };

enum class Cargo { hidden, gradient, tokens };

struct Action {
  Verb verb = Verb::forward;
  Range blocks;
  int64_t micro_batch = 0;
  Keep keep = Keep::nothing;
  int64_t model = 0;
  Cargo cargo = Cargo::hidden;
  int64_t peer = 0;  ///< In the pipeline.

  bool is_transfer() const { return verb >= Verb::gather; }
  bool adds_gradients() const {
    return verb == Verb::input_gradient || verb == Verb::weight_gradient ||
           (verb == Verb::readout && keep == Keep::everything);
  }

  /// The blocks whose weights or gradients it computes with. A tied head is the embedding's.
  std::vector<int64_t> used_blocks(bool has_tied_head) const;
};

using Program = std::vector<Action>;

inline void append(Program& program, const Program& more) {
  program.insert(program.end(), more.begin(), more.end());
}

/// What the programs below need to know of one micro-batch's way through a model.
struct Route {
  int64_t micro_batch = 0;
  int64_t blocks = 0;
  int64_t taped_layers = 0;       ///< The tape has the records of this many layers, and the others' inputs.
  int64_t recomputed_layers = 0;  ///< With no tape, this many layers keep only their input.
  int64_t first_trained_block = 0;
};

/// Forward only, filling the tape.
Program generation_program(const Route& route);

/// Forward only. With a tape, that is through the last layer alone.
Program scoring_program(const Route& route);

/// The same, then backward.
Program training_program(const Route& route);

// The parts of those two that fall in one stage of a pipeline, which recomputes its share of the layers.
Program scoring_forward(const Route& route, Range stage);
Program training_forward(const Route& route, Range stage);

enum class Gradients { input, weight, both };

Program training_backward(const Route& route, Range stage, Gradients gradients);

}  // namespace burnish
