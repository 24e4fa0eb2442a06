#include "burnish/algo/policy_loss.h"

namespace burnish {
namespace {

Tensor log_ratios_to_old(const Tensor& log_probs, const LossInputs& inputs) {
  return log_probs - (inputs.old_log_probs.defined() ? inputs.old_log_probs : log_probs.detach());
}

class ClippedLoss final : public PolicyLoss, private ClippedLossOptions {
 public:
  ClippedLoss(const ClippedLossOptions& options, CustomSurrogate custom)
      : ClippedLossOptions(options), custom_(std::move(custom)) {}

  Tensor compute(const TokenOutputs& outputs, const LossInputs& inputs,
                 const Ragged& sequences) const override {
    Tensor losses = with_kl(policy_terms(outputs, inputs, sequences), outputs.log_probs, inputs);
    if (value_coefficient != 0)
      losses = losses + value_coefficient * value_losses(outputs.values.squeeze(1), inputs, value_clip);
    losses = losses * inputs.weights;
    if (entropy_coefficient != 0)
      losses = losses - entropy_coefficient * outputs.entropy * inputs.entropy_weights;
    return losses.sum();
  }

  Metrics metrics(const TokenOutputs& outputs, const LossInputs& inputs,
                  const Ragged& sequences) const override {
    Metrics metrics = custom_.terms ? Metrics() : ratio_metrics(outputs.log_probs, inputs, sequences);
    if (custom_.metrics) metrics = custom_.metrics(outputs, inputs, sequences);
    metrics["entropy"] = mean_of(outputs.entropy);
    if (kl_coefficient != 0) metrics["kl"] = mean_of(kl(outputs.log_probs, inputs));
    if (entropy_coefficient != 0 || inputs.returns.defined()) {
      const Tensor terms = policy_terms(outputs, inputs, sequences);
      metrics["loss/policy_avg"] = mean_of(terms);
      metrics["policy_loss"] = number((with_kl(terms, outputs.log_probs, inputs) * inputs.weights).sum());
      metrics["policy/approxkl_avg"] =
          mean_of(estimate_kl("k2", log_ratios_to_old(outputs.log_probs, inputs)));
    }
    if (value_coefficient != 0)
      metrics["loss/value_avg"] = mean_of(value_losses(outputs.values.squeeze(1), inputs, value_clip));
    return metrics;
  }

  bool is_per_token(const LossInputs& inputs) const override {
    const bool is_on_policy = !inputs.old_log_probs.defined();
    if (off_policy_threshold && !is_on_policy) return false;
    if (custom_.terms) return custom_.per_token;
    if (surrogate == Surrogate::vespo) return is_on_policy;
    return level == Level::token || (is_on_policy && !varies_within_sequences);
  }

  bool is_zero_without_advantage() const override {
    return kl_coefficient == 0 && entropy_coefficient == 0 && value_coefficient == 0 &&
           (!custom_.terms || custom_.is_zero_without_advantage);
  }

 private:
  Tensor ratios(const Tensor& log_probs, const LossInputs& inputs, const Ragged& sequences) const {
    const Tensor log_ratios = log_ratios_to_old(log_probs, inputs);
    // On policy every ratio is 1, and a sequence's tokens share their weight and advantage. So each token can
    // stand for its whole sequence and give the same gradient, which keeps the loss a sum over tokens.
    if (level == Level::token || is_per_token(inputs))
      return (level == Level::sequence_sum ? log_ratios * inputs.sequence_lengths : log_ratios).exp();
    return sequences.repeat_per_element(
        (level == Level::sequence_sum ? sequences.sum(log_ratios) : sequences.mean(log_ratios)).exp());
  }

  /// The policy-gradient term of each token, with the masks applied.
  Tensor policy_terms(const TokenOutputs& outputs, const LossInputs& inputs, const Ragged& sequences) const {
    Tensor terms = custom_.terms ? custom_.terms(outputs, inputs, custom_.per_token ? nullptr : &sequences)
                                 : surrogate_losses(outputs.log_probs, inputs, sequences);
    if (off_policy_threshold && inputs.old_log_probs.defined()) {
      const Tensor drift = sequences.mean(inputs.old_log_probs - outputs.log_probs.detach());
      terms =
          terms * ((inputs.advantages >= 0) | (sequences.repeat_per_element(drift) <= *off_policy_threshold));
    }
    return inputs.policy_mask.defined() ? terms * inputs.policy_mask : terms;
  }

