// Binds the world, the mesh and the pipeline schedules.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings.h"
#include "burnish/program/schedule_search.h"
#include "burnish/program/schedules.h"
#include "burnish/train/memory_plan.h"
#include "options.h"

namespace burnish {
namespace {

namespace py = pybind11;
using namespace py::literals;

Mesh make_mesh(const World& world, const std::map<std::string, std::string>& groups,
               const std::string& options) {
  const auto group = [&](const char* role) {
    return groups.at(role).empty() ? Group() : world.group(groups.at(role));
  };
  Mesh mesh{world,
            group("shard"),
            group("replicate"),
            group("data_parallel"),
            group("pipeline"),
            group("embedding"),
            parse_options<ShardingOptions>(options),
            parse_options<PipelineOptions>(options)};
  mesh.pipeline_options.check();
  return mesh;
}

void bind_mesh(py::module_& module) {
  py::class_<Mesh>(module, "Mesh")
      .def(py::init(&make_mesh), "world"_a, "groups"_a, "options"_a)
      .def_property_readonly("replicas", [](const Mesh& mesh) { return mesh.data_parallel.size(); })
      .def_property_readonly("schedule", [](const Mesh& mesh) { return mesh.pipeline_options.schedule(); })
      .def_property_readonly("min_micro_batches",
                             [](const Mesh& mesh) { return mesh.pipeline_options.min_micro_batches(); })
      .def_property_readonly("can_overlap",
                             [](const Mesh& mesh) { return can_overlap(mesh.pipeline_options); })
      .def(
          "choose_schedule",
          [](const Mesh& mesh, const std::string& config, const std::string& options) {
            return choose_schedule(mesh, parse_config(parse_object(config)),
                                   parse_options<ModelOptions>(options),
                                   parse_options<MemoryOptions>(options));
          },
          "config"_a, "options"_a, WithoutGil());
  module.def("check_pipeline", [](const std::string& config, const std::string& options) {
    const auto pipeline_options = parse_options<PipelineOptions>(options);
    pipeline_options.check();
    if (pipeline_options.pipeline_parallel_degree > 1)
      assign_stages(pipeline_options.stages(), std::ssize(parse_config(parse_object(config)).layers), 0);
  });
  module.def("describe_schedule", [](const std::string& options) {
    return describe_schedule(parse_options<PipelineOptions>(options), parse_options<CostModel>(options))
        .dump();
  });
  module.def("choose_schedule", [](const std::string& options, double max_activations) {
    return choose_schedule(parse_options<PipelineOptions>(options), parse_options<CostModel>(options),
                           max_activations);
  });
}

void bind_world(py::module_& module) {
  py::class_<World>(module, "World")
      .def(py::init())
      .def(py::init([](const std::string& group, const std::string& control_group, int64_t ranks_on_machine,
                       double timeout) {
             return World({group, control_group, ranks_on_machine, timeout});
           }),
           "group"_a, "control_group"_a, "ranks_on_machine"_a, "timeout"_a)
      .def_property_readonly("rank", &World::rank)
      .def_property_readonly("size", &World::size)
      .def_property_readonly("has_failed", &World::has_failed)
      .def("run_synchronized", &World::run_synchronized, "operation"_a, "work"_a, WithoutGil())
      .def("report_failure", &World::report_failure, "cause"_a, WithoutGil())
      .def(
          "require_same",
          [](const World& world, const std::string& values) { world.require_same(parse_json(values)); },
          "values"_a, WithoutGil())
      .def(
          "gather",
          [](const World& world, const std::string& local, std::string_view operation) {
            return world.all().gather(local, operation);
          },
          "local"_a, "operation"_a, WithoutGil())
      .def(
          "broadcast",
          [](const World& world, const Tensor& values, std::string_view operation) {
            world.all().broadcast(values, 0, operation).wait();
          },
          "values"_a, "operation"_a, WithoutGil());
}

}  // namespace

void bind_ranks(py::module_& module) {
  bind_world(module);
  bind_mesh(module);
}

}  // namespace burnish
