#pragma once

#include "burnish/parallel/mesh.h"
#include "burnish/program/program.h"
#include "burnish/program/timetable.h"

// The programs that this rank of a mesh runs for a model. A pipeline's are proved for all its ranks first.

namespace burnish {

/// Takes each route forward and, if it `learns`, back. A pipeline needs at least its least micro-batches.
Program compose_pass(const Model& model, const Mesh& mesh, const std::vector<Route>& routes, bool learns);

/// A pipeline's `steps` decode steps for each of `groups`. Step s of group g is micro-batch s * groups + g.
Program compose_decoding(const Model& model, const Mesh& mesh, int64_t groups, int64_t steps);

/// The same with the gathers and reductions that the mesh calls for.
Program with_sharding(const Program& program, const Model& model, const Mesh& mesh);

/// How many micro-batches' records, through the whole model, equal the most that a rank holds while it
/// learns.
double live_micro_batches(const Mesh& mesh, int64_t micro_batches);

}  // namespace burnish
