#include "burnish/algo/policy_loss.h"

namespace burnish {
namespace {

Tensor log_ratios_to_old(const Tensor& log_probs, const Targets& targets) {
  return log_probs - (targets.old_log_probs.defined() ? targets.old_log_probs : log_probs.detach());
}

}  // namespace

Targets Targets::map(const std::function<Tensor(const Tensor&)>& change) const {
  Targets changed;
  for (const auto field :
       {&Targets::advantages, &Targets::old_log_probs, &Targets::reference_log_probs, &Targets::old_values,
        &Targets::returns, &Targets::weights, &Targets::entropy_weights}) {
    if ((this->*field).defined()) changed.*field = change(this->*field);
  }
  return changed;
}

Tensor estimate_kl(const std::string& estimator, const Tensor& log_ratios) {
  if (estimator == "k1") return log_ratios;
  return estimator == "k2" ? log_ratios.square() / 2 : (-log_ratios).expm1() + log_ratios;
}

Tensor value_losses(const Tensor& values, const Targets& targets, double clip) {
  const Tensor clipped = targets.old_values + (values - targets.old_values).clamp(-clip, clip);
  return at::maximum((values - targets.returns).square(), (clipped - targets.returns).square()) / 2;
}

Tensor PolicyLoss::ratios(const Tensor& log_probs, const Targets& targets, const Tensor& lengths,
                          const Ragged& sequences) const {
  const Tensor log_ratios = log_ratios_to_old(log_probs, targets);
  // On policy every ratio is 1, and a sequence's tokens share their weight and advantage. So each token can
  // stand for its whole sequence and give the same gradient, which keeps the loss a sum over tokens.
  if (is_per_token(targets)) return (level == Level::sequence_sum ? log_ratios * lengths : log_ratios).exp();
  return sequences.spread(
      (level == Level::sequence_sum ? sequences.sum(log_ratios) : sequences.mean(log_ratios)).exp());
}

Tensor PolicyLoss::surrogate(const Tensor& log_probs, const Tensor& ratios, const Tensor& advantages) const {
  if (is_cispo) return -ratios.detach().clamp_max(epsilon_high) * advantages * log_probs;
  const Tensor losses = -at::minimum((delta ? ratios.clamp_max(*delta) : ratios) * advantages,
                                     ratios.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages);
  return dual_clip ? at::where(advantages < 0, at::minimum(losses, -*dual_clip * advantages), losses)
                   : losses;
}

Tensor PolicyLoss::kl(const Tensor& log_probs, const Targets& targets) const {
  const Tensor estimate = estimate_kl("k3", log_probs - targets.reference_log_probs);
  return corrects_kl_bias ? estimate * log_ratios_to_old(log_probs, targets).exp() : estimate;
}

Tensor PolicyLoss::operator()(const Scores& scores, const Targets& targets, const Tensor& lengths,
                              const Ragged& sequences) const {
  const Tensor& log_probs = scores.log_probs;
  Tensor losses = surrogate(log_probs, ratios(log_probs, targets, lengths, sequences), targets.advantages);
  if (kl_coefficient != 0) losses = losses + kl_coefficient * kl(log_probs, targets);
  if (value_coefficient != 0) {
    losses = losses + value_coefficient * value_losses(scores.values.squeeze(1), targets, value_clip);
  }
  losses = losses * targets.weights;
  if (entropy_coefficient != 0)
    losses = losses - entropy_coefficient * scores.entropy * targets.entropy_weights;
  return losses.sum();
}

Metrics PolicyLoss::metrics(const Scores& scores, const Targets& targets, const Ragged& sequences) const {
  const Tensor& advantages = targets.advantages;
  const Tensor ratio = ratios(scores.log_probs, targets, sequences.spread(sequences.lengths()), sequences);
  const auto by_sequence = [&](const Tensor& marks) { return sequences.mean(marks.to(at::kFloat)); };
  const auto share = [&](const Tensor& marks) {
    return mean_of(level == Level::token ? marks : by_sequence(marks));
  };

  Metrics metrics{{"entropy", mean_of(scores.entropy)}};
  if (kl_coefficient != 0) metrics["kl"] = mean_of(kl(scores.log_probs, targets));
  if (entropy_coefficient != 0 || targets.returns.defined()) {
    metrics["loss/policy_avg"] = mean_of(surrogate(scores.log_probs, ratio, advantages));
    metrics["policy/approxkl_avg"] = mean_of(estimate_kl("k2", log_ratios_to_old(scores.log_probs, targets)));
  }
  if (value_coefficient != 0)
    metrics["loss/value_avg"] = mean_of(value_losses(scores.values.squeeze(1), targets, value_clip));
  if (is_cispo) {
    metrics["cispo_clip_ratio"] = share((ratio > epsilon_high) & (advantages > 0));
    return metrics;
  }
  const Tensor low = (ratio < 1 - epsilon_low) & (advantages < 0);
  const Tensor high = (ratio > 1 + epsilon_high) & (advantages > 0);
  metrics["clip_ratio/low_mean"] = share(low);
  metrics["clip_ratio/low_min"] = number(by_sequence(low).min());
  metrics["clip_ratio/high_mean"] = share(high);
  metrics["clip_ratio/high_max"] = number(by_sequence(high).max());
  metrics["clip_ratio/region_mean"] = share(low | high);
  return metrics;
}

}  // namespace burnish
