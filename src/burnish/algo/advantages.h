#pragma once

// Estimators, as pure functions of float32 host tensors. Rewards are [episodes], with the `group` samples of
// a prompt adjacent and NaN where an episode has none. Per-token values are [episodes, longest], beside a
// `mask` that is 1 on each episode's tokens.

#include "burnish/core/tensor.h"

namespace burnish {

/// The n - 1 standard deviation along `dim`, leaving out NaN.
Tensor nan_std(const Tensor& values, int64_t dim = 0);

/// Each reward less its group's mean: exactly 0 where a group agrees. `rewards` may have a column a function.
Tensor centred_in_group(const Tensor& rewards, int64_t group);

/// For each reward, its group's standard deviation.
Tensor spread_in_group(const Tensor& rewards, int64_t group);

/// Each reward less the mean of the others in its group.
Tensor leave_one_out(const Tensor& rewards, int64_t group);

/// Divided by a standard deviation, softened as in TRL.
Tensor scaled_by(const Tensor& values, const Tensor& deviation);

/// To mean 0 and deviation 1 over all episodes.
Tensor standardised(const Tensor& rewards);

/// To variance 1 over all tokens, and to mean 0 unless it is kept.
Tensor whiten(const Tensor& values, const Tensor& mask, bool keep_mean = false);

/// Each episode's reward on its last token, and zero elsewhere.
Tensor on_last_token(const Tensor& rewards, const Tensor& mask);

/// The discounted sum from each token to its episode's end.
Tensor reward_to_go(const Tensor& rewards, const Tensor& mask, double discount);

/// Generalised advantage estimation. An episode that was cut off is not bootstrapped.
Tensor generalised_advantages(const Tensor& rewards, const Tensor& values, const Tensor& mask, double gamma,
                              double lambda);

/// PRIME's process rewards from beta times the implicit reward model's log-ratios, scaled and less their
/// baseline.
Tensor process_advantages(const Tensor& implicit_rewards, const Tensor& mask, int64_t group);

}  // namespace burnish
