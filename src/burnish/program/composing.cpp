#include "burnish/program/composing.h"

#include "burnish/program/checker.h"
#include "burnish/program/schedules.h"
#include "burnish/program/sharding.h"

namespace burnish {
namespace {

Program own_program(const Model& model, const Mesh& mesh, Timetable timetable, std::vector<Route> routes,
                    bool learns) {
  simulate(timetable, estimate_costs(model.stages(), model.head_cost(), learns));
  const PipelinePass pass{model.stages(), std::move(routes), learns,
                          learns && mesh.pipelining.enable_offload_queue};
  std::vector<Program> programs = pipeline_programs(timetable, pass);
  check_programs(programs, pass, timetable.feedback);
  return std::move(programs[mesh.pipeline.rank()]);
}

}  // namespace

Program compose_pass(const Model& model, const Mesh& mesh, const std::vector<Route>& routes, bool learns) {
  if (mesh.is_pipeline()) {
    const Stages stages = mesh.pipelining.stages();
    const int64_t count = std::ssize(routes);
    return own_program(
        model, mesh,
        learns ? training_timetable(mesh.pipelining, count) : forward_timetable(stages, count, stages.ranks),
        routes, learns);
  }
  Program program;
  for (const Route& route : routes)
    append(program, learns ? training_program(route) : scoring_program(route));
  return program;
}

Program compose_decoding(const Model& model, const Mesh& mesh, int64_t groups, int64_t steps) {
  Timetable timetable = forward_timetable(mesh.pipelining.stages(), groups * steps, groups);
  timetable.feedback = groups;
  std::vector<Route> routes(groups * steps);
  for (int64_t index = 0; index < std::ssize(routes); ++index) routes[index] = {index, model.block_count()};
  return own_program(model, mesh, std::move(timetable), std::move(routes), /*learns=*/false);
}

Program with_sharding(const Program& program, const Model& model, const Mesh& mesh) {
  const bool gathers = mesh.partition().gathers();
  if (!gathers && mesh.replicas.size() == 1) return program;
  return with_sharding(program, {.has_tied_head = model.has_tied_head(),
                                 .gathers = gathers,
                                 .keeps_weights = !mesh.sharding.reshard_after_forward,
                                 .keeps_gradients = mesh.sharding.no_sync || !gathers});
}

double live_micro_batches(const Mesh& mesh, int64_t micro_batches) {
  if (!mesh.is_pipeline()) return 1;
  Timetable timetable = training_timetable(mesh.pipelining, micro_batches);
  const double peak = simulate(timetable, even_costs(timetable.stages)).most_activations();
  // A record that waits for its weight gradient also holds gradients, of about its own size.
  return peak * (mesh.pipelining.splits_backward() ? 2 : 1) / static_cast<double>(mesh.pipeline.size());
}

}  // namespace burnish
