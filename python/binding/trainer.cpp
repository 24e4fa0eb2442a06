#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings.h"
#include "burnish/algo/trainers.h"
#include "custom.h"
#include "dataset.h"
#include "options.h"

namespace burnish {
namespace {

namespace py = pybind11;
using namespace py::literals;

/// Keeps what the trainer was made from, so that its algorithm can be made again with other options.
struct BoundTrainer : Trainer {
  std::string kind;
  Models models;
};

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

Metrics train_observed(BoundTrainer& trainer, py::handle dataset, py::handle rewards, py::handle observer,
                       const std::optional<std::filesystem::path>& checkpoint) {
  constexpr std::array events{"train_begin",    "epoch_begin", "step_begin", "pre_optimizer_step",
                              "optimizer_step", "step_end",    "log",        "evaluate",
                              "save",           "epoch_end",   "fault",      "train_end"};
  PythonTask task(dataset, rewards, trainer.models.policy.device());
  const Observer notify = [&](Event event, Progress& progress, const Metrics& metrics) {
    const py::gil_scoped_acquire with_gil;
    // Python gets a copy, which stays safe to hold after the run has ended.
    const py::object shown = py::cast(Progress(progress));
    const py::object plateau_metric = observer(events.at(static_cast<size_t>(event)), shown, metrics);
    progress = shown.cast<Progress>();
    return plateau_metric.cast<std::optional<double>>();
  };
  return trainer.train(task.task(), notify, checkpoint);
}

void save_checkpoint(BoundTrainer& trainer, const std::filesystem::path& staging,
                     const std::filesystem::path& folder, const std::vector<std::filesystem::path>& obsolete,
                     bool only_model, bool wait) {
  trainer.save_checkpoint({{staging, folder, obsolete}, only_model, wait});
}

void prepare(BoundTrainer& trainer, py::handle object) {
  PythonDataset dataset(object);
  trainer.prepare(dataset);
}

Metrics evaluate(BoundTrainer& trainer, py::handle dataset, py::handle rewards) {
  return trainer.evaluate(PythonTask(dataset, rewards, trainer.models.policy.device()).task());
}

Metrics batch_loss(BoundTrainer& trainer, py::handle object, std::optional<double> gradient_scale,
                   RandomKey dropout_key) {
  PythonDataset batch(object);
  return trainer.batch_loss(batch, gradient_scale, dropout_key);
}

void bind_state(py::module_& module) {
  py::class_<TrainingState, std::shared_ptr<TrainingState>>(module, "TrainingState")
      .def(py::init())
      .def_property_readonly("has_trained", &TrainingState::has_trained)
      .def_property_readonly("has_reference",
                             [](const TrainingState& state) { return state.reference.has_value(); })
      .def(
          "set_reference",
          [](TrainingState& state, const MeshModel& start, const MeshModel& policy) {
            state.set_reference(static_cast<const Model&>(start), policy);
          },
          "start"_a, "policy"_a)
      .def("reference",
           [](const TrainingState& state) {
             return MeshModel{state.reference.value(), {}};
           })
      .def(
          "set_frozen",
          [](TrainingState& state, const std::string& role, std::set<std::string> names) {
            state.optimizers[role].set_frozen(std::move(names));
          },
          "role"_a, "names"_a)
      .def(
          "set_custom_update",
          [](TrainingState& state, std::function<void()> update) {
            state.optimizers["policy"].set_custom_update(std::move(update));
          },
          "update"_a)
      .def(
          "transfer_optimizer",
          [](TrainingState& state, const MeshModel& earlier, const MeshModel& policy) {
            state.optimizers["policy"].transfer(earlier, policy, policy.owning_ranks());
          },
          "earlier"_a, "policy"_a, WithoutGil());
}

}  // namespace

void bind_trainer(py::module_& module) {
  bind_progress(module);
  bind_state(module);
  const auto make = [](const std::string& kind, const std::string& options, MeshModel& model,
                       MeshModel* reference, MeshModel* critic, MeshModel* reward_model,
                       std::shared_ptr<TrainingState> state, const std::vector<const MeshModel*>& teachers,
                       py::handle policy_loss, py::handle advantages) {
    // Planning memory runs collectives, and Gloo's threads may need the GIL to free earlier ones.
    const py::gil_scoped_release without_gil;
    Models models{model, reference, critic, reward_model, model.mesh};
    if (state) models.state = std::move(state);
    models.teachers.assign(teachers.begin(), teachers.end());
    models.policy_loss = python_policy_loss(policy_loss);
    models.advantages = python_advantages(advantages);
    return BoundTrainer{make_trainer(kind, parse_object(options), models), kind, models};
  };
  const auto set_options = [](BoundTrainer& trainer, const std::string& options) {
    trainer.set_algorithm(checked_algorithm(trainer.kind, parse_object(options), trainer.models));
  };
  py::class_<BoundTrainer>(module, "Trainer")
      .def(py::init(make), "kind"_a, "options"_a, "model"_a, "reference"_a = py::none(),
           "critic"_a = py::none(), "reward_model"_a = py::none(), "state"_a = py::none(),
           "teachers"_a = py::tuple(), "policy_loss"_a = py::none(), "advantages"_a = py::none(),
           py::keep_alive<1, 4>(), py::keep_alive<1, 5>(), py::keep_alive<1, 6>(), py::keep_alive<1, 7>(),
           py::keep_alive<1, 9>(), py::keep_alive<1, 10>(), py::keep_alive<1, 11>())
      .def("set_options", set_options, "options"_a, WithoutGil())
      .def("memory_plan", [](const BoundTrainer& trainer) { return trainer.memory_plan().report(); })
      .def("prepare", &prepare, "dataset"_a, WithoutGil())
      .def("evaluate", &evaluate, "dataset"_a, "rewards"_a = py::none(), WithoutGil())
      .def("train", &train_observed, "dataset"_a, "rewards"_a, "observer"_a, "checkpoint"_a = py::none(),
           WithoutGil())
      .def("save_checkpoint", &save_checkpoint, "staging"_a, "folder"_a, "obsolete"_a, "only_model"_a,
           "wait"_a, WithoutGil())
      .def("set_custom_loss", &Trainer::set_custom_loss, "loss"_a)
      .def("batch_loss", &batch_loss, "batch"_a, "gradient_scale"_a, "dropout_key"_a, WithoutGil())
      .def("finish_saving", &Trainer::finish_saving, WithoutGil())
      .def("load_weights", &Trainer::load_weights, "checkpoint"_a, WithoutGil());
}

}  // namespace burnish
