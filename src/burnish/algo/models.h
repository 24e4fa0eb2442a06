#pragma once

#include <unordered_map>

#include "burnish/train/optimizer.h"

namespace burnish {

/// What training has built up beside the weights. A trainer that is made again with other options and the
/// same state goes on with the same optimizer and reference.
struct TrainingState {
  OptimizerState policy_optimizer;
  OptimizerState second_optimizer;

  /// The model as it was before training, where no reference was given, and the names of what trained then.
  std::optional<Model> reference;
  std::set<std::string> reference_names;
  std::unordered_map<uint64_t, float> reference_log_probs;  ///< Precomputed, by a sequence's fingerprint.

  bool has_trained() const { return policy_optimizer.updates > 0; }

  /// Keeps `start`, which has the weights that `trained` had before training.
  void set_reference(Model start, const Model& trained);
};

/// The models of a run. They must outlive the trainer.
struct Models {
  Model& policy;
  Model* reference = nullptr;  ///< If one is needed and none is given, it is the policy before training.
  Model* second = nullptr;     ///< PPO's separate critic, or PRIME's reward model.
  Mesh mesh;                   ///< That they were loaded for.
  std::shared_ptr<TrainingState> state = std::make_shared<TrainingState>();
};

/// Refuses a model, called `name` in the message, that cannot score the tokens of the policy.
void require_same_vocabulary(const Model& policy, const Model& other, std::string_view name);

void require_language_head(const Model& model, std::string_view name);
void require_one_score(const Model& model, std::string_view name);

}  // namespace burnish
