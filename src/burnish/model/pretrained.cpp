#include "burnish/model/pretrained.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "burnish/core/random.h"
#include "burnish/model/stored_names.h"
#include "burnish/model/stored_quantization.h"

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

/// The tensors that hold equal shares of a parameter's rows. There are none if it is missing.
using Parts = std::vector<Tensor>;

/// Looks up parameters in a checkpoint, which holds only one of a tied pair.
class StoredWeights {
 public:
  StoredWeights(const NamedTensors& tensors, ModelConfig config)
      : tensors_(tensors), config_(std::move(config)), embedding_{config_.embedding_module() + ".weight"} {}

  /// The names of the tensors that hold a parameter, other than a tied one. There are none if it is missing.
  StoredNames names_of(const Parameter& parameter) const {
    for (const StoredNames& names : stored_layouts(config_, parameter)) {
      if (!tensors_.contains(names.front())) continue;
      for (const std::string& name : names) {
        require(tensors_.contains(name),
                "The model's weights have no {}, so they do not belong to its config.", name);
        used_.insert(name);
      }
      return names;
    }
    return {};
  }

  const NamedTensors& tensors() const { return tensors_; }

  Parts find(const Parameter& parameter) const {
    Parts found = find_exactly(parameter);
    if (!found.empty() || !config_.tied) return found;
    if (parameter.name == embedding_.name) return find_exactly(head_);
    return parameter.name == head_.name ? find_exactly(embedding_) : Parts();
  }

  /// transformers too leaves the pair untied if the checkpoint has both and they differ.
  bool is_tied() const {
    if (!config_.tied) return false;
    const Parts embedding = find(embedding_);
    const Parts head = find(head_);
    return embedding.empty() || embedding[0].is_same(head[0]) || embedding[0].equal(head[0]);
  }

