#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <variant>

#include "burnish/core/device.h"
#include "burnish/model/pretrained.h"
#include "burnish/model/saving.h"
#include "burnish/model/stored_names.h"
#include "burnish/model/stored_quantization.h"
#include "burnish/parallel/checkpoint.h"
#include "burnish/train/inference.h"

#include "bindings.h"
#include "dataset.h"
#include "environment.h"
#include "options.h"

namespace burnish {
namespace {

namespace py = pybind11;
using namespace py::literals;

using WeightSource = std::optional<std::variant<NamedTensors, std::vector<std::filesystem::path>>>;

std::optional<NamedTensors> tensors_of(const WeightSource& source) {
  if (!source) return {};
  if (const auto* tensors = std::get_if<NamedTensors>(&*source)) return *tensors;
  return read_safetensors(std::get<1>(*source));
}

MeshModel make_model(const std::string& config, const std::string& options, const WeightSource& weights,
                     const WeightSource& adapter, const std::optional<Mesh>& given) {
  const py::gil_scoped_release without_gil;
  const Mesh mesh = given.value_or(Mesh());
  const ModelOptions typed = model_options(options, mesh);
  return {load_model(parse_config(parse_object(config)), typed, tensors_of(weights), tensors_of(adapter)),
          mesh};
}

/// Refuses a model with these numbers of parameters, before any weight is read.
void require_fits(int64_t frozen, int64_t trained, int64_t quantizable, const std::string& options,
                  const std::optional<Mesh>& mesh) {
  const ModelOptions typed = model_options(options, mesh.value_or(Mesh()));
  const int64_t ranks = typed.partition.stages.ranks * typed.partition.shards;
  const Weights weights = empty_weights(typed);
  const Footprint footprint({trained / ranks, frozen / ranks, quantizable / ranks}, weights.dtype(), typed);
  (typed.quantization ? footprint.quantized() : footprint).require_fits(weights.storage_device());
}

NamedTensors views_of(const MeshModel& model, bool gradients) {
  require(!model.mesh.partition().is_distributed(),
          "The model is sharded or pipelined, so no rank has its full tensors.");
  NamedTensors views;
  const Weights& weights = model.weights();
  for (const Parameter& parameter : weights.parameters()) {
    if (parameter.is_quantized()) continue;
    const Tensor view = gradients ? weights.gradient(parameter) : weights.value(parameter);
    if (view.defined()) views[parameter.name] = view;
  }
  return views;
}

std::map<std::string, std::vector<int64_t>> shapes_of(const MeshModel& model, bool only_trained) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (parameter.trainable || (!only_trained && !parameter.is_quantized()))
      shapes[parameter.name] = parameter.shape();
  }
  return shapes;
}

const Parameter& parameter_named(const Model& model, const std::string& name) {
  const Parameter* parameter = model.weights().find(name);
  require(parameter != nullptr, "The model has no {}.", name);
  return *parameter;
}

Slice slice_named(const Model& model, const std::string& name) {
  return model.weights().slice(parameter_named(model, name));
}

/// A quantised weight. It keeps the bytes alive, but not the rest of its model.
struct QuantizedWeight {
  Parameter parameter;
  StoredNames names;  ///< One for each part.
  Tensor bytes;

  NamedTensors stored() const {
    NamedTensors tensors;
    const ops::QuantizedMatrix matrix{parameter.quantized, bytes};
    for (int64_t index = 0; index < matrix.parts(); ++index)
      tensors.merge(as_stored(matrix.share(index, matrix.parts()), names.at(index)));
    return tensors;
  }
};

/// All ranks of a sharded or pipelined model must call this with `gathers`.
std::map<std::string, QuantizedWeight> quantized_weights(const MeshModel& model, bool gathers) {
  std::map<std::string, QuantizedWeight> all;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (!parameter.is_quantized()) continue;
    const std::vector<StoredNames> layouts = stored_layouts(model.config(), parameter);
    const auto by_part =
        std::ranges::find(layouts, static_cast<size_t>(parameter.matrices()), &StoredNames::size);
    all[parameter.name] = {parameter, *by_part,
                           gathers ? model.mesh.gather(model.weights().slice(parameter)) : Tensor()};
  }
  return all;
}

/// On the first rank, a weight as it would be saved. The other ranks of a sharded model get nothing.
Tensor gather_exact(const MeshModel& model, const std::string& name) {
  const Tensor value = model.mesh.gather(slice_named(model, name), /*root=*/0);
  return value.defined() ? exact_value(model, *model.weights().find(name), value) : value;
}

void save_as(MeshModel& model, const std::filesystem::path& folder, const std::string& dtype,
             int64_t shard_bytes, bool merged, const WeightSource& weights, const WeightSource& adapter) {
  require_one_of("The dtype to save in", dtype, {"float32", "bfloat16", "float16"});
  const at::ScalarType type =
      dtype == "float32" ? at::kFloat : (dtype == "bfloat16" ? at::kBFloat16 : at::kHalf);
  const std::optional<NamedTensors> stored = tensors_of(weights);
  const NamedTensors adapted = tensors_of(adapter).value_or(NamedTensors());
  const WeightReader read = stored ? weight_reader(model, *stored, adapted) : WeightReader();
  write_distributed(model.owning_ranks(), folder,
                    model_files(model, type, shard_bytes, writers_of(model.mesh), merged, read));
}

void save_adapter(const MeshModel& model, const std::filesystem::path& folder) {
  write_distributed(model.owning_ranks(), folder, adapter_files(model));
}

