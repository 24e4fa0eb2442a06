#pragma once

#include <functional>

#include "burnish/core/ragged.h"
#include "burnish/core/range.h"

namespace burnish {

/// A model's results at each output position of some sequences, in order. All are float32.
struct TokenOutputs {
  Tensor log_probs;   ///< [outputs]: of the next token. A classifier has none of these first three.
  Tensor entropy;     ///< [outputs]
  Tensor is_argmax;   ///< [outputs]: 1 where the next token is the likeliest.
  Tensor values;      ///< [outputs, labels], from a classifier's head or a value head.
  Tensor divergence;  ///< [outputs]: from the loss's teacher, if it has one.

  TokenOutputs to(at::Device device) const;
};

inline constexpr std::array token_output_fields{&TokenOutputs::log_probs, &TokenOutputs::entropy,
                                                &TokenOutputs::is_argmax, &TokenOutputs::values,
                                                &TokenOutputs::divergence};

inline TokenOutputs TokenOutputs::to(at::Device device) const {
  TokenOutputs moved;
  for (const auto field : token_output_fields) {
    if ((this->*field).defined()) moved.*field = (this->*field).to(device);
  }
  return moved;
}

/// The part of a batch for which a loss is computed in one call.
struct LossChunk {
  Range outputs;
  Range sequences;  ///< A per-token loss gets neither of these two, because its chunks may split sequences.
  Ragged by_sequence;  ///< Groups the chunk's outputs by sequence.
};

/// A batch's loss, as a sum over chunks. The function applies each token's weight in the whole batch, so the
/// sum does not depend on how the batch is split. Autograd differentiates it with respect to the outputs.
struct Loss {
  std::function<Tensor(const TokenOutputs&, const LossChunk&)> compute;

  /// Whether it is a sum over tokens. If so, the head computes its gradients chunk by chunk, in one pass over
  /// the logits. Otherwise it computes the logits twice.
  bool per_token = true;
  int64_t keep_together = 1;  ///< Groups of this many consecutive sequences are never split: 2 for pairs.
  int64_t num_forward_only =
      0;  ///< This many sequences at the end have no gradient, and skip the backward pass.
  float temperature = 1;

  /// The weight of each `Sequence::batch` in the experts' balance loss, before its coefficient. 0 leaves it
  /// out.
  float batch_weight = 0;
  bool replays_routing =
      false;  ///< Whether the tokens go to the experts that `Sequence::expert_picks` names.
  /// The weight of each output in any terms that a module's own loss adds to the cross-entropy.
  float own_loss_weight = 0;

  /// As in `ops::HeadInputs`, where `first` counts the outputs of the whole batch.
  std::function<void(int64_t first, const Tensor& out)> teacher_logits;
  float teacher_beta = 1;
};

}  // namespace burnish
