#include "burnish/algo/policy_loss.h"

namespace burnish {
namespace {

Tensor log_ratios_to_old(const Tensor& log_probs, const LossInputs& inputs) {
  return log_probs - (inputs.old_log_probs.defined() ? inputs.old_log_probs : log_probs.detach());
}

class ClippedLoss final : public PolicyLoss, private ClippedLossOptions {
 public:
  explicit ClippedLoss(const ClippedLossOptions& options) : ClippedLossOptions(options) {}

  Tensor compute(const TokenOutputs& outputs, const LossInputs& inputs,
                 const Ragged& sequences) const override {
    const Tensor& log_probs = outputs.log_probs;
    Tensor losses = surrogate_losses(log_probs, ratios(log_probs, inputs, sequences), inputs.advantages);
    if (kl_coefficient != 0) losses = losses + kl_coefficient * kl(log_probs, inputs);
    if (value_coefficient != 0)
      losses = losses + value_coefficient * value_losses(outputs.values.squeeze(1), inputs, value_clip);
    losses = losses * inputs.weights;
    if (entropy_coefficient != 0)
      losses = losses - entropy_coefficient * outputs.entropy * inputs.entropy_weights;
    return losses.sum();
  }

  Metrics metrics(const TokenOutputs& outputs, const LossInputs& inputs,
                  const Ragged& sequences) const override {
    const Tensor& advantages = inputs.advantages;
    const Tensor ratio = ratios(outputs.log_probs, inputs, sequences);
    const auto by_sequence = [&](const Tensor& mask) { return sequences.mean(mask.to(at::kFloat)); };
    const auto fraction = [&](const Tensor& mask) {
      return mean_of(level == Level::token ? mask : by_sequence(mask));
    };

    Metrics metrics{{"entropy", mean_of(outputs.entropy)}};
    if (kl_coefficient != 0) metrics["kl"] = mean_of(kl(outputs.log_probs, inputs));
    if (entropy_coefficient != 0 || inputs.returns.defined()) {
      metrics["loss/policy_avg"] = mean_of(surrogate_losses(outputs.log_probs, ratio, advantages));
      metrics["policy/approxkl_avg"] =
          mean_of(estimate_kl("k2", log_ratios_to_old(outputs.log_probs, inputs)));
    }
    if (value_coefficient != 0)
      metrics["loss/value_avg"] = mean_of(value_losses(outputs.values.squeeze(1), inputs, value_clip));
    if (surrogate == Surrogate::cispo) {
      metrics["cispo_clip_ratio"] = fraction((ratio > epsilon_high) & (advantages > 0));
      return metrics;
    }
    const Tensor low = (ratio < 1 - epsilon_low) & (advantages < 0);
    const Tensor high = (ratio > 1 + epsilon_high) & (advantages > 0);
    metrics["clip_ratio/low_mean"] = fraction(low);
    metrics["clip_ratio/low_min"] = number(by_sequence(low).min());
    metrics["clip_ratio/high_mean"] = fraction(high);
    metrics["clip_ratio/high_max"] = number(by_sequence(high).max());
    metrics["clip_ratio/region_mean"] = fraction(low | high);
    return metrics;
  }

  bool is_per_token(const LossInputs& inputs) const override {
    return level == Level::token || !inputs.old_log_probs.defined();
  }

  bool is_zero_without_advantage() const override {
    return kl_coefficient == 0 && entropy_coefficient == 0 && value_coefficient == 0;
  }

 private:
  Tensor ratios(const Tensor& log_probs, const LossInputs& inputs, const Ragged& sequences) const {
    const Tensor log_ratios = log_ratios_to_old(log_probs, inputs);
    // On policy every ratio is 1, and a sequence's tokens share their weight and advantage. So each token can
    // stand for its whole sequence and give the same gradient, which keeps the loss a sum over tokens.
    if (is_per_token(inputs))
      return (level == Level::sequence_sum ? log_ratios * inputs.sequence_lengths : log_ratios).exp();
    return sequences.repeat_per_element(
        (level == Level::sequence_sum ? sequences.sum(log_ratios) : sequences.mean(log_ratios)).exp());
  }

  /// The policy-gradient term of each token.
  Tensor surrogate_losses(const Tensor& log_probs, const Tensor& ratios, const Tensor& advantages) const {
    if (surrogate == Surrogate::cispo)
      return -ratios.detach().clamp_max(epsilon_high) * advantages * log_probs;
    const Tensor losses = -at::minimum((delta ? ratios.clamp_max(*delta) : ratios) * advantages,
                                       ratios.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages);
    return dual_clip ? at::where(advantages < 0, at::minimum(losses, -*dual_clip * advantages), losses)
                     : losses;
  }

  Tensor kl(const Tensor& log_probs, const LossInputs& inputs) const {
    const Tensor estimate = estimate_kl("k3", log_probs - inputs.reference_log_probs);
    return corrects_kl_bias ? estimate * log_ratios_to_old(log_probs, inputs).exp() : estimate;
  }
};

}  // namespace

LossInputs LossInputs::map(const std::function<Tensor(const Tensor&)>& function) const {
  LossInputs mapped;
  for (const auto field :
       {&LossInputs::advantages, &LossInputs::old_log_probs, &LossInputs::reference_log_probs,
        &LossInputs::old_values, &LossInputs::returns, &LossInputs::weights, &LossInputs::entropy_weights,
        &LossInputs::sequence_lengths}) {
    if ((this->*field).defined()) mapped.*field = function(this->*field);
  }
  return mapped;
}

std::unique_ptr<PolicyLoss> make_clipped_loss(const ClippedLossOptions& options) {
  return std::make_unique<ClippedLoss>(options);
}

Tensor estimate_kl(const std::string& estimator, const Tensor& log_ratios) {
  if (estimator == "k1") return log_ratios;
  return estimator == "k2" ? log_ratios.square() / 2 : (-log_ratios).expm1() + log_ratios;
}

Tensor value_losses(const Tensor& values, const LossInputs& inputs, double clip) {
  const Tensor clipped = inputs.old_values + (values - inputs.old_values).clamp(-clip, clip);
  return at::maximum((values - inputs.returns).square(), (clipped - inputs.returns).square()) / 2;
}

}  // namespace burnish
