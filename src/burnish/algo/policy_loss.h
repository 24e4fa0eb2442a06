#pragma once

#include <optional>
#include <string>

#include "burnish/core/metrics.h"
#include "burnish/train/loss.h"

namespace burnish {

/// What a policy loss needs beside the model's outputs. Each is float32 with a value for each token, or
/// absent if it is not used.
struct LossInputs {
  Tensor advantages;
  Tensor old_log_probs;  ///< Absent while the policy is still the one that sampled.
  Tensor reference_log_probs;
  Tensor old_values;
  Tensor returns;
  Tensor weights;           ///< The weight of each token's loss in the update.
  Tensor entropy_weights;   ///< The weight of each token's entropy bonus.
  Tensor policy_mask;       ///< 0 where a token has no policy-gradient term.
  Tensor sequence_lengths;  ///< The number of trained tokens in each token's sequence.

  /// Applies `function` to each tensor that is present.
  LossInputs map(const std::function<Tensor(const Tensor&)>& function) const;
};

/// An RL algorithm's loss, as a function of per-token outputs. Autograd differentiates it.
class PolicyLoss {
 public:
  virtual ~PolicyLoss() = default;

  /// Returns the weighted sum over a chunk's tokens. `sequences` groups them, unless the loss is per token.
  virtual Tensor compute(const TokenOutputs& outputs, const LossInputs& inputs,
                         const Ragged& sequences) const = 0;

  /// The metrics to log, from the host tensors of a whole update.
  virtual Metrics metrics(const TokenOutputs& outputs, const LossInputs& inputs,
                          const Ragged& sequences) const = 0;

  /// Whether the loss is a sum over tokens, which is faster. Otherwise it gets whole sequences.
  virtual bool is_per_token(const LossInputs& /*inputs*/) const { return false; }

  /// Whether a sequence with no advantage has no gradient, so that it can skip the backward pass.
  virtual bool is_zero_without_advantage() const { return false; }
};

/// A user's policy-gradient term. The engine weights it, and adds the KL, entropy and value terms.
struct CustomSurrogate {
  /// Returns each token's term. `sequences` groups the tokens, and is null if the loss is per token.
  std::function<Tensor(const TokenOutputs&, const LossInputs&, const Ragged* sequences)> terms;
  /// Optional: more metrics, from the host tensors of a whole update.
  std::function<Metrics(const TokenOutputs&, const LossInputs&, const Ragged& sequences)> metrics;
  bool per_token = true;
  bool is_zero_without_advantage = false;
  bool includes_kl = false;  ///< If so, the engine adds no KL term.
};

/// The terms of the clipped policy-gradient loss, and its variants in GRPO, GSPO, CISPO, SAPO, VESPO, RLOO
/// and PPO.
struct ClippedLossOptions {
  /// Whether the ratio of new to old probability is taken for each token or for each sequence.
  enum class Level { token, sequence_mean, sequence_sum };

  /// How a token's term follows from its ratio and advantage.
  enum class Surrogate {
    clipped_ratio,  ///< PPO's.
    cispo,          ///< The log-probability, weighted by the ratio capped at `epsilon_high`.
    sapo,           ///< A sigmoid of the ratio in place of its clipping.
    vespo,          ///< The log-probability, weighted by a gamma kernel of its sequence's ratio.
  };

  /// A constant that depends on the sign of the advantage.
  struct BySign {
    double positive = 1;
    double negative = 1;

    Tensor of(const Tensor& is_positive) const { return at::where(is_positive, positive, negative); }
  };

  Surrogate surrogate = Surrogate::clipped_ratio;
  Level level = Level::token;
  double epsilon_low = 0.2;
  double epsilon_high = 0.2;
  std::optional<double> delta;      ///< Caps the unclipped ratio.
  std::optional<double> dual_clip;  ///< Caps the loss where the advantage is negative.
  double kl_coefficient = 0;
  bool corrects_kl_bias = false;
  double entropy_coefficient = 0;
  double value_coefficient = 0;  ///< For a value head on the policy.
  double value_clip = 0;
  BySign sapo_temperature;
  BySign vespo_k;
  BySign vespo_lambda;
  /// Drops a sequence with a negative advantage if its mean KL from the sampler is above this.
  std::optional<double> off_policy_threshold;
  bool varies_within_sequences = false;  ///< Whether a sequence's tokens may differ in advantage or mask.
};

/// If `custom` has terms, they replace the surrogate.
std::unique_ptr<PolicyLoss> make_clipped_loss(const ClippedLossOptions& options, CustomSurrogate custom = {});

/// The k1, k2 or k3 estimate for each token, from the policy's log-probabilities minus the reference's.
Tensor estimate_kl(const std::string& estimator, const Tensor& log_ratios);

/// PPO's clipped value loss for each token.
Tensor value_losses(const Tensor& values, const LossInputs& inputs, double clip);

}  // namespace burnish
