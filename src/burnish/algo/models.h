#pragma once

#include <unordered_map>

#include "burnish/algo/options.h"
#include "burnish/algo/policy_loss.h"
#include "burnish/train/memory_plan.h"
#include "burnish/train/optimizer.h"

namespace burnish {

/// What training builds up beside the weights. A trainer that is made again with other options and the same
/// state continues with the same optimizers and reference.
struct TrainingState {
  std::map<std::string, Optimizer> optimizers;  ///< By `TrainedModel::role`.

  /// The model as it was before training, if no reference was given, and the parameters that were then
  /// trainable.
  std::optional<Model> reference;
  std::set<std::string> reference_names;

  std::unordered_map<uint64_t, float> reference_log_probs;  ///< Precomputed, by a sequence's fingerprint.

  bool has_trained() const { return optimizers.contains("policy") && optimizers.at("policy").updates() > 0; }

  /// Keeps `initial`, which has the weights that `trained` had before training.
  void set_reference(Model initial, const Model& trained);
};

struct RolloutBatch;

/// Computes the advantages, as [episodes] or [episodes, longest], from a batch and its total `rewards`.
using AdvantageFunction = std::function<Tensor(const RolloutBatch& batch, const Tensor& rewards)>;

/// The models of a run, and any functions of the user's. They must outlive the trainer.
struct Models {
  Model& policy;
  Model* reference = nullptr;     ///< If one is needed and none is given, it is the policy before training.
  Model* critic = nullptr;        ///< For PPO, unless the policy has a value head.
  Model* reward_model = nullptr;  ///< PRIME's process reward model.
  Mesh mesh;                      ///< The mesh that they were loaded for.
  std::shared_ptr<TrainingState> state = std::make_shared<TrainingState>();
  std::vector<const Model*> teachers;  ///< For distillation.
  CustomSurrogate policy_loss;         ///< Replaces the policy-gradient term of any RL trainer.
  AdvantageFunction advantages;        ///< For GRPO, where `adv_estimator` is "custom".
};

/// The frozen model that a KL penalty or a DPO loss compares the policy with.
class Reference {
 public:
  /// For an algorithm that never has one.
  Reference() = default;

  /// `model` is null unless the reference is `needed`. A LoRA adapter's initial weights are kept even so,
  /// because they are small and the options may change.
  Reference(const Models& models, bool needed, const ReferenceOptions& options = {});

  const Model* model() const { return needed_ ? stored() : nullptr; }
  MemoryNeeds added_to(MemoryNeeds needs) const;

  /// Moves it towards the policy, if sync_ref_model asks for that after this many steps.
  void maybe_sync(int64_t steps, const Mesh& mesh);

  /// Stores only the weights that could not be loaded again from the model's source.
  void serialize(const Archive& archive) const;

 private:
  const Model* stored() const {
    return given_ || !state_ || !state_->reference ? given_ : &*state_->reference;
  }

  const Model* policy_ = nullptr;
  const Model* given_ = nullptr;
  TrainingState* state_ = nullptr;
  bool needed_ = false;
  ReferenceOptions options_;
};

// These refuse a model that is unfit for its role. `name` starts the message.
void require_same_vocabulary(const Model& policy, const Model& other, std::string_view name);
void require_language_head(const Model& model, std::string_view name);
void require_one_score(const Model& model, std::string_view name);

}  // namespace burnish
