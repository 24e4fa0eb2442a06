#pragma once

// The parts of burnish._engine, each in a file of its name.

#include <pybind11/pybind11.h>

#include "burnish/parallel/mesh.h"

namespace burnish {

/// A model and the mesh that it was loaded for.
struct MeshModel : Model {
  Mesh mesh;

  /// The ranks that must make calls on it together. A rank that has the whole model needs the others only to
  /// train.
  Mesh owning_ranks() const {
    return mesh.partition().is_distributed() ? mesh : Mesh{.sharding = mesh.sharding};
  }
};

ModelOptions model_options(const std::string& json, const Mesh& mesh);

/// Also adds the general path's methods to the class of models.
void bind_general(pybind11::module_& module, pybind11::class_<MeshModel>& model);
void bind_model(pybind11::module_& module);
void bind_operators(pybind11::module_& module);
void bind_ranks(pybind11::module_& module);
void bind_trainer(pybind11::module_& module);

}  // namespace burnish
