// The ranks of a launch, for the module burnish._engine.

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "burnish/parallel/world.h"

namespace burnish {

void bind_ranks(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace py::literals;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<World>(module, "World")
      .def(py::init())
      .def(py::init([](const std::string& group, const std::string& meetings, int64_t ranks_on_machine,
                       double timeout) {
             return World({group, meetings, ranks_on_machine, timeout});
           }),
           "group"_a, "meetings"_a, "ranks_on_machine"_a, "timeout"_a)
      .def_property_readonly("rank", &World::rank)
      .def_property_readonly("size", &World::size)
      .def_property_readonly("has_failed", &World::has_failed)
      .def("together", &World::together, "operation"_a, "work"_a, WithoutGil())
      .def("leave", &World::leave, "cause"_a, WithoutGil())
      .def(
          "require_same",
          [](const World& world, const std::string& values) { world.require_same(parse_json(values)); },
          "values"_a, WithoutGil())
      .def(
          "gather",
          [](const World& world, const std::string& own, std::string_view operation) {
            return world.all().gather(own, operation);
          },
          "own"_a, "operation"_a, WithoutGil());
}

}  // namespace burnish
