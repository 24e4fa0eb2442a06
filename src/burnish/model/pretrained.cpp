#include "burnish/model/pretrained.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "burnish/core/random.h"

namespace burnish {
namespace {

const std::string language_head_weight = std::string(language_head_name) + ".weight";

/// Buffers that older checkpoints carry, and that transformers computes from the config.
bool is_buffer(const std::string& name) {
  return std::ranges::any_of(std::array{"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"},
                             [&](const char* ending) { return name.ends_with(ending); });
}

/// Whether the tensor belongs to a head that this model does not have.
bool is_other_head(const std::string& name, const ModelOptions& options) {
  const std::string module = name.substr(0, name.find('.'));
  const char* other = options.head == "scores" ? language_head_name : score_head_name;
  return module == other || module == value_head_name || module == "v_head";
}

/// Looks up parameters in a checkpoint, which may be of the base model alone, and holds only one of a tied
/// pair.
class StoredWeights {
 public:
  StoredWeights(const NamedTensors& tensors, const ModelConfig& config)
      : tensors_(tensors),
        base_model_prefix_(config.base_model_prefix),
        embedding_(config.token_embedding + ".weight"),
        tied_(config.tied) {}

  Tensor find(const std::string& name) const {
    Tensor found = find_exactly(name);
    if (found.defined() || !tied_) return found;
    if (name == embedding_) return find_exactly(language_head_weight);
    return name == language_head_weight ? find_exactly(embedding_) : Tensor();
  }

  /// transformers too leaves the pair untied if the checkpoint has both and they differ.
  bool is_tied() const {
    if (!tied_) return false;
    const Tensor embedding = find(embedding_);
    const Tensor head = find(language_head_weight);
    return !embedding.defined() || embedding.is_same(head) || embedding.equal(head);
  }

  /// A tensor that no parameter took means that the config describes another model than the checkpoint.
  void require_all_used(const ModelOptions& options) const {
    std::vector<std::string> unused;
    for (const auto& [name, tensor] : tensors_) {
      if (!used_.contains(name) && !is_buffer(name) && !is_other_head(name, options)) unused.push_back(name);
    }
    const size_t count = unused.size();
    unused.resize(std::min<size_t>(count, 4));
    require(count == 0,
            "The model's weights have {}{}, for which its config has no place. Correct the config. To leave "
            "them out on purpose, load the model with transformers and pass that.",
            fmt::join(unused, ", "),
            count > unused.size() ? fmt::format(" and {} more", count - unused.size()) : "");
  }

 private:
  Tensor find_exactly(const std::string& name) const {
    auto found = tensors_.find(name);
    if (found == tensors_.end() && name.starts_with(base_model_prefix_))
      found = tensors_.find(name.substr(base_model_prefix_.size()));
    if (found == tensors_.end()) return {};
    used_.insert(found->first);
    return found->second;
  }

