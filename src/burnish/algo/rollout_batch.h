#pragma once

#include <vector>

#include "burnish/algo/policy_loss.h"
#include "burnish/program/tape.h"
#include "burnish/rollout/episode.h"

namespace burnish {

/// The episodes of a rollout and what the stages of an RL step compute for them. The `group_size` samples of
/// a prompt are adjacent. All tensors are on the host.
struct RolloutBatch {
  // Generation fills these.
  int64_t group_size = 1;
  std::vector<Episode> episodes;
  std::vector<Sequence> sequences;    ///< The episodes as model inputs. One that is masked has no outputs.
  std::vector<int64_t> dataset_rows;  ///< Each episode's row of the dataset.
  std::vector<int64_t> teachers;      ///< Each episode's `Example::teacher`.
  float temperature = 1;              ///< The sampler's, which all the log-probabilities use.
  Tape* tape = nullptr;
  bool is_on_policy = true;  ///< Whether the policy has not been updated since.

  // Scoring fills these, and advantage estimation completes `loss_inputs`.
  Tensor rewards;           ///< [episodes, functions], NaN where a function does not apply.
  Tensor baseline_rewards;  ///< [groups]: in ReMax, the rewards of greedy completions.
  Tensor process_rewards;   ///< [episodes, longest]: in PRIME, from the process reward model.
  std::vector<int64_t>
      scored_indices;      ///< Each episode's index in the latest call of the reward functions, or -1.
  LossInputs loss_inputs;  ///< Each [episodes, longest].
  Metrics metrics;

  int64_t size() const { return std::ssize(sequences); }
  int64_t groups() const { return size() / group_size; }

  /// Groups the trained tokens by episode.
  Ragged layout() const { return outputs_by_sequence(sequences); }

  /// Pads a value for each trained token to [episodes, longest], on the host. An absent tensor stays absent.
  Tensor padded(const Tensor& flat) const { return flat.defined() ? layout().pad(flat.to(at::kCPU)) : flat; }

  /// [episodes, longest]: the log-probabilities that the sampler computed.
  Tensor sampled_log_probs() const;

  /// [episodes] float32: the lengths of all completions, masked or not, with any inserted tokens.
  Tensor lengths() const;

  /// [episodes] bool: whether each completion ended with a stop token.
  Tensor stopped() const;

  /// Appends `count` groups of a batch that has its rewards: first those that `is_preferred` [groups] marks,
  /// and then others.
  void append_groups(const RolloutBatch& other, const Tensor& is_preferred, int64_t count);

  /// The numbers of sampled tokens under TRL's names, and `num_tokens`.
  Metrics length_metrics() const;

  /// Stores what updates after the first need.
  void serialize(const Archive& archive);
};

}  // namespace burnish
