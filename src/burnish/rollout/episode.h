#pragma once

#include <vector>

#include "burnish/model/model.h"
#include "burnish/program/sequence.h"

namespace burnish {

/// A prompt and all that followed it: tokens that the model sampled and, between turns, tokens that were
/// inserted.
struct Episode {
  Tokens tokens;  ///< The prompt and then the completion, which includes any stop token.
  int64_t prompt_length = 0;
  std::vector<bool> is_sampled;  ///< For each token of the completion.
  std::vector<float> log_probs;  ///< For each sampled token, at the sampling temperature.
  bool stopped = false;  ///< Whether it ends with a stop token or string, and not at the length limit.
  int32_t replica = 0;   ///< The data-parallel replica that generated it.
  std::vector<int32_t>
      tape_rows;  ///< If that replica filled a tape: the row of each token that was an input.
  std::vector<int16_t> expert_picks;  ///< If they were recorded: [those tokens, layers, experts per token].

  int64_t completion_length() const { return std::ssize(tokens) - prompt_length; }
  int64_t sampled_length() const { return std::ranges::count(is_sampled, true); }
  Tokens completion() const { return {tokens.begin() + prompt_length, tokens.end()}; }

  /// The picks as a `Sequence` holds them.
  Tensor picks_tensor(const Model& model) const {
    if (expert_picks.empty()) return {};
    return to_tensor(expert_picks).view({-1, model.layer_count(), model.routing().per_token});
  }

  /// The episode as a model's input, with an output that scores each sampled token.
  Sequence sequence() const {
    Sequence sequence{.tokens = tokens, .tape_rows = tape_rows, .tape_replica = replica};
    for (int64_t index = 0; index < completion_length(); ++index) {
      if (is_sampled[index]) sequence.outputs.push_back(static_cast<int32_t>(prompt_length + index - 1));
    }
    return sequence;
  }
};

}  // namespace burnish
