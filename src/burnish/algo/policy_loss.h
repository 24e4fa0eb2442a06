#pragma once

#include <optional>
#include <string>

#include "burnish/core/metrics.h"
#include "burnish/train/objective.h"

namespace burnish {

/// What a policy's tokens are held against. Each is float32 with a value a token, or absent if it is not
/// used.
struct Targets {
  Tensor advantages;
  Tensor old_log_probs;  ///< Absent while the policy is still the one that sampled.
  Tensor reference_log_probs;
  Tensor old_values;
  Tensor returns;
  Tensor weights;          ///< Of each token's loss.
  Tensor entropy_weights;  ///< Of each token's entropy bonus.

  /// With `change` applied to each that is present.
  Targets map(const std::function<Tensor(const Tensor&)>& change) const;
};

/// k1, k2 or k3, from a policy's log-probabilities less its reference's.
Tensor estimate_kl(const std::string& estimator, const Tensor& log_ratios);

/// PPO's clipped loss for each token's value.
Tensor value_losses(const Tensor& values, const Targets& targets, double clip);

/// The clipped policy-gradient loss, with the variants of GRPO, GSPO, CISPO, RLOO and PPO.
struct PolicyLoss {
  /// What the ratio of new to old probability is taken of.
  enum class Level { token, sequence_mean, sequence_sum };

  Level level = Level::token;
  double epsilon_low = 0.2;
  double epsilon_high = 0.2;
  std::optional<double> delta;      ///< Caps the unclipped ratio.
  std::optional<double> dual_clip;  ///< Caps the loss where the advantage is negative.
  bool is_cispo = false;            ///< Weighs log-probabilities by the ratio, capped at `epsilon_high`.
  double kl_coefficient = 0;
  bool corrects_kl_bias = false;
  double entropy_coefficient = 0;
  double value_coefficient = 0;  ///< For a value head on the policy's trunk.
  double value_clip = 0;
  float temperature = 1;

  /// Whether it is a sum over tokens. If not, it needs whole sequences.
  bool is_per_token(const Targets& targets) const {
    return level == Level::token || !targets.old_log_probs.defined();
  }

  /// Whether tokens with no advantage have no gradient.
  bool needs_advantage() const {
    return kl_coefficient == 0 && entropy_coefficient == 0 && value_coefficient == 0;
  }

  /// `lengths` holds, for each token, the length of its sequence.
  Tensor operator()(const Scores& scores, const Targets& targets, const Tensor& lengths,
                    const Ragged& sequences) const;

  Metrics metrics(const Scores& scores, const Targets& targets, const Ragged& sequences) const;

 private:
  Tensor ratios(const Tensor& log_probs, const Targets& targets, const Tensor& lengths,
                const Ragged& sequences) const;
  Tensor surrogate(const Tensor& log_probs, const Tensor& ratios, const Tensor& advantages) const;
  Tensor kl(const Tensor& log_probs, const Targets& targets) const;
};

}  // namespace burnish
