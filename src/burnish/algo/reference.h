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
  /// None, for an algorithm that never has one.
  Reference() = default;

  /// Unless it is `needed`, there is no `model`. An adapter's start is kept all the same, since that is small
  /// and the options may change.
  Reference(const Models& models, bool needed, const ReferenceOptions& options = {});

  const Model* model() const { return needed_ ? held() : nullptr; }

  /// Moves it towards the policy, if that is due after this many steps.
  void follow(int64_t steps, const Mesh& mesh);

  /// Those of its weights that could not be loaded again from where they came.
  void carry(const Archive& archive) const;

 private:
  const Model* held() const { return given_ || !state_ || !state_->reference ? given_ : &*state_->reference; }

  const Model* policy_ = nullptr;
  const Model* given_ = nullptr;
  TrainingState* state_ = nullptr;
  bool needed_ = false;
  ReferenceOptions options_;
};

/// The models, then the reference if there is one.
std::vector<const Model*> with_reference(std::vector<const Model*> models, const Reference& reference);

}  // namespace burnish
