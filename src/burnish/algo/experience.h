#pragma once

#include <vector>

#include "burnish/core/metrics.h"
#include "burnish/core/ragged.h"
#include "burnish/rollout/generate.h"

namespace burnish {

/// The episodes of a rollout, each a prompt and a completion, with the `group` samples of a prompt adjacent.
/// Its tensors are on the host.
struct Experience {
  int64_t group = 1;
  std::vector<Sequence> sequences;  ///< The outputs score the completion. One that is masked has none.
  std::vector<Completion> completions;
  std::vector<int64_t> rows;    ///< Of the dataset.
  std::vector<int64_t> places;  ///< In the batch that was last given to the reward functions, or -1.
  Tensor rewards;               ///< [episodes, functions], NaN where one does not apply.
  Tape* tape = nullptr;

  int64_t size() const { return std::ssize(sequences); }
  int64_t groups() const { return size() / group; }

  /// Of the episodes' outputs.
  Ragged layout() const;

  /// [episodes, longest]: as the sampler saw them.
  Tensor sampled_log_probs() const;

  /// [episodes] float32, of all completions, masked or not.
  Tensor lengths() const;

  /// [episodes] bool: whether the completion ended by itself.
  Tensor stopped() const;

  /// Adds some of the groups of another experience that has its rewards.
  void append_groups(const Experience& other, const std::vector<int64_t>& chosen);

  /// The completions' lengths under TRL's names, and `num_tokens`.
  Metrics length_metrics() const;
};

/// The indices of `count` groups: the preferred ones, then others, each in their order.
std::vector<int64_t> preferred_first(const Tensor& is_preferred, int64_t count);

}  // namespace burnish