  const NamedTensors& tensors_;
  std::string base_model_prefix_;
  std::string embedding_;
  bool tied_;
  mutable std::set<std::string> used_;
};

Tensor initial_value(const Model& model, const Parameter& parameter, at::IntArrayRef shape, int64_t index) {
  const RandomKey key = derive_key(purpose_key(model.options().seed, Purpose::initialisation), index);
  const at::Generator generator = at::detail::createCPUGenerator(key);
  switch (parameter.role) {
    case Role::norm_weight:
      return at::ones(shape, at::kFloat);
    case Role::bias:
    case Role::value_head:
    case Role::lora_up:
      return at::zeros(shape, at::kFloat);
    case Role::lora_down: {
      const double bound = 1 / std::sqrt(parameter.columns);
      return at::empty(shape, at::kFloat).uniform_(-bound, bound, generator);
    }
    default:
      return at::empty(shape, at::kFloat).normal_(0, model.config().initializer_range, generator);
  }
}

Tensor with_added_rows(const Tensor& table, int64_t rows) {
  const Tensor mean = table.mean(0, /*keepdim=*/true, at::kFloat).to(table.scalar_type());
  return at::cat({table, mean.expand({rows - table.size(0), -1})});
}

void set_value(Model& model, const Parameter& parameter, const Tensor& stored) {
  const Slice local = model.weights().slice(parameter);
  local.fill(stored);
  model.unrounded_weights.erase(parameter.name);
  if (local.values.scalar_type() == at::kBFloat16 && stored.scalar_type() != at::kBFloat16) {
    model.unrounded_weights[parameter.name] = stored.to(at::kCPU);
  }
}

Tensor stored_value(const Parameter& parameter, const StoredWeights& checkpoint, int64_t stored_vocabulary) {
  Tensor stored = checkpoint.find(parameter.name);
  if (!stored.defined()) {
    require(parameter.is_lora() || parameter.role == Role::score_head || parameter.role == Role::value_head,
            "The model's weights have no {}, so they do not belong to its config.", parameter.name);
    return stored;
  }
  require(stored.is_floating_point(),
          "The model's {} is of type {}. Burnish does not implement quantisation.", parameter.name,
          c10::toString(stored.scalar_type()));
  std::vector<int64_t> shape = parameter.shape();
  if (parameter.role == Role::embedding) shape[0] = stored_vocabulary;
  require(stored.sizes() == at::IntArrayRef(shape),
          "The model's {} has the shape {}, but its config asks for {}.", parameter.name,
          stored.sizes().vec(), shape);
  const bool grows = parameter.role == Role::embedding && parameter.rows > stored_vocabulary;
  return grows ? with_added_rows(stored, parameter.rows) : stored;
}

/// The parameter that a tensor of an adapter's file fills.
const Parameter* adapter_parameter(const Model& model, std::string name) {
  if (name.starts_with(adapter_prefix)) name.erase(0, std::string_view(adapter_prefix).size());
  if (name == language_head_weight && model.config().tied) name = model.config().token_embedding + ".weight";
  return model.weights().find(name);
}

void load_adapter(Model& model, const NamedTensors& adapter) {
  std::set<std::string> filled;
  for (const auto& [name, stored] : adapter) {
    const Parameter* parameter = adapter_parameter(model, name);
    require(parameter != nullptr, "The adapter is for another base model: this one has no place for its {}.",
            name);
    const std::vector<int64_t> shape = parameter->shape();
    require(stored.sizes() == at::IntArrayRef(shape),
            "The adapter is for another base model: its {} has the shape {}, where this one needs {}.", name,
            stored.sizes().vec(), shape);
    set_value(model, *parameter, stored.detach());
    filled.insert(parameter->name);
  }
  for (const Parameter& parameter : model.weights().parameters()) {
    require(!parameter.is_lora() || filled.contains(parameter.name),
            "The adapter is for another base model: it has no {}.", parameter.name);
  }
}

}  // namespace

Model load_model(ModelConfig config, const ModelOptions& options,
                 const std::optional<NamedTensors>& checkpoint, const std::optional<NamedTensors>& adapter) {
  const int64_t stored_vocabulary = config.vocabulary;
  std::optional<StoredWeights> stored;
  if (checkpoint) config.tied = stored.emplace(*checkpoint, config).is_tied();

  Model model(std::move(config), options);
  if (model.device().is_meta()) return model;
  const std::vector<Parameter>& parameters = model.weights().parameters();
  for (int64_t index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    const Tensor found = stored ? stored_value(parameter, *stored, stored_vocabulary) : Tensor();
    require(found.defined() || !stored || parameter.role != Role::score_head || parameter.trainable ||
                (adapter && adapter->contains(adapter_prefix + parameter.name)),
            "The model's weights have no {}, so its scores would be random.", parameter.name);
    if (found.defined()) {
      set_value(model, parameter, found.detach());
    } else if (const Slice local = model.weights().slice(parameter); local.values.numel() > 0) {
      local.fill(initial_value(model, parameter, local.shape, index));
    }
  }
  if (stored) stored->require_all_used(options);
  if (adapter) load_adapter(model, *adapter);
  model.weights().refresh();
  return model;
}

Model load_model(std::shared_ptr<Module> module, const ModuleSpec& spec, const ModelOptions& options,
                 const NamedTensors& weights) {
  Model model(std::move(module), spec, options);
  for (const Parameter& parameter : model.weights().parameters()) {
    // A new value head stays at zero.
    if (weights.contains(parameter.name)) set_value(model, parameter, weights.at(parameter.name).detach());
  }
  model.weights().refresh();
  return model;
}

void load_trained_weights(const Model& model, const NamedTensors& tensors) {
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable || parameter.role == Role::value_head) continue;
    const Slice local = model.weights().slice(parameter);
    const char* prefix = model.module() ? module_prefix : (model.options().lora ? adapter_prefix : "");
    const auto stored = tensors.find(prefix + parameter.name);
    require(stored != tensors.end() && stored->second.sizes() == at::IntArrayRef(local.shape),
            "it has no {} of the shape {}", parameter.name, local.shape);
    local.fill(stored->second);
  }
  model.weights().refresh();
}

}  // namespace burnish
