#pragma once

#include "burnish/parallel/mesh.h"

namespace burnish {

/// The models of a run. They must outlive the trainer.
struct Models {
  Model& policy;
  Model* reference = nullptr;  ///< If one is needed and none is given, it is the policy as it is now.
  Model* second = nullptr;     ///< PPO's separate critic, or PRIME's reward model.
  Mesh mesh;                   ///< That they were loaded for.
};

/// Refuses a model, called `name` in the message, that cannot score the tokens of the policy.
void require_same_vocabulary(const Model& policy, const Model& other, std::string_view name);

void require_language_head(const Model& model, std::string_view name);
void require_one_score(const Model& model, std::string_view name);

}  // namespace burnish
