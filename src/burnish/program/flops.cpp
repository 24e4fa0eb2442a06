#include "burnish/program/flops.h"

namespace burnish {
namespace {

/// How many weights each row is multiplied by, when a verb is applied to a block.
int64_t multiplied_weights(const Model& model, Verb verb, int64_t block) {
  const Weights& weights = model.weights();
  const ModelConfig& config = model.config();
  if (block == 0) return 0;
  if (block == model.block_count() - 1) {
    const Handle head = model.heads().language();
    const bool multiplies =
        verb == Verb::weight_gradient ? weights.trains(head) : head && verb != Verb::forward;
    return multiplies ? config.vocabulary * config.hidden : 0;
  }
  const BlockBuffers& buffers = weights.blocks()[block];
  if (verb == Verb::weight_gradient) return buffers.trained_size;
  // No record holds the output of the MLP's last product.
  const int64_t skipped = verb == Verb::recompute ? config.intermediate * config.hidden : 0;
  return buffers.frozen_size + buffers.trained_size - skipped;
}

}  // namespace

double count_flops(const Program& program, std::span<const Pass> passes) {
  double flops = 0;
  for (const Action& action : program) {
    const Pass& pass = passes[action.model];
    for (const int64_t block : action.used_blocks(/*has_tied_head=*/false)) {
      const Batch& batch = pass.micro_batches[action.micro_batch];
      if (!batch.tokens.defined()) continue;
      const int64_t rows = batch.rows_after(block, pass.model.config().layers);
      flops += 2.0 * static_cast<double>(rows * multiplied_weights(pass.model, action.verb, block));
    }
  }
  return flops;
}

}  // namespace burnish
