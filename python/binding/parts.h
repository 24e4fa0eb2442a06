#pragma once

// The parts of burnish._engine, each in a file of its name.

#include <pybind11/pybind11.h>

#include "burnish/parallel/mesh.h"

namespace burnish {

/// With the mesh that it was loaded for.
struct PlacedModel : Model {
  Mesh mesh;

  /// The ranks that must act together on it. A rank that has it whole needs no other, except to train.
  Mesh holders() const { return mesh.partition().is_spread() ? mesh : Mesh{.sharding = mesh.sharding}; }
};

void bind_model(pybind11::module_& module);
void bind_operators(pybind11::module_& module);
void bind_ranks(pybind11::module_& module);
void bind_trainer(pybind11::module_& module);

}  // namespace burnish
