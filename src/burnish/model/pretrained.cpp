#include "burnish/model/pretrained.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "burnish/core/random.h"
#include "burnish/model/stored_names.h"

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

/// Looks up parameters in a checkpoint, which holds only one of a tied pair.
class StoredWeights {
 public:
  StoredWeights(const NamedTensors& tensors, ModelConfig config)
      : tensors_(tensors), config_(std::move(config)), embedding_{config_.embedding_module() + ".weight"} {}

  Tensor find(const Parameter& parameter) const {
    Tensor found = find_exactly(parameter);
    if (found.defined() || !config_.tied) return found;
    if (parameter.name == embedding_.name) return find_exactly(head_);
    return parameter.name == head_.name ? find_exactly(embedding_) : Tensor();
  }

  /// transformers too leaves the pair untied if the checkpoint has both and they differ.
  bool is_tied() const {
    if (!config_.tied) return false;
    const Tensor embedding = find(embedding_);
    const Tensor head = find(head_);
    return !embedding.defined() || embedding.is_same(head) || embedding.equal(head);
  }

  /// A tensor that no parameter took means that the config describes another model than the checkpoint.
  void require_all_used(const ModelOptions& options) const {
    std::vector<std::string> unused;
    for (const auto& [name, tensor] : tensors_) {
      if (!used_.contains(name) && !is_buffer(name) && !is_other_head(name, options) &&
          !is_kept(config_, name))
        unused.push_back(name);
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
  Tensor find_exactly(const Parameter& parameter) const {
    for (const StoredNames& names : stored_layouts(config_, parameter)) {
      if (!tensors_.contains(names.front())) continue;
      used_.insert(names.begin(), names.end());
      return parameter.role == Role::experts && names.front().ends_with(".weight")
                 ? stack(parameter, names)
                 : tensors_.at(names.front());
    }
    return {};
  }

  Tensor stack(const Parameter& parameter, const StoredNames& names) const {
    const std::array shape{parameter.rows / std::ssize(names), parameter.columns};
    std::vector<Tensor> parts;
    for (const std::string& name : names) {
      require(tensors_.contains(name) && tensors_.at(name).sizes() == at::IntArrayRef(shape),
              "The model's weights have no {} of the shape {}, so they do not belong to its config.", name,
              shape);
      parts.push_back(tensors_.at(name));
    }
    return at::cat(parts).view(parameter.shape());
  }

  const NamedTensors& tensors_;
  ModelConfig config_;
  Parameter embedding_;
  Parameter head_{language_head_weight};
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
  Tensor stored = checkpoint.find(parameter);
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

std::string without_prefix(const std::string& name, std::string_view prefix) {
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

/// The parameter that a tensor of an adapter's file fills. An adapter for a nested text model may have that
/// model's own names, or those of transformers 4.
const Parameter* adapter_parameter(const Model& model, const std::string& name) {
  const ModelConfig& config = model.config();
  if (name == language_head_weight && config.tied)
    return model.weights().find(config.embedding_module() + ".weight");
  const Parameter* exact = model.weights().find(name);
  const std::string relative = without_prefix(without_prefix(name, "language_model."), "model.");
  return exact ? exact : model.weights().find(config.base_model_prefix + relative);
}

void load_adapter(Model& model, const NamedTensors& adapter) {
  std::set<std::string> filled;
  for (const auto& [name, stored] : adapter) {
    if (is_kept(model.config(), without_prefix(name, adapter_prefix))) {
      require(name.find(".lora_A.") != std::string::npos || !stored.any().item<bool>(),
              "The adapter's {} changes a part of the model that the native path does not run.", name);
      model.kept_adapter_weights[name] = stored.detach();
      continue;
    }
    const Parameter* parameter = adapter_parameter(model, without_prefix(name, adapter_prefix));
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
  for (const auto& [name, tensor] : checkpoint.value_or(NamedTensors())) {
    if (is_kept(model.config(), name))
      model.kept_weights[stored_name(model.config(), name)] = tensor.detach();
  }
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
  const StoredWeights whole_model(tensors, model.config());
  const std::string prefix = model.module() ? module_prefix : (model.options().lora ? adapter_prefix : "");
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable || parameter.role == Role::value_head) continue;
    const Slice local = model.weights().slice(parameter);
    const auto prefixed = tensors.find(prefix + parameter.name);
    const Tensor stored = prefix.empty() ? whole_model.find(parameter)
                                         : (prefixed == tensors.end() ? Tensor() : prefixed->second);
    require(stored.defined() && stored.sizes() == at::IntArrayRef(local.shape),
            "it has no {} of the shape {}", parameter.name, local.shape);
    local.fill(stored);
  }
  model.weights().refresh();
}

}  // namespace burnish
