#pragma once

#include <optional>

#include "burnish/algo/models.h"
#include "burnish/core/archive.h"

namespace burnish {

struct ReferenceOptions {
  bool sync_ref_model = false;
  double ref_model_mixup_alpha = 0.6;
  int64_t ref_model_sync_steps = 512;

  void visit(OptionVisitor& visit);
  void check() const;
};

/// The model that a policy is held near.
class Reference {
 public:
  /// Unless it is `needed`, there is none.
  Reference(const Models& models, bool needed, const ReferenceOptions& options = {});

  const Model* model() const { return copy_ ? &*copy_ : given_; }

  /// Moves it towards the policy, if that is due after this many steps.
  void follow(int64_t steps, const Mesh& mesh);

  /// Those of its weights that could not be loaded again from where they came.
  void carry(const Archive& archive) const;

 private:
  const Model& policy_;
  const Model* given_;
  std::optional<Model> copy_;
  ReferenceOptions options_;
};

/// The models, then the reference if there is one.
std::vector<const Model*> with_reference(std::vector<const Model*> models, const Reference& reference);

}  // namespace burnish
