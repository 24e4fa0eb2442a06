#pragma once

// Advantage estimation, as pure functions of float32 host tensors. Rewards are [episodes], with the
// `group_size` samples of a prompt adjacent, and NaN where an episode has no reward. Per-token values are
// [episodes, longest], with a `mask` that is 1 on each episode's tokens.

#include "burnish/core/tensor.h"

namespace burnish {

/// The n - 1 standard deviation along `dim`, leaving out NaN.
Tensor nan_std(const Tensor& values, int64_t dim = 0);

/// Each reward minus its group's mean, which is exactly 0 where a group's rewards are equal. `rewards` may
/// have a column for each reward function.
Tensor subtract_group_mean(const Tensor& rewards, int64_t group_size);

/// For each reward, its group's standard deviation.
Tensor group_std(const Tensor& rewards, int64_t group_size);

/// Each reward minus the mean of the others in its group.
Tensor leave_one_out(const Tensor& rewards, int64_t group_size);

/// Divides by a standard deviation plus TRL's epsilon.
Tensor divide_by_std(const Tensor& values, const Tensor& deviation);

/// Normalises to mean 0 and standard deviation 1 over all episodes.
Tensor normalize(const Tensor& rewards);

/// Normalises to variance 1 over all tokens, and to mean 0 unless `keep_mean` is set.
Tensor whiten(const Tensor& values, const Tensor& mask, bool keep_mean = false);

/// Each episode's reward on its last token, and zero elsewhere.
Tensor on_last_token(const Tensor& rewards, const Tensor& mask);

/// The discounted sum from each token to its episode's end.
Tensor reward_to_go(const Tensor& rewards, const Tensor& mask, double discount);

/// Generalised advantage estimation. An episode that was cut off is not bootstrapped.
Tensor gae(const Tensor& rewards, const Tensor& values, const Tensor& mask, double gamma, double lambda);

/// PRIME's process rewards, normalised and with a leave-one-out baseline. `implicit_rewards` are beta times
/// the reward model's log-ratios.
Tensor process_advantages(const Tensor& implicit_rewards, const Tensor& mask, int64_t group_size);

}  // namespace burnish
