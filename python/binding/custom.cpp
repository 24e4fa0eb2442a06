#include "custom.h"

#include <torch/csrc/utils/pybind.h>

#include "burnish/algo/rollout_batch.h"
#include "dataset.h"

namespace burnish {
namespace {

using Tensors = std::map<std::string, Tensor>;

Tensors without_absent(Tensors tensors) {
  std::erase_if(tensors, [](const auto& entry) { return !entry.second.defined(); });
  return tensors;
}

/// Each is [tokens], or [sequences, longest] if there are `sequences`.
Tensors loss_arguments(const TokenOutputs& outputs, const LossInputs& inputs, const Ragged* sequences) {
  Tensors tensors = without_absent(
      {{"log_probs", outputs.log_probs},
       {"entropy", outputs.entropy},
       {"values", outputs.values.defined() ? outputs.values.squeeze(1) : Tensor()},
       {"mask", at::ones_like(inputs.advantages)},
       {"advantages", inputs.advantages},
       {"old_log_probs", inputs.old_log_probs.defined() ? inputs.old_log_probs : outputs.log_probs.detach()},
       {"ref_log_probs", inputs.reference_log_probs},
       {"old_values", inputs.old_values},
       {"returns", inputs.returns},
       {"lengths", inputs.sequence_lengths}});
  // The copies keep an edit in place from reaching the rollout.
  for (auto& [name, tensor] : tensors) tensor = sequences ? sequences->pad(tensor) : tensor.clone();
  return tensors;
}

}  // namespace

CustomSurrogate python_policy_loss(pybind11::handle object) {
  const pybind11::gil_scoped_acquire with_gil;
  if (object.is_none()) return {};
  const bool per_token = object.attr("per_token").cast<bool>();
  const auto terms = [object](const TokenOutputs& outputs, const LossInputs& inputs,
                              const Ragged* sequences) {
    const auto result = call_python<Tensor>(object, "terms", loss_arguments(outputs, inputs, sequences));
    return sequences ? sequences->flatten(result) : result;
  };
  const auto metrics = [object, per_token](const TokenOutputs& outputs, const LossInputs& inputs,
                                           const Ragged& sequences) {
    return call_python<Metrics>(object, "metrics",
                                loss_arguments(outputs, inputs, per_token ? nullptr : &sequences));
  };
  return {.terms = terms,
          .metrics = metrics,
          .per_token = per_token,
          .is_zero_without_advantage = object.attr("zero_without_advantage").cast<bool>(),
          .includes_kl = object.attr("includes_kl").cast<bool>()};
}

AdvantageFunction python_advantages(pybind11::handle object) {
  if (object.is_none()) return {};
  return [object](const RolloutBatch& batch, const Tensor& rewards) {
    const Tensors tensors = without_absent({{"rewards", rewards},
                                            {"rewards_per_func", batch.rewards},
                                            {"mask", batch.layout().mask()},
                                            {"old_log_probs", batch.loss_inputs.old_log_probs},
                                            {"ref_log_probs", batch.loss_inputs.reference_log_probs}});
    return call_python<Tensor>(object, "advantages", tensors, batch.group_size);
  };
}

}  // namespace burnish
