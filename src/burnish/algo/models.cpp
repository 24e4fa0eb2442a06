#include "burnish/algo/models.h"

namespace burnish {

void TrainingState::set_reference(Model initial, const Model& trained) {
  reference = std::move(initial);
  reference_names.clear();
  for (const Parameter& parameter : trained.weights().parameters()) {
    if (parameter.trainable && parameter.role != Role::value_head &&
        reference->weights().find(parameter.name) != nullptr)
      reference_names.insert(parameter.name);
  }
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
  if (stored() == nullptr && !state_->has_trained() && (needed || policy_->options().lora))
    state_->set_reference(policy_->frozen_copy(), *policy_);
  if (!needed) return;
  require(stored() != nullptr,
          "These options need a reference, but training began without one, and the model has changed since. "
          "Give the KL penalty a weight above 0 from the start, however small, or make a new trainer.");
  require_language_head(*stored(), "The reference model");
  require_same_vocabulary(*policy_, *stored(), "The reference model");
  if (!options_.sync_ref_model) return;
  for (const Parameter& parameter : policy_->weights().parameters()) {
    const Parameter* same = stored()->weights().find(parameter.name);
    require(!parameter.trainable || (same != nullptr && same->shape() == parameter.shape()),
            "sync_ref_model needs a reference model of the policy's shape, and this one has no such {}.",
            parameter.name);
    if (parameter.trainable) state_->reference_names.insert(parameter.name);
  }
}

MemoryNeeds Reference::added_to(MemoryNeeds needs) const {
  if (model() != nullptr) needs.models.push_back(model());
  return needs;
}

void Reference::maybe_sync(int64_t steps, const Mesh& mesh) {
  if (model() == nullptr || !options_.sync_ref_model || steps % options_.ref_model_sync_steps != 0) return;
  const Weights& weights = model()->weights();
  for (const Parameter& parameter : policy_->weights().parameters()) {
    if (!parameter.trainable) continue;
    // The reference may be sharded at other boundaries than the policy.
    const Slice local = weights.slice(*weights.find(parameter.name));
    const Tensor target =
        local.select(mesh.gather(policy_->weights().slice(parameter))).to(local.values.device());
    local.values.copy_(local.values.to(at::kFloat).lerp(target, options_.ref_model_mixup_alpha));
  }
  weights.refresh();
}

void Reference::serialize(const Archive& archive) const {
  if (state_ == nullptr) return;
  if (archive.is_loading() && given_ == nullptr && !needed_) {
    // An unused reference is kept, in case the options change, only if the checkpoint's run kept it.
    if (!archive["weight"].has_tensors()) {
      state_->reference.reset();
    } else if (!state_->reference) {
      state_->set_reference(policy_->frozen_copy(), *policy_);
    }
  }
  if (stored() == nullptr) return;
  const Weights& weights = stored()->weights();
  for (const std::string& name : state_->reference_names)
    archive["weight"].slice(name, weights.slice(*weights.find(name)));
  if (archive.is_loading()) weights.refresh();
}

void require_same_vocabulary(const Model& policy, const Model& other, std::string_view name) {
  require(other.config().vocabulary == policy.config().vocabulary,
          "{} has a vocabulary of {} tokens, and the policy one of {}. They must share a tokenizer.", name,
          other.config().vocabulary, policy.config().vocabulary);
}

void require_language_head(const Model& model, std::string_view name) {
  require(!model.heads().is_classifier(), "{} must be a language model, not a sequence classifier.", name);
}

void require_one_score(const Model& model, std::string_view name) {
  require(model.options().head == "scores" && model.options().num_labels == 1,
          "{} must be a sequence classifier with one label.", name);
}

}  // namespace burnish
