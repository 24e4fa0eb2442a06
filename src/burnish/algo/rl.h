#pragma once

#include "burnish/algo/models.h"
#include "burnish/algo/reward_manager.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// The completions, the batches and the prompts in a rollout. Batch sizes count completions, as in TRL.
int64_t rollout_completions(const RlOptions& options);
int64_t rollout_batches(const RlOptions& options);
int64_t rollout_prompts(const RlOptions& options);

/// Refuses groups of one completion, because `method` compares the completions of a prompt.
void require_group(const RlOptions& options, std::string_view method);

/// The prompts of one rollout, and what is needed to generate and score for them.
struct RolloutRequest {
  ModelRunner& runner;
  RewardFunctions& rewards;
  Environment* environment = nullptr;
  std::vector<Example> prompts;
  Step* step = nullptr;  ///< Null in an evaluation.

  Mode mode() const { return step ? Mode::train : Mode::evaluate; }
};

/// An episode in an update, with the weights that each of its tokens has there.
struct WeightedEpisode {
  int64_t index = 0;  ///< In its rollout batch.
  float weight = 0;
  float entropy_weight = 0;
  int32_t batch = 0;       ///< Its per-device batch in the step.
  float batch_weight = 0;  ///< That batch's weight in the experts' balance loss.
};

/// Some episodes of a rollout, with their loss inputs flattened in the order of their trained tokens.
struct MiniBatch {
  MiniBatch(const RolloutBatch& batch, std::vector<WeightedEpisode> chosen);

  std::vector<WeightedEpisode> episodes;
  std::vector<Sequence> sequences;
  Ragged layout;
  LossInputs inputs;
};

/// What all RL trainers share. `step` runs generate, score, estimate advantages, update. An algorithm
/// supplies `estimate_advantages` and a `PolicyLoss`. It derives from `GroupAlgorithm` or
/// `PpoStyleAlgorithm`, which decide how a rollout is divided into updates.
class RlAlgorithm : public Algorithm {
 public:
  Metrics step(Step& step) final;
  Metrics evaluate(ModelRunner& runner, const Task& task) final;

  BatchShape batch_shape() const override;
  MemoryNeeds memory_needs() const override;
  void start() override;
  void serialize_progress(const Archive& archive) override;
  void serialize_tensors(const Archive& archive) override;

 protected:
  /// `can_use_tape` is true if the first update uses exactly the rollout that was just generated.
  RlAlgorithm(const RlOptions& options, const Models& models, Reference reference,
              std::unique_ptr<PolicyLoss> loss, bool can_use_tape);

  // The stages of a step, in order.

  /// Samples completions of the request's prompts.
  virtual RolloutBatch generate(const RolloutRequest& request);

  /// Computes the rewards, and the reference's log-probabilities if there is a reference.
  virtual void score(const RolloutRequest& request, RolloutBatch& batch);

  /// Sets `loss_inputs.advantages`.
  virtual void estimate_advantages(RolloutBatch& batch, Mode mode) = 0;

  /// Whether the rollouts so far have too few episodes left for the step.
  virtual bool needs_rollout(const Step& step) const = 0;

  /// Keeps a rollout for `update`.
  virtual void enqueue(RolloutBatch batch) = 0;

  /// Computes the gradients and steps the optimizers. Returns the step's metrics.
  virtual Metrics update(Step& step) = 0;

  /// In an evaluation, this replaces `update`. It returns the loss of a whole rollout as one batch.
  virtual Metrics evaluate_loss(ModelRunner& runner, const RolloutBatch& batch) = 0;

  /// May change a policy pass's inputs or its `loss`, which has no function yet. `tape` may be null.
  virtual void prepare_pass(ModelRunner& /*runner*/, const RolloutBatch& /*batch*/, MiniBatch& /*mini_batch*/,
                            Loss& /*loss*/, Tape* /*tape*/) const {}

  /// Sees a policy pass's outputs, on the host, and may add to its metrics.
  virtual void finish_pass(const RolloutBatch& /*batch*/, const MiniBatch& /*mini_batch*/,
                           const TokenOutputs& /*outputs*/, Metrics& /*metrics*/) const {}

  // Parts of those stages.

  RolloutRequest next_request(Step& step) const;
  RolloutBatch sample(const RolloutRequest& request, const GenerationOptions& generation, RandomKey key,
                      Tape* tape = nullptr, std::unique_ptr<GenerationSession>* kept = nullptr) const;
  void compute_rewards(const RolloutRequest& request, RolloutBatch& batch) const;

  /// Returns a value for each trained token, or an absent tensor if there is no reference. The result is on
  /// the device and is not waited for, so a GPU can compute it while the host runs the reward functions.
  Tensor reference_log_probs(ModelRunner& runner, const RolloutBatch& batch) const;

  /// Returns the indices of a batch's episodes, in a new random order at each call.
  std::vector<int64_t> shuffled_episodes(const RolloutBatch& batch);

  /// Computes the policy's loss on some episodes and, in training, adds its gradients. Returns `loss` and the
  /// loss's metrics.
  Metrics policy_pass(ModelRunner& runner, const RolloutBatch& batch, std::vector<WeightedEpisode> episodes,
                      Mode mode) const;

  const std::shared_ptr<TrainingState> state_;
  const RlOptions rl_options_;
  const TrainedModel& trained_policy_;
  Reference reference_;
  const RewardManager reward_manager_;

 private:
  std::vector<Episode> own_rollouts(const RolloutRequest& request, const GenerationOptions& generation) const;

  std::unique_ptr<PolicyLoss> loss_;
  bool fills_tape_;
  int64_t rollouts_ = 0;
  int64_t shuffles_ = 0;
};

/// Puts the samples of a prompt next to each other, so that a micro-batch computes the prompt once.
void sort_by_index(std::vector<WeightedEpisode>& episodes);

}  // namespace burnish