  Tensor surrogate_losses(const Tensor& log_probs, const LossInputs& inputs, const Ragged& sequences) const {
    const Tensor& advantages = inputs.advantages;
    if (surrogate == Surrogate::vespo)
      return -vespo_weights(log_probs, inputs, sequences) * advantages * log_probs;
    const Tensor ratio = ratios(log_probs, inputs, sequences);
    if (surrogate == Surrogate::cispo)
      return -ratio.detach().clamp_max(epsilon_high) * advantages * log_probs;
    if (surrogate == Surrogate::sapo) {
      const Tensor temperature = sapo_temperature.of(advantages > 0);
      return -4 * (temperature * (ratio - 1)).sigmoid() / temperature * advantages;
    }
    const Tensor losses = -at::minimum((delta ? ratio.clamp_max(*delta) : ratio) * advantages,
                                       ratio.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages);
    return dual_clip ? at::where(advantages < 0, at::minimum(losses, -*dual_clip * advantages), losses)
                     : losses;
  }

  /// w^k · exp(lambda · (1 - w)) for each token, where w is its sequence's ratio. It has no gradient.
  Tensor vespo_weights(const Tensor& log_probs, const LossInputs& inputs, const Ragged& sequences) const {
    if (!inputs.old_log_probs.defined()) return at::ones_like(inputs.advantages);
    constexpr double max_log_ratio = 20;
    const Tensor log_ratios =
        (log_probs.detach() - inputs.old_log_probs).clamp(-max_log_ratio, max_log_ratio);
    const Tensor log_ratio =
        sequences.repeat_per_element(sequences.sum(log_ratios).clamp(std::log(1e-8), max_log_ratio));
    const Tensor is_positive = inputs.advantages >= 0;
    const Tensor lambda = vespo_lambda.of(is_positive).clamp_min(1e-4);
    return (vespo_k.of(is_positive) * log_ratio - lambda * log_ratio.expm1()).exp();
  }

  Metrics ratio_metrics(const Tensor& log_probs, const LossInputs& inputs, const Ragged& sequences) const {
    if (surrogate == Surrogate::sapo) return {};
    if (surrogate == Surrogate::vespo)
      return {{"vespo/phi_seq_mean", mean_of(sequences.mean(vespo_weights(log_probs, inputs, sequences)))}};
    const Tensor& advantages = inputs.advantages;
    const Tensor ratio = ratios(log_probs, inputs, sequences);
    const auto by_sequence = [&](const Tensor& mask) { return sequences.mean(mask.to(at::kFloat)); };
    const auto fraction = [&](const Tensor& mask) {
      return mean_of(level == Level::token ? mask : by_sequence(mask));
    };
    if (surrogate == Surrogate::cispo)
      return {{"cispo_clip_ratio", fraction((ratio > epsilon_high) & (advantages > 0))}};
    const Tensor low = (ratio < 1 - epsilon_low) & (advantages < 0);
    const Tensor high = (ratio > 1 + epsilon_high) & (advantages > 0);
    return {{"clip_ratio/low_mean", fraction(low)},
            {"clip_ratio/low_min", number(by_sequence(low).min())},
            {"clip_ratio/high_mean", fraction(high)},
            {"clip_ratio/high_max", number(by_sequence(high).max())},
            {"clip_ratio/region_mean", fraction(low | high)}};
  }

  Tensor kl(const Tensor& log_probs, const LossInputs& inputs) const {
    const Tensor estimate = estimate_kl("k3", log_probs - inputs.reference_log_probs);
    return corrects_kl_bias ? estimate * log_ratios_to_old(log_probs, inputs).exp() : estimate;
  }

  Tensor with_kl(const Tensor& terms, const Tensor& log_probs, const LossInputs& inputs) const {
    return kl_coefficient == 0 || custom_.includes_kl ? terms
                                                      : terms + kl_coefficient * kl(log_probs, inputs);
  }

  CustomSurrogate custom_;
};

}  // namespace

LossInputs LossInputs::map(const std::function<Tensor(const Tensor&)>& function) const {
  LossInputs mapped;
  for (const auto field :
       {&LossInputs::advantages, &LossInputs::old_log_probs, &LossInputs::reference_log_probs,
        &LossInputs::old_values, &LossInputs::returns, &LossInputs::weights, &LossInputs::entropy_weights,
        &LossInputs::policy_mask, &LossInputs::sequence_lengths}) {
    if ((this->*field).defined()) mapped.*field = function(this->*field);
  }
  return mapped;
}

std::unique_ptr<PolicyLoss> make_clipped_loss(const ClippedLossOptions& options, CustomSurrogate custom) {
  return std::make_unique<ClippedLoss>(options, std::move(custom));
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
