#include "burnish/algo/reference.h"

namespace burnish {

void ReferenceOptions::visit(OptionVisitor& visit) {
  visit("sync_ref_model", sync_ref_model);
  visit("ref_model_mixup_alpha", ref_model_mixup_alpha);
  visit("ref_model_sync_steps", ref_model_sync_steps);
}

void ReferenceOptions::check() const {
  require_between("ref_model_mixup_alpha", ref_model_mixup_alpha, 0, 1);
  require_at_least("ref_model_sync_steps", ref_model_sync_steps, 1);
}

Reference::Reference(const Models& models, bool needed, const ReferenceOptions& options)
    : policy_(models.policy), given_(needed ? models.reference : nullptr), options_(options) {
  if (needed && given_ == nullptr) copy_ = policy_.frozen_copy();
  if (given_ == nullptr) return;
  require_language_head(*given_, "The reference model");
  require_same_vocabulary(policy_, *given_, "The reference model");
  if (!options_.sync_ref_model) return;
  for (const Parameter& parameter : policy_.weights().parameters()) {
    const Parameter* own = given_->weights().find(parameter.name);
    require(!parameter.trainable ||
                (own != nullptr && own->rows == parameter.rows && own->columns == parameter.columns),
            "sync_ref_model needs a reference model of the policy's shape, and this one has no such {}.",
            parameter.name);
  }
}

void Reference::follow(int64_t steps, const Mesh& mesh) {
  if (model() == nullptr || !options_.sync_ref_model || steps % options_.ref_model_sync_steps != 0) return;
  const Weights& weights = model()->weights();
  for (const Parameter& parameter : policy_.weights().parameters()) {
    if (!parameter.trainable) continue;
    const Slice own = weights.slice(*weights.find(parameter.name));
    const Slice followed = policy_.weights().slice(parameter);
    // A reference that was given may be laid out in another way than the policy.
    const Tensor target = copy_ ? followed.values : own.cut(mesh.whole(followed)).to(own.values.device());
    own.values.copy_(own.values.to(at::kFloat).lerp(target, options_.ref_model_mixup_alpha));
  }
  weights.refresh();
}

void Reference::carry(const Archive& archive) const {
  if (model() == nullptr || (!copy_ && !options_.sync_ref_model)) return;
  const Weights& weights = model()->weights();
  for (const Parameter& parameter : policy_.weights().parameters()) {
    if (parameter.trainable)
      archive["weight"].slice(parameter.name, weights.slice(*weights.find(parameter.name)));
  }
  if (archive.is_loading()) weights.refresh();
}

std::vector<const Model*> with_reference(std::vector<const Model*> models, const Reference& reference) {
  if (reference.model() != nullptr) models.push_back(reference.model());
  return models;
}

}  // namespace burnish
