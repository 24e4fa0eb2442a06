#pragma once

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
};

/// What a forward pass leaves in a block's record.
enum class Keep { nothing, input, everything };

struct Action {
  Verb verb = Verb::forward;
  Range blocks;
  int64_t micro_batch = 0;
  Keep keep = Keep::nothing;
  int64_t model = 0;
};

using Program = std::vector<Action>;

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

}  // namespace burnish
