#pragma once

#include <string_view>
#include <vector>

#include "burnish/core/range.h"

namespace burnish {

enum class ActionType {
  forward,          ///< Runs the micro-batch through the blocks.
  recompute,        ///< Recomputes a block's record from its saved input.
  store,            ///< Moves the blocks' records to the tape.
  restore,          ///< Fills a block's record from the tape.
  load_input,       ///< Starts the forward pass at a block, from its input on the tape.
  readout,          ///< Applies the heads and, in training, the loss and its gradient.
  input_gradient,   ///< Computes the gradient of a block's input.
  weight_gradient,  ///< Adds a block's weight gradients, and frees its record.

  // These only start a transfer. The action that needs its result waits for it.
  gather,   ///< Fetches a block's weights from their shards, or from the host.
  release,  ///< Frees the gathered weights.
  reduce,   ///< Sums a block's gradients over the replicas.
  send,     ///< Sends a peer the next input of the block.
  receive,
  offload,  ///< Moves a received tensor to the host until it is needed.
};

std::string_view name_of(ActionType type);

/// What a forward pass saves in a block's record. A readout with `everything` computes gradients.
enum class Keep { nothing, input, everything };

enum class Payload { hidden, gradient, tokens };

struct Action {
  ActionType type = ActionType::forward;
  Range blocks;
  int64_t micro_batch = 0;
  Keep keep = Keep::nothing;

  Payload payload = Payload::hidden;
  int64_t peer = 0;  ///< A rank of the pipeline, for a send or a receive.

  bool is_transfer() const { return type >= ActionType::gather; }
  bool adds_gradients() const {
    return type == ActionType::input_gradient || type == ActionType::weight_gradient ||
           (type == ActionType::readout && keep == Keep::everything);
  }

  /// The blocks whose weights or gradients the action uses. A tied head uses the embedding's.
  std::vector<int64_t> used_blocks(bool has_tied_head) const;
};

using Program = std::vector<Action>;

inline void append(Program& program, const Program& more) {
  program.insert(program.end(), more.begin(), more.end());
}

/// How one micro-batch goes through a model.
struct MicroBatchPlan {
  int64_t micro_batch = 0;
  int64_t blocks = 0;
  int64_t taped_layers = 0;       ///< The tape has the records of this many layers, and the others' inputs.
  int64_t recomputed_layers = 0;  ///< With no tape, this many layers keep only their input.
  int64_t first_trained_block = 0;
};

/// Forward only, filling the tape.
Program generation_program(const MicroBatchPlan& plan);

/// Forward only. With a tape, that is through the last layer alone.
Program scoring_program(const MicroBatchPlan& plan);

/// Forward and then backward.
Program training_program(const MicroBatchPlan& plan);

// The parts of those two programs in one pipeline stage. A stage recomputes its proportion of the layers.
Program scoring_forward(const MicroBatchPlan& plan, Range stage);
Program training_forward(const MicroBatchPlan& plan, Range stage);

enum class Gradients { input, weight, both };

Program training_backward(const MicroBatchPlan& plan, Range stage, Gradients gradients);

}  // namespace burnish
