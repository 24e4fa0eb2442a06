#include "burnish/algo/models.h"

namespace burnish {

void TrainingState::set_reference(Model start, const Model& trained) {
  reference = std::move(start);
  reference_names.clear();
  for (const Parameter& parameter : trained.weights().parameters()) {
    if (parameter.trainable && parameter.role != Role::value_head &&
        reference->weights().find(parameter.name) != nullptr)
      reference_names.insert(parameter.name);
  }
}

void require_same_vocabulary(const Model& policy, const Model& other, std::string_view name) {
  require(other.config().vocabulary == policy.config().vocabulary,
          "{} has a vocabulary of {} tokens, and the policy one of {}. They must share a tokenizer.", name,
          other.config().vocabulary, policy.config().vocabulary);
}

void require_language_head(const Model& model, std::string_view name) {
  require(static_cast<bool>(model.heads().language()),
          "{} must be a language model, not a sequence classifier.", name);
}

void require_one_score(const Model& model, std::string_view name) {
  require(model.options().head == "scores" && model.options().num_labels == 1,
          "{} must be a sequence classifier with one label.", name);
}

}  // namespace burnish
