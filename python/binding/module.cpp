// The module burnish._engine. python/burnish/_engine.pyi describes it.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <variant>

#include "burnish/algo/device_check.h"
#include "burnish/algo/trainers.h"
#include "burnish/core/device.h"
#include "burnish/model/pretrained.h"
#include "burnish/model/saving.h"
#include "burnish/parallel/writing.h"
#include "burnish/train/bins.h"
#include "burnish/train/inference.h"
#include "burnish/train/rehearsal.h"
#include "dataset.h"
#include "options.h"

namespace burnish {
namespace {

namespace py = pybind11;
using namespace py::literals;

using WeightSource = std::optional<std::variant<NamedTensors, std::vector<std::filesystem::path>>>;

/// With the mesh that it was loaded for.
struct PlacedModel : Model {
  Mesh mesh;

  /// The ranks that must act together on it. A rank that has it whole needs no other, except to train.
  Mesh holders() const { return mesh.partition().is_spread() ? mesh : Mesh{.sharding = mesh.sharding}; }
};

std::optional<NamedTensors> tensors_of(const WeightSource& source) {
  if (!source) return {};
  if (const auto* tensors = std::get_if<NamedTensors>(&*source)) return *tensors;
  return read_safetensors(std::get<1>(*source));
}

PlacedModel make_model(const std::string& config, const std::string& options, const WeightSource& weights,
                       const WeightSource& adapter, const std::optional<Mesh>& given) {
  const py::gil_scoped_release without_gil;
  const Mesh mesh = given.value_or(Mesh());
  auto own = parse_options<ModelOptions>(options);
  own.partition = mesh.partition();
  return {load_model(parse_config(parse_object(config)), own, tensors_of(weights), tensors_of(adapter)),
          mesh};
}

NamedTensors views_of(const PlacedModel& model, bool gradients) {
  require(!model.mesh.partition().is_spread(),
          "The model is spread over the ranks, so no rank has its tensors whole.");
  NamedTensors views;
  const Weights& weights = model.weights();
  for (const Parameter& parameter : weights.parameters()) {
    const Tensor view =
        gradients ? weights.state(parameter, &BlockBuffers::gradient) : weights.value(parameter);
    if (view.defined()) views[parameter.name] = view;
  }
  return views;
}

std::map<std::string, std::vector<int64_t>> shapes_of(const PlacedModel& model, bool only_trained) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const Parameter& parameter : model.weights().parameters()) {
    if (parameter.trainable || !only_trained) shapes[parameter.name] = parameter.shape();
  }
  return shapes;
}

Slice slice_named(const Model& model, const std::string& name) {
  const Parameter* parameter = model.weights().find(name);
  require(parameter != nullptr, "The model has no {}.", name);
  return model.weights().slice(*parameter);
}

void save_as(const PlacedModel& model, const std::filesystem::path& folder, const std::string& dtype,
             int64_t shard_bytes) {
  require_one_of("The dtype to save in", dtype, {"float32", "bfloat16", "float16"});
  const at::ScalarType type =
      dtype == "float32" ? at::kFloat : (dtype == "bfloat16" ? at::kBFloat16 : at::kHalf);
  write_together(model.holders(), folder, model_files(model, type, shard_bytes, writers_of(model.mesh)));
}

void save_adapter(const PlacedModel& model, const std::filesystem::path& folder) {
  write_together(model.holders(), folder, adapter_files(model));
}

std::vector<Tokens> generate_tokens(const PlacedModel& model, const std::vector<Tokens>& prompts,
                                    const std::string& options,
                                    const std::function<void(int64_t, Token)>& on_token) {
  std::vector<Tokens> tokens;
  for (Completion& completion :
       complete(model, prompts, parse_options<InferenceOptions>(options), on_token, model.holders())) {
    tokens.push_back(std::move(completion.tokens));
  }
  return tokens;
}

void bind_model(py::module_& module) {
  using Self = const PlacedModel&;
  py::class_<PlacedModel>(module, "Model")
      .def(py::init(&make_model), "config"_a, "options"_a, "weights"_a, "adapter"_a = py::none(),
           "mesh"_a = py::none())
      .def_property_readonly("device", [](Self model) { return model.device().str(); })
      .def_property_readonly("bf16", [](Self model) { return model.weights().dtype() == at::kBFloat16; })
      .def_property_readonly("vocab_size", [](Self model) { return model.config().vocabulary; })
      .def_property_readonly("tied", [](Self model) { return model.config().tied; })
      .def_property_readonly("is_spread", [](Self model) { return model.mesh.partition().is_spread(); })
      .def("parameters", [](Self model) { return views_of(model, /*gradients=*/false); })
      .def("gradients", [](Self model) { return views_of(model, /*gradients=*/true); })
      .def("shapes", &shapes_of, "only_trained"_a = false)
      .def(
          "gather",
          [](Self model, const std::string& name) { return model.mesh.whole(slice_named(model, name)); },
          "name"_a, WithoutGil())
      .def(
          "sample",
          [](Self model, const std::string& name, int64_t step) {
            return model.mesh.sample(slice_named(model, name), step);
          },
          "name"_a, "step"_a, WithoutGil())
      .def("save", &save_as, "folder"_a, "dtype"_a, "shard_bytes"_a, WithoutGil())
      .def("save_adapter", &save_adapter, "folder"_a, WithoutGil())
      .def(
          "logits", [](Self model, const Tokens& tokens) { return logits(model, tokens); }, "tokens"_a,
          WithoutGil())
      .def(
          "scores",
          [](Self model, const std::vector<Tokens>& texts) {
            return classify(model, texts, model.holders());
          },
          "sequences"_a, WithoutGil())
      .def("generate", &generate_tokens, "prompts"_a, "options"_a, "on_token"_a = py::none(), WithoutGil())
      .def(
          "rehearse", [](Self model) { rehearse(model); }, WithoutGil());
}

