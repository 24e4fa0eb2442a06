#include "burnish/algo/advantages.h"

namespace burnish {
namespace {

Tensor in_groups(const Tensor& values, int64_t group_size) {
  return values.unflatten(0, {-1, group_size});
}

Tensor next_token_values(const Tensor& values) {
  return at::constant_pad_nd(values, {0, 1}).slice(1, 1);
}

}  // namespace

Tensor nan_std(const Tensor& values, int64_t dim) {
  const Tensor squares = (values - values.nanmean(dim, /*keepdim=*/true)).square().nansum(dim);
  return (squares / (values.isnan().logical_not().sum(dim) - 1).clamp_min(0)).sqrt();
}

Tensor subtract_group_mean(const Tensor& rewards, int64_t group_size) {
  const Tensor grouped = in_groups(rewards, group_size);
  // The mean of equal numbers can differ from them by rounding. Subtracting the minimum first makes it
  // exactly 0.
  const Tensor shifted =
      grouped - grouped.nan_to_num(std::numeric_limits<float>::max()).amin(1, /*keepdim=*/true);
  return (shifted - shifted.nanmean(1, /*keepdim=*/true)).flatten(0, 1);
}

Tensor group_std(const Tensor& rewards, int64_t group_size) {
  return nan_std(in_groups(subtract_group_mean(rewards, group_size), group_size), 1)
      .repeat_interleave(group_size, 0);
}

Tensor leave_one_out(const Tensor& rewards, int64_t group_size) {
  const Tensor scored =
      in_groups(rewards, group_size).isnan().logical_not().sum(1).repeat_interleave(group_size, 0);
  return subtract_group_mean(rewards, group_size) * scored / (scored - 1);
}

Tensor divide_by_std(const Tensor& values, const Tensor& deviation) {
  return values / (deviation + 1e-4);
}

Tensor normalize(const Tensor& rewards) {
  return divide_by_std(subtract_group_mean(rewards, rewards.size(0)), nan_std(rewards));
}

Tensor whiten(const Tensor& values, const Tensor& mask, bool keep_mean) {
  const Tensor count = mask.sum();
  const Tensor mean = (values * mask).sum() / count.clamp_min(1);
  const Tensor centred = (values - mean) * mask;
  const Tensor whitened = centred * (centred.square().sum() / (count - 1).clamp_min(1) + 1e-8).rsqrt();
  return keep_mean ? whitened + mean * mask : whitened;
}

Tensor on_last_token(const Tensor& rewards, const Tensor& mask) {
  return rewards.unsqueeze(1) * (mask - next_token_values(mask));
}

Tensor reward_to_go(const Tensor& rewards, const Tensor& mask, double discount) {
  Tensor sums = (rewards * mask).contiguous();
  auto rows = sums.accessor<float, 2>();
  for (int64_t episode = 0; episode < rows.size(0); ++episode) {
    double sum = 0;
    for (int64_t token = rows.size(1) - 1; token >= 0; --token) {
      sum = rows[episode][token] + discount * sum;
      rows[episode][token] = static_cast<float>(sum);
    }
  }
  return sums;
}

Tensor gae(const Tensor& rewards, const Tensor& values, const Tensor& mask, double gamma, double lambda) {
  return reward_to_go(rewards + gamma * next_token_values(values * mask) - values, mask, gamma * lambda);
}

Tensor process_advantages(const Tensor& implicit_rewards, const Tensor& mask, int64_t group_size) {
  // The last token gets the outcome reward instead.
  Tensor rewards = implicit_rewards * next_token_values(mask);
  rewards = rewards / (reward_to_go(rewards, mask, 1).abs().max() + 1e-6);
  const Tensor means = rewards.sum(1) / mask.sum(1).clamp_min(1);
  const Tensor baseline = in_groups(means, group_size).sum(1).repeat_interleave(group_size, 0).unsqueeze(1);
  return (rewards * group_size - baseline) / (group_size - 1) * mask;
}

}  // namespace burnish
