#pragma once

#include "burnish/algo/experience.h"
#include "burnish/algo/policy_loss.h"
#include "burnish/train/runner.h"

namespace burnish {

/// An episode's place in an update. All its tokens weigh the same.
struct Draw {
  int64_t episode = 0;
  float weight = 0;
  float entropy_weight = 0;
};

/// A rollout, with all that its updates need.
struct Lesson {
  Experience experience;
  Targets targets;  ///< Each [episodes, longest], on the host. The weights come with the draws.
  Metrics metrics;
  float temperature = 1;  ///< Of the sampler, and so of every log-probability that its updates compare.
  bool is_fresh = true;   ///< Whether the policy is still the one that sampled.

  /// What updates after the first need of it.
  void carry(const Archive& archive);

  /// Adds, in `Mode::learn`, the gradients of the loss on some episodes. Returns `loss` and its metrics.
  Metrics teach_policy(Runner& runner, const Model& policy, const PolicyLoss& loss, std::vector<Draw> draws,
                       Mode mode) const;

  /// The same for a separate critic, with `coefficient` times the clipped value loss.
  Metrics teach_critic(Runner& runner, const Model& critic, double coefficient, double clip,
                       std::vector<Draw> draws, Mode mode) const;
};

}  // namespace burnish
