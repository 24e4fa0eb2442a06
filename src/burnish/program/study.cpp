#include "burnish/program/study.h"

#include "burnish/program/checker.h"
#include "burnish/program/schedules.h"

namespace burnish {
namespace {

Json describe(const Slot& slot) {
  constexpr std::array kinds{"forward", "input_gradient", "weight_gradient", "backward"};
  return {{"kind", kinds.at(static_cast<size_t>(slot.work))},
          {"stage", slot.stage},
          {"micro_batch", slot.micro_batch},
          {"paired", slot.is_paired},
          {"start", slot.start},
          {"end", slot.end}};
}

/// Of a model with a layer for each stage.
std::vector<Peaks> prove(const Timetable& timetable, bool offloads) {
  const int64_t layers = timetable.stages.count();
  PipelinePass pass{cut_stages(timetable.stages, layers, 0), {}, /*learns=*/true, offloads};
  for (int64_t index = 0; index < timetable.micro_batches; ++index)
    pass.routes.push_back({index, layers + 2});
  return check_programs(pipeline_programs(timetable, pass), pass);
}

}  // namespace

void CostModel::visit(OptionVisitor& visit) {
  visit("forward_cost", forward_cost);
  visit("input_gradient_cost", input_gradient_cost);
  visit("weight_gradient_cost", weight_gradient_cost);
  visit("transfer_cost", transfer_cost);
  visit("layers", layers);
  visit("head_cost", head_cost);
}

void CostModel::check() const {
  require_between("forward_cost", forward_cost, 1e-6, 1e6);
  require_between("input_gradient_cost", input_gradient_cost, 1e-6, 1e6);
  require_between("weight_gradient_cost", weight_gradient_cost, 1e-6, 1e6);
  require_between("transfer_cost", transfer_cost, 0, 1e6);
  require_between("layers", static_cast<double>(layers), 0, 1e4);
  require_between("head_cost", head_cost, 0, 1e4);
}

std::vector<StageCost> CostModel::of(const Stages& stages) const {
  std::vector<StageCost> costs =
      layers == 0 ? even_costs(stages)
                  : estimate_costs(cut_stages(stages, layers, head_cost), head_cost, /*learns=*/true);
  const double unit =
      layers == 0 ? 1 : (static_cast<double>(layers) + head_cost) / static_cast<double>(stages.ranks);
  for (StageCost& cost : costs) {
    cost = {cost.forward * forward_cost / unit, cost.input_gradient * input_gradient_cost / unit,
            cost.weight_gradient * weight_gradient_cost / unit};
  }
  return costs;
}

std::string choose_schedule(const PipelineOptions& options, const CostModel& costs, double most_activations) {
  costs.check();
  std::string best = "interleaved";  // Whose refusal explains a virtual_pp_degree that nothing can use.
  std::optional<std::pair<double, double>> best_score;
  // Of two that are as fast, the earlier needs fewer transfers or less memory.
  for (const char* name : {"1f1b", "zero_bubble", "interleaved", "zbv", "dualpipev", "gpipe"}) {
    PipelineOptions candidate = options;
    candidate.pipeline_schedule = name;
    const Stages stages = candidate.stages();
    if (options.virtual_pp_degree > 1 && stages.chunks != options.virtual_pp_degree) continue;
    if (costs.layers > 0 && stages.count() > costs.layers) continue;
    candidate.check();
    Timetable timetable = training_timetable(candidate, options.micro_batches);
    const Simulation simulation = simulate(timetable, costs.of(stages), costs.transfer_cost);
    // A batch that is cut finer has smaller micro-batches.
    const double size =
        static_cast<double>(options.micro_batches) / static_cast<double>(timetable.micro_batches);
    const std::pair score{std::max(size * simulation.most_activations(), most_activations),
                          size * simulation.step_time};
    if (best_score && score >= *best_score) continue;
    best = name;
    best_score = score;
  }
  return best;
}

Json describe_schedule(const PipelineOptions& options, const CostModel& costs) {
  options.check();
  costs.check();
  Timetable timetable = training_timetable(options, options.micro_batches);
  const Simulation simulation = simulate(timetable, costs.of(timetable.stages), costs.transfer_cost);
  int64_t waiting = 0;
  for (const Peaks& peaks : prove(timetable, options.enable_offload_queue))
    waiting = std::max(waiting, peaks.waiting_cargo);
  Json actions = Json::array();
  for (const std::vector<Slot>& slots : timetable.ranks) {
    Json& own = actions.emplace_back(Json::array());
    for (const Slot& slot : slots) own.push_back(describe(slot));
  }
  return {{"schedule", options.schedule()},
          {"pipeline_parallel_degree", timetable.stages.ranks},
          {"virtual_pp_degree", timetable.stages.chunks},
          {"micro_batches", timetable.micro_batches},
          {"step_time", simulation.step_time},
          {"idle_share", simulation.idle_share},
          {"peak_activations", simulation.most_activations()},
          {"peak_activations_by_rank", simulation.peak_activations},
          {"peak_waiting_transfers", waiting},
          {"actions", actions}};
}

}  // namespace burnish
