#include "burnish/program/schedule_search.h"

#include <numeric>

#include "burnish/program/checker.h"
#include "burnish/program/schedules.h"

namespace burnish {
namespace {

Json describe(const StageAction& action) {
  constexpr std::array names{"forward", "input_gradient", "weight_gradient", "backward"};
  return {{"kind", names.at(static_cast<size_t>(action.computation))},
          {"stage", action.stage},
          {"micro_batch", action.micro_batch},
          {"paired", action.is_paired},
          {"start", action.start},
          {"end", action.end}};
}

/// Verifies the schedule for a model with one layer in each stage.
std::vector<PeakUsage> verify(const PipelineSchedule& schedule, bool offloads) {
  const int64_t layers = schedule.stages.count();
  PipelinePass pass{assign_stages(schedule.stages, layers, 0), {}, /*is_training=*/true, offloads};
  for (int64_t index = 0; index < schedule.micro_batches; ++index) pass.plans.push_back({index, layers + 2});
  return check_programs(pipeline_programs(schedule, pass), pass);
}

constexpr int64_t kinds = 3;

/// The index of an action's cost in a `StageCost`.
int64_t kind_of(ActionType type) {
  if (type == ActionType::forward || type == ActionType::readout) return 0;
  return type == ActionType::weight_gradient ? 2 : 1;
}

int64_t stage_of(const Model& model, int64_t block) {
  const std::vector<Range>& stages = model.stages();
  return std::find_if(stages.begin(), stages.end(), [&](Range stage) { return block < stage.end; }) -
         stages.begin();
}

}  // namespace

void CostModel::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, forward_cost, input_gradient_cost, weight_gradient_cost, transfer_cost, layers,
                head_cost);
}

void CostModel::check() const {
  require_between("forward_cost", forward_cost, 1e-6, 1e6);
  require_between("input_gradient_cost", input_gradient_cost, 1e-6, 1e6);
  require_between("weight_gradient_cost", weight_gradient_cost, 1e-6, 1e6);
  require_between("transfer_cost", transfer_cost, 0, 1e6);
  require_between("layers", static_cast<double>(layers), 0, 1e4);
  require_between("head_cost", head_cost, 0, 1e4);
}

std::vector<StageCost> CostModel::of(const StageLayout& stages) const {
  std::vector<StageCost> costs =
      layers == 0 ? even_costs(stages)
                  : estimate_costs(assign_stages(stages, layers, head_cost), head_cost, /*is_training=*/true);
  const double unit =
      layers == 0 ? 1 : (static_cast<double>(layers) + head_cost) / static_cast<double>(stages.ranks);
  for (StageCost& cost : costs) {
    cost = {cost.forward * forward_cost / unit, cost.input_gradient * input_gradient_cost / unit,
            cost.weight_gradient * weight_gradient_cost / unit};
  }
  return costs;
}

std::string choose_schedule(const PipelineOptions& options, const CostModel& costs, double max_activations) {
  costs.check();
  std::string best =
      "interleaved";  // If no schedule can use virtual_pp_degree, this one's error explains why.
  std::optional<std::pair<double, double>> best_score;
  // Ties go to the earlier one, which needs fewer transfers or less memory.
  for (const char* name : {"1f1b", "zero_bubble", "interleaved", "zbv", "dualpipev", "gpipe"}) {
    PipelineOptions candidate = options;
    candidate.pipeline_schedule = name;
    const StageLayout stages = candidate.stages();
    if (options.virtual_pp_degree > 1 && stages.chunks != options.virtual_pp_degree) continue;
    if (costs.layers > 0 && stages.count() > costs.layers) continue;
    candidate.check();
    PipelineSchedule schedule = training_schedule(candidate, options.micro_batches);
    const Simulation simulation = simulate(schedule, costs.of(stages), costs.transfer_cost);
    // A schedule that needs more micro-batches gets smaller ones.
    const double size =
        static_cast<double>(options.micro_batches) / static_cast<double>(schedule.micro_batches);
    const std::pair score{std::max(size * simulation.max_activations(), max_activations),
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
  PipelineSchedule schedule = training_schedule(options, options.micro_batches);
  const Simulation simulation = simulate(schedule, costs.of(schedule.stages), costs.transfer_cost);
  int64_t waiting = 0;
  for (const PeakUsage& peaks : verify(schedule, options.enable_offload_queue))
    waiting = std::max(waiting, peaks.waiting_payload);
  Json by_rank = Json::array();
  for (const std::vector<StageAction>& actions : schedule.ranks) {
    Json& described = by_rank.emplace_back(Json::array());
    for (const StageAction& action : actions) described.push_back(describe(action));
  }
  return {{"schedule", options.schedule()},
          {"pipeline_parallel_degree", schedule.stages.ranks},
          {"virtual_pp_degree", schedule.stages.chunks},
          {"micro_batches", schedule.micro_batches},
          {"step_time", simulation.step_time},
          {"idle_share", simulation.idle_share},
          {"peak_activations", simulation.max_activations()},
          {"peak_activations_by_rank", simulation.peak_activations},
          {"peak_waiting_transfers", waiting},
          {"actions", by_rank}};
}

Metrics pipeline_metrics(const Model& model, const Mesh& mesh, const std::vector<Timing>& timings,
                         int64_t micro_batches) {
  constexpr std::string_view operation = "sharing timings";
  std::vector<double> seconds(model.stages().size() * kinds);
  double end = 0;
  for (const Timing& timing : timings) {
    if (timing.action.micro_batch >= micro_batches) continue;
    seconds[stage_of(model, timing.action.blocks.first) * kinds + kind_of(timing.action.type)] +=
        timing.end - timing.start;
    end = timing.end;
  }
  seconds = mesh.pipeline.reduce(seconds, operation, Reduction::sum);
  end = mesh.pipeline.reduce<double>({end}, operation, Reduction::max).front();

  std::vector<StageCost> costs;
  const auto count = static_cast<double>(micro_batches);
  for (size_t first = 0; first < seconds.size(); first += kinds) {
    costs.push_back({seconds[first] / count, seconds[first + 1] / count, seconds[first + 2] / count});
  }
  PipelineSchedule schedule = training_schedule(mesh.pipeline_options, micro_batches);
  const Simulation simulation = simulate(schedule, costs);
  const double busy = std::accumulate(seconds.begin(), seconds.end(), 0.0);
  return {{"pipeline/idle_share", 1 - busy / (end * static_cast<double>(mesh.pipeline.size()))},
          {"pipeline/simulated_idle_share", simulation.idle_share},
          {"pipeline/peak_activations", simulation.max_activations()},
          {"pipeline/micro_batches", count}};
}

}  // namespace burnish