  /// A tensor that no parameter took means that the config describes another model than the checkpoint.
  void require_all_used(const ModelOptions& options) const {
    std::vector<std::string> unused;
    for (const auto& [name, tensor] : tensors_) {
      if (!used_.contains(name) && !is_buffer(name) && !is_quantization_state(name) &&
          !is_other_head(name, options) && !is_kept(config_, name))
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
  Parts find_exactly(const Parameter& parameter) const {
    Parts parts;
    for (const std::string& name : names_of(parameter)) {
      const Tensor values = read_values(tensors_, name);
      // bitsandbytes has every matrix as [out, in].
      parts.push_back(parameter.transposed && tensors_.contains(name + ".absmax") ? values.t() : values);
    }
    return parts;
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
      if (const auto& lora = model.options().lora; lora && lora->has_gaussian_init) {
        const int64_t experts =
            parameter.name.find(".experts.") != std::string::npos ? model.routing().experts : 1;
        return at::empty(shape, at::kFloat)
            .normal_(0, static_cast<double>(experts) / static_cast<double>(parameter.rows), generator);
      }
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

void fill(const Model& model, const Parameter& parameter, const Parts& parts) {
  for (int64_t index = 0; index < std::ssize(parts); ++index)
    model.weights().slice(parameter.part(index, std::ssize(parts))).fill(parts[index]);
}

void set_value(Model& model, const Parameter& parameter, const Parts& parts) {
  fill(model, parameter, parts);
  model.unrounded_weights.erase(parameter.name);
  const at::ScalarType held = model.weights().slice(parameter).values.scalar_type();
  if (parameter.trainable || held == at::kFloat || held == parts[0].scalar_type()) return;
  for (const Tensor& part : parts) model.unrounded_weights[parameter.name].push_back(part.to(at::kCPU));
}

Parts stored_value(const Parameter& parameter, const StoredWeights& checkpoint, int64_t stored_vocabulary) {
  Parts parts = checkpoint.find(parameter);
  require(!parts.empty() || parameter.is_lora() || parameter.role == Role::score_head ||
              parameter.role == Role::value_head,
          "The model's weights have no {}, so they do not belong to its config.", parameter.name);
  for (Tensor& stored : parts) {
    require(stored.is_floating_point() && stored.element_size() > 1,
            "The model's {} is of type {}. Of quantised formats, Burnish reads bitsandbytes' 4-bit ones and "
            "block FP8.",
            parameter.name, c10::toString(stored.scalar_type()));
    std::vector<int64_t> shape = parameter.part(0, std::ssize(parts)).shape();
    if (parameter.role == Role::embedding) shape[0] = stored_vocabulary;
    require(stored.sizes() == at::IntArrayRef(shape),
            "The model's {} has the shape {}, but its config asks for {}.", parameter.name,
            stored.sizes().vec(), shape);
    if (parameter.role == Role::embedding && parameter.rows > stored_vocabulary)
      stored = with_added_rows(stored, parameter.rows);
  }
  return parts;
}

/// Calls `visit(index, count, matrix)` for each of `count` equal shares of a quantised parameter's rows,
/// unless `is_needed(index, count)` is false. They are read or quantised one at a time.
template <typename IsNeeded, typename Visit>
void for_each_quantized(const Model& model, const Parameter& parameter, const StoredWeights* checkpoint,
                        const Tensor& random_value, IsNeeded is_needed, Visit visit) {
  const StoredNames names = checkpoint ? checkpoint->names_of(parameter) : StoredNames();
  const int64_t parts = parameter.matrices();
  if (!names.empty() && model.options().stored_formats.contains(names.front())) {
    const int64_t count = std::ssize(names);
    for (int64_t index = 0; index < count; ++index) {
      if (!is_needed(index, count)) continue;
      const ops::QuantizedMatrix matrix = read_quantized(checkpoint->tensors(), names[index], parts / count);
      const ops::QuantizedLayout& wanted = parameter.quantized;
      require(matrix.parts() * count == parts && matrix.layout.rows == wanted.rows &&
                  matrix.layout.columns == wanted.columns &&
                  matrix.layout.format.type == wanted.format.type && matrix.layout.bytes == wanted.bytes,
              "The model's {} has the shape [{}, {}], but its config asks for [{}, {}] in the format of {}.",
              names[index], matrix.rows(), matrix.layout.columns, parameter.rows / count, wanted.columns,
              names.front());
      visit(index, count, matrix);
    }
    return;
  }
  const Parts values = checkpoint ? stored_value(parameter, *checkpoint, 0) : Parts{random_value};
  for (int64_t index = 0; index < parts; ++index) {
    if (!is_needed(index, parts)) continue;
    const Tensor matrix =
        std::ssize(values) == parts ? values[index] : values[0].flatten(0, 1).chunk(parts)[index];
    visit(index, parts,
          ops::quantize(parameter.transposed ? matrix.t() : matrix.flatten(0, -2), parameter.quantized.format,
                        model.device().is_meta() ? at::kCPU : model.device()));
  }
}

/// A random value if there is no checkpoint, and otherwise nothing.
Tensor value_without(const StoredWeights* checkpoint, const Model& model, const Parameter& parameter) {
  const int64_t index = &parameter - model.weights().parameters().data();
  return checkpoint ? Tensor() : initial_value(model, parameter, parameter.shape(), index);
}

void load_quantized(const Model& model, const Parameter& parameter, const StoredWeights* checkpoint) {
  const auto local = [&](int64_t index, int64_t count) {
    return model.weights().slice(parameter.part(index, count));
  };
  for_each_quantized(
      model, parameter, checkpoint, value_without(checkpoint, model, parameter),
      [&](int64_t index, int64_t count) { return local(index, count).values.numel() > 0; },
      [&](int64_t index, int64_t count, const ops::QuantizedMatrix& matrix) {
        local(index, count).fill(matrix.bytes);
      });
}

/// DoRA starts from the norms of the rows that the model computes with, which this rank may not hold.
Tensor initial_magnitude(const Model& model, const Parameter& magnitude, const StoredWeights* checkpoint) {
  const Parameter& base =
      *model.weights().find(magnitude.name.substr(0, magnitude.name.rfind('.')) + ".weight");
  Tensor rows = value_without(checkpoint, model, base);
  if (base.is_quantized()) {
    for_each_quantized(
        model, base, checkpoint, Tensor(rows), [](int64_t /*index*/, int64_t /*count*/) { return true; },
        [&](int64_t /*index*/, int64_t /*count*/, const ops::QuantizedMatrix& matrix) {
          rows = ops::dequantize(ops::Backend::plain, matrix, at::kFloat);
        });
  } else {
    if (checkpoint) rows = stored_value(base, *checkpoint, 0).front();
    if (base.transposed) rows = rows.t();
  }
  return at::linalg_vector_norm(rows.to(model.weights().dtype()), 2, 1, /*keepdim=*/false, at::kFloat);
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
    require(!parameter->is_quantized(), "The adapter replaces {}, which the base has quantised.",
            parameter->name);
    require(stored.sizes() == at::IntArrayRef(shape),
            "The adapter is for another base model: its {} has the shape {}, where this one needs {}.", name,
            stored.sizes().vec(), shape);
    set_value(model, *parameter, {stored.detach()});
    filled.insert(parameter->name);
  }
  for (const Parameter& parameter : model.weights().parameters()) {
    require(!parameter.is_lora() || filled.contains(parameter.name),
            "The adapter is for another base model: it has no {}.", parameter.name);
  }
}

void keep_other_weights(Model& model, const NamedTensors& checkpoint) {
  for (const auto& [name, tensor] : checkpoint) {
    if (is_kept(model.config(), name) && !is_quantization_state(name))
      model.kept_weights[stored_name(model.config(), name)] = read_values(checkpoint, name);
  }
}

/// All of a parameter's values or bytes, flattened.
Tensor read_parameter(const Model& model, const Parameter& parameter, const StoredWeights& checkpoint) {
  Parts parts;
  if (parameter.is_quantized()) {
    for_each_quantized(
        model, parameter, &checkpoint, Tensor(), [](int64_t /*index*/, int64_t /*count*/) { return true; },
        [&](int64_t /*index*/, int64_t /*count*/, const auto& matrix) { parts.push_back(matrix.bytes); });
  } else {
    const bool is_grown = parameter.role == Role::embedding && model.has_added_tokens();
    parts = stored_value(parameter, checkpoint,
                         is_grown ? checkpoint.find(parameter).at(0).size(0) : parameter.rows);
  }
  require(!parts.empty(), "The model's weights have no {}.", parameter.name);
  return (parts.size() == 1 ? parts[0] : at::cat(parts)).flatten();
}

}  // namespace

WeightReader weight_reader(Model& model, const NamedTensors& checkpoint, const NamedTensors& adapter) {
  ModelConfig config = model.config();
  // The files hold only one of a pair that an adapter has untied.
  config.tied = config.tied || model.is_untied_by_adapter();
  const StoredWeights stored(checkpoint, std::move(config));
  stored.names_of({language_head_weight});  // A file may repeat a tied head.
  for (const Parameter& parameter : model.weights().parameters()) stored.names_of(parameter);
  stored.require_all_used(model.options());
  keep_other_weights(model, checkpoint);
  load_adapter(model, adapter);
  NamedTensors adapted;
  for (const auto& [name, tensor] : adapter) {
    if (const Parameter* parameter = adapter_parameter(model, without_prefix(name, adapter_prefix)))
      adapted[parameter->name] = tensor.flatten();
  }
  const auto latest = std::make_shared<NamedTensors>();  // A stack of experts is asked for many times.
  return [&model, stored, adapted, latest](const Parameter& parameter, int64_t index, int64_t count) {
    const bool is_adapted = adapted.contains(parameter.name);
    if (!is_adapted && !latest->contains(parameter.name))
      *latest = {{parameter.name, read_parameter(model, parameter, stored)}};
    return (is_adapted ? adapted : *latest).at(parameter.name).chunk(count)[index];
  };
}

Model load_model(ModelConfig config, ModelOptions options, const std::optional<NamedTensors>& checkpoint,
                 const std::optional<NamedTensors>& adapter) {
  const int64_t stored_vocabulary = config.vocabulary;
  std::optional<StoredWeights> stored;
  if (checkpoint) config.tied = stored.emplace(*checkpoint, config).is_tied();
  if (checkpoint) options.stored_formats = stored_formats(*checkpoint);
  const StoredWeights* source = stored ? &*stored : nullptr;

  Model model(std::move(config), options);
  if (model.device().is_meta()) return model;
  const std::vector<Parameter>& parameters = model.weights().parameters();
  for (int64_t index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    if (parameter.is_quantized()) {
      load_quantized(model, parameter, source);
      continue;
    }
    const Parts found = stored ? stored_value(parameter, *stored, stored_vocabulary) : Parts();
    require(!found.empty() || !stored || parameter.role != Role::score_head || parameter.trainable ||
                (adapter && adapter->contains(adapter_prefix + parameter.name)),
            "The model's weights have no {}, so its scores would be random.", parameter.name);
    if (!found.empty()) {
      set_value(model, parameter, found);
    } else if (const Slice local = model.weights().slice(parameter); local.values.numel() > 0) {
      if (parameter.role != Role::magnitude) {
        local.fill(initial_value(model, parameter, local.shape, index));
      } else if (!adapter) {
        local.fill(initial_magnitude(model, parameter, source));
      }
    }
  }
  if (stored) stored->require_all_used(options);
  if (checkpoint) keep_other_weights(model, *checkpoint);
  if (adapter) load_adapter(model, *adapter);
  model.weights().refresh();
  return model;
}

Model load_model(std::shared_ptr<Module> module, const ModuleSpec& spec, const ModelOptions& options,
                 const NamedTensors& weights) {
  Model model(std::move(module), spec, options);
  for (const Parameter& parameter : model.weights().parameters()) {
    // A new value head stays at zero.
    if (weights.contains(parameter.name)) set_value(model, parameter, {weights.at(parameter.name).detach()});
  }
  model.weights().refresh();
  return model;
}

void load_trained_weights(const Model& model, const NamedTensors& tensors) {
  const StoredWeights whole_model(tensors, model.config());
  const std::string prefix = model.module() ? module_prefix : (model.options().lora ? adapter_prefix : "");
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.trainable || parameter.role == Role::value_head) continue;
    Parts parts = prefix.empty() ? whole_model.find(parameter) : Parts();
    if (!prefix.empty() && tensors.contains(prefix + parameter.name))
      parts = {tensors.at(prefix + parameter.name)};
    const auto fits = [&](const Tensor& part) {
      return part.sizes().vec() == parameter.part(0, std::ssize(parts)).shape();
    };
    require(!parts.empty() && std::ranges::all_of(parts, fits), "it has no {} of the shape {}",
            parameter.name, parameter.shape());
    fill(model, parameter, parts);
  }
  model.weights().refresh();
}

}  // namespace burnish