void bind_progress(py::module_& module) {
  py::class_<Progress>(module, "Progress")
      .def_readonly("step", &Progress::step)
      .def_readonly("max_steps", &Progress::max_steps)
      .def_readonly("epoch", &Progress::epoch)
      .def_readonly("epochs", &Progress::epochs)
      .def_readonly("tokens", &Progress::tokens)
      .def_readonly("logging_steps", &Progress::logging_steps)
      .def_readonly("eval_steps", &Progress::eval_steps)
      .def_readonly("save_steps", &Progress::save_steps)
      .def_readonly("learning_rate", &Progress::learning_rate)
      .def_readwrite("should_log", &Progress::should_log)
      .def_readwrite("should_evaluate", &Progress::should_evaluate)
      .def_readwrite("should_save", &Progress::should_save)
      .def_readwrite("should_epoch_stop", &Progress::should_epoch_stop)
      .def_readwrite("should_training_stop", &Progress::should_training_stop);
}

Metrics train_observed(Trainer& trainer, py::handle source, py::handle observer,
                       const std::optional<std::filesystem::path>& checkpoint) {
  constexpr std::array events{"train_begin",    "epoch_begin", "step_begin", "pre_optimizer_step",
                              "optimizer_step", "step_end",    "log",        "evaluate",
                              "save",           "epoch_end",   "fault",      "train_end"};
  PythonDataset dataset(source);
  const Observer tell = [&](Event event, Progress& progress, const Metrics& metrics) {
    const py::gil_scoped_acquire with_gil;
    // Python gets a copy, which stays safe to hold after the run has ended.
    const py::object shown = py::cast(Progress(progress));
    const py::object watched = observer(events.at(static_cast<size_t>(event)), shown, metrics);
    progress = shown.cast<Progress>();
    return watched.cast<std::optional<double>>();
  };
  return trainer.train(dataset, tell, checkpoint);
}

void save_checkpoint(Trainer& trainer, const std::filesystem::path& staging,
                     const std::filesystem::path& folder, const std::vector<std::filesystem::path>& obsolete,
                     bool only_model, bool wait) {
  trainer.save_checkpoint({{staging, folder, obsolete}, only_model, wait});
}

template <auto Method>
auto on_dataset(Trainer& trainer, py::handle source) {
  PythonDataset dataset(source);
  return (trainer.*Method)(dataset);
}

void bind_trainer(py::module_& module) {
  const auto make = [](const std::string& kind, const std::string& options, PlacedModel& model,
                       PlacedModel* reference, PlacedModel* second) {
    return make_trainer(kind, parse_object(options), {model, reference, second, model.mesh});
  };
  py::class_<Trainer>(module, "Trainer")
      .def(py::init(make), "kind"_a, "options"_a, "model"_a, "reference"_a = py::none(),
           "second"_a = py::none(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>(), py::keep_alive<1, 6>())
      .def("memory_plan", [](const Trainer& trainer) { return trainer.memory_plan().report(); })
      .def("prepare", &on_dataset<&Trainer::prepare>, "dataset"_a, WithoutGil())
      .def("evaluate", &on_dataset<&Trainer::evaluate>, "dataset"_a, WithoutGil())
      .def("train", &train_observed, "dataset"_a, "observer"_a, "checkpoint"_a = py::none(), WithoutGil())
      .def("save_checkpoint", &save_checkpoint, "staging"_a, "folder"_a, "obsolete"_a, "only_model"_a,
           "wait"_a, WithoutGil())
      .def("finish_saving", &Trainer::finish_saving, WithoutGil())
      .def("load_weights", &Trainer::load_weights, "checkpoint"_a, WithoutGil());
}

std::vector<std::tuple<std::string, double, double>> check_rows(const std::string& device) {
  std::vector<std::tuple<std::string, double, double>> rows;
  for (const ops::Comparison& row : check_device(at::Device(device)))
    rows.emplace_back(row.name, row.error, row.tolerance);
  return rows;
}

}  // namespace

void bind_operators(pybind11::module_& module);  // In operators.cpp.
void bind_ranks(pybind11::module_& module);      // In ranks.cpp.

PYBIND11_MODULE(_engine, module) {
  // It loads the device back ends, and the Python types that tensors become.
  py::module_::import("torch");
  py::register_exception<Error>(module, "Error", PyExc_ValueError);
  module.def("best_device", [] { return best_device().str(); });
  module.def("default_options", [](const std::string& kind) { return default_options(kind).dump(); });
  module.def(
      "check_options",
      [](const std::string& kind, const std::string& json, int64_t replicas) {
        check_options(kind, parse_object(json), replicas);
      },
      "trainer"_a, "options"_a, "replicas"_a = 1);
  module.def("check_config", [](const std::string& config) { parse_config(parse_object(config)); });
  module.def("best_fit_bins", &best_fit_bins, "lengths"_a, "capacity"_a, WithoutGil());
  module.def(
      "verify_checkpoint", [](const std::filesystem::path& folder) { verify_checkpoint(folder); }, "folder"_a,
      WithoutGil());
  module.def("check_device", &check_rows, "device"_a, WithoutGil());
  bind_ranks(module);
  bind_model(module);
  bind_progress(module);
  bind_trainer(module);
  bind_operators(module);
}

}  // namespace burnish
