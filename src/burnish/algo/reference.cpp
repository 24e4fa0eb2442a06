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
    : policy_(&models.policy),
      given_(models.reference),
      state_(models.state.get()),
      needed_(needed),
      options_(options) {
  if (held() == nullptr && !state_->has_trained() && (needed || policy_->options().lora))
    state_->set_reference(policy_->frozen_copy(), *policy_);
  if (!needed) return;
  require(held() != nullptr,
          "These options need a reference, but training began without one, and the model has changed since. "
          "Give the KL penalty a weight above 0 from the start, however small, or make a new trainer.");
  require_language_head(*held(), "The reference model");
  require_same_vocabulary(*policy_, *held(), "The reference model");
  if (!options_.sync_ref_model) return;
  for (const Parameter& parameter : policy_->weights().parameters()) {
    const Parameter* own = held()->weights().find(parameter.name);
    require(!parameter.trainable || (own != nullptr && own->shape() == parameter.shape()),
            "sync_ref_model needs a reference model of the policy's shape, and this one has no such {}.",
            parameter.name);
    if (parameter.trainable) state_->reference_names.insert(parameter.name);
  }
}

void Reference::follow(int64_t steps, const Mesh& mesh) {
  if (model() == nullptr || !options_.sync_ref_model || steps % options_.ref_model_sync_steps != 0) return;
  const Weights& weights = model()->weights();
  for (const Parameter& parameter : policy_->weights().parameters()) {
    if (!parameter.trainable) continue;
    // The reference may be laid out in another way than the policy.
    const Slice own = weights.slice(*weights.find(parameter.name));
    const Tensor target = own.cut(mesh.whole(policy_->weights().slice(parameter))).to(own.values.device());
    own.values.copy_(own.values.to(at::kFloat).lerp(target, options_.ref_model_mixup_alpha));
  }
  weights.refresh();
}

void Reference::carry(const Archive& archive) const {
  if (state_ == nullptr) return;
  if (archive.is_loading() && given_ == nullptr && !needed_) {
    // It is kept for a change of options only if the checkpoint's run kept it.
    if (!archive["weight"].has_tensors()) {
      state_->reference.reset();
    } else if (!state_->reference) {
      state_->set_reference(policy_->frozen_copy(), *policy_);
    }
  }
  if (held() == nullptr) return;
  const Weights& weights = held()->weights();
  for (const std::string& name : state_->reference_names)
    archive["weight"].slice(name, weights.slice(*weights.find(name)));
  if (archive.is_loading()) weights.refresh();
}

std::vector<const Model*> with_reference(std::vector<const Model*> models, const Reference& reference) {
  if (reference.model() != nullptr) models.push_back(reference.model());
  return models;
}

}  // namespace burnish