std::vector<Episode> generate_episodes(const MeshModel& model, const std::vector<Tokens>& prompts,
                                       const std::string& options,
                                       const std::function<void(int64_t, Token)>& on_token,
                                       const std::vector<int64_t>& images, py::handle environment,
                                       const std::vector<int64_t>& rows) {
  std::optional<PythonEnvironment> wrapped;
  if (environment && !environment.is_none()) wrapped.emplace(environment, model.device());
  return complete(model, prompts, parse_options<InferenceOptions>(options), on_token, model.owning_ranks(),
                  images, wrapped ? &*wrapped : nullptr, rows);
}

std::vector<Tokens> generate_tokens(const MeshModel& model, const std::vector<Tokens>& prompts,
                                    const std::string& options, const std::vector<int64_t>& images) {
  std::vector<Tokens> tokens;
  for (const Episode& episode : generate_episodes(model, prompts, options, {}, images, {}, {}))
    tokens.push_back(episode.completion());
  return tokens;
}

void bind_episode(py::module_& module) {
  py::class_<Episode>(module, "Episode")
      .def_property_readonly("completion", &Episode::completion)
      .def_readonly("is_sampled", &Episode::is_sampled)
      .def_readonly("log_probs", &Episode::log_probs)
      .def_readonly("stopped", &Episode::stopped);
}

Tensor log_probs_of(const MeshModel& model, const py::list& given, const std::string& options) {
  std::vector<Sequence> sequences;
  for (const py::handle sequence : given) sequences.push_back(PythonDataset::to_sequence(sequence));
  const py::gil_scoped_release without_gil;
  return log_probs(model, sequences, parse_options<MemoryOptions>(options));
}

}  // namespace

ModelOptions model_options(const std::string& json, const Mesh& mesh) {
  auto typed = parse_options<ModelOptions>(json);
  typed.partition = mesh.partition();
  return typed;
}

void bind_model(py::module_& module) {
  bind_episode(module);
  module.def("require_fits", &require_fits, "frozen"_a, "trained"_a, "quantizable"_a, "options"_a,
             "mesh"_a = py::none());
  py::class_<QuantizedWeight>(module, "QuantizedWeight")
      .def_property_readonly("shape", [](const QuantizedWeight& weight) { return weight.parameter.shape(); })
      .def("decode", [](const QuantizedWeight& weight) { return decoded(weight.parameter, weight.bytes); })
      .def("stored", &QuantizedWeight::stored);
  using Self = const MeshModel&;
  py::class_<MeshModel> model_class(module, "Model");
  bind_general(module, model_class);
  model_class
      .def(py::init(&make_model), "config"_a, "options"_a, "weights"_a, "adapter"_a = py::none(),
           "mesh"_a = py::none())
      .def_property_readonly("device", [](Self model) { return model.device().str(); })
      .def_property_readonly("bf16", [](Self model) { return model.weights().dtype() == at::kBFloat16; })
      .def_property_readonly("fp16", [](Self model) { return model.weights().dtype() == at::kHalf; })
      .def_property_readonly("vocab_size", [](Self model) { return model.config().vocabulary; })
      .def_property_readonly("tied", [](Self model) { return model.config().tied; })
      .def_property_readonly("is_distributed",
                             [](Self model) { return model.mesh.partition().is_distributed(); })
      .def_property_readonly("device_bytes",
                             [](Self model) { return bytes_on_device({&model}, model.device()); })
      .def("parameters", [](Self model) { return views_of(model, /*gradients=*/false); })
      .def("gradients", [](Self model) { return views_of(model, /*gradients=*/true); })
      .def_readwrite("kept_weights", &MeshModel::kept_weights)
      .def(
          "stored_layouts",
          [](Self model, const std::string& name) {
            const Parameter* parameter = model.weights().find(name);
            return stored_layouts(model.config(), parameter ? *parameter : Parameter{name});
          },
          "name"_a)
      .def("quantized_weights", &quantized_weights, "gathers"_a = true, WithoutGil())
      .def("shapes", &shapes_of, "only_trained"_a = false)
      .def(
          "gather",
          [](Self model, const std::string& name) { return model.mesh.gather(slice_named(model, name)); },
          "name"_a, WithoutGil())
      .def("gather_exact", &gather_exact, "name"_a, WithoutGil())
      .def(
          "sample",
          [](Self model, const std::string& name, int64_t step) {
            return model.mesh.sample(slice_named(model, name), step);
          },
          "name"_a, "step"_a, WithoutGil())
      .def(
          "refresh", [](Self model) { model.weights().refresh(); }, WithoutGil())
      .def(
          "assign",
          [](Self model, const std::string& name, const Tensor& full) {
            slice_named(model, name).fill(full);
          },
          "name"_a, "full"_a)
      .def("save", &save_as, "folder"_a, "dtype"_a, "shard_bytes"_a, "merged"_a = true,
           "weights"_a = py::none(), "adapter"_a = py::none(), WithoutGil())
      .def("save_adapter", &save_adapter, "folder"_a, WithoutGil())
      .def(
          "logits", [](Self model, const Tokens& tokens) { return logits(model, tokens); }, "tokens"_a,
          WithoutGil())
      .def(
          "scores",
          [](Self model, const std::vector<Tokens>& texts) {
            return classify(model, texts, model.owning_ranks());
          },
          "sequences"_a, WithoutGil())
      .def("generate", &generate_tokens, "prompts"_a, "options"_a, "images"_a = std::vector<int64_t>(),
           WithoutGil())
      .def("generate_episodes", &generate_episodes, "prompts"_a, "options"_a, "on_token"_a = py::none(),
           "images"_a = std::vector<int64_t>(), "environment"_a = py::none(),
           "rows"_a = std::vector<int64_t>(), WithoutGil())
      .def("log_probs", &log_probs_of, "sequences"_a, "options"_a)
      .def(
          "smoke_test", [](Self model) { smoke_test(model); }, WithoutGil());
}

}  // namespace burnish
