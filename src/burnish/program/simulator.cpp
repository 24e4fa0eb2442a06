#include "burnish/program/simulator.h"

#include <span>

#include "burnish/core/error.h"

namespace burnish {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();

/// When each stage's results are ready.
class Results {
 public:
  Results(const PipelineSchedule& schedule, double transfer)
      : schedule_(schedule),
        transfer_(transfer),
        outputs_(schedule.stages.count(), std::vector(schedule.micro_batches, never)),
        gradients_(outputs_) {}

  double input_ready(const StageAction& action) const {
    const StageLayout& stages = schedule_.stages;
    const int64_t last = stages.count() - 1;
    const auto from = [&](const Times& times, int64_t stage, int64_t micro_batch) {
      return times[stage][micro_batch] +
             (stages.rank_of(stage) == stages.rank_of(action.stage) ? 0 : transfer_);
    };
    const int64_t local = action.micro_batch;
    if (action.computation == Computation::weight_gradient) return gradients_[action.stage][local];
    if (action.computation != Computation::forward) {
      return action.stage == last ? outputs_[last][local] : from(gradients_, action.stage + 1, local);
    }
    if (action.stage > 0) return from(outputs_, action.stage - 1, local);
    const int64_t feedback = schedule_.feedback;
    return feedback > 0 && local >= feedback ? from(outputs_, last, local - feedback) : 0;
  }

  void record(const StageAction& action, double time) {
    if (action.computation == Computation::weight_gradient) return;
    (action.computation == Computation::forward ? outputs_ : gradients_)[action.stage][action.micro_batch] =
        time;
  }

 private:
  using Times = std::vector<std::vector<double>>;

  const PipelineSchedule& schedule_;
  double transfer_;
  Times outputs_;
  Times gradients_;
};

/// Times a rank's actions from `next` on, as far as their inputs are known, and returns where it stopped.
size_t time_actions(std::vector<StageAction>& actions, size_t next, Results& results,
                    const std::vector<StageCost>& costs) {
  while (next < actions.size()) {
    const auto unit = std::span(actions).subspan(next, actions[next].is_paired ? 2 : 1);
    double time = next == 0 ? 0 : actions[next - 1].end;
    for (const StageAction& action : unit) time = std::max(time, results.input_ready(action));
    if (time == never) break;
    for (StageAction& action : unit) {
      action.start = time;
      action.end = time += costs[action.stage].of(action.computation);
    }
    for (const StageAction& action : unit) results.record(action, time);
    next += unit.size();
  }
  return next;
}

Simulation summarise(const PipelineSchedule& schedule) {
  Simulation simulation;
  double busy = 0;
  for (const std::vector<StageAction>& actions : schedule.ranks) {
    int64_t live = 0;
    int64_t peak = 0;
    for (const StageAction& action : actions) {
      busy += action.end - action.start;
      simulation.step_time = std::max(simulation.step_time, action.end);
      if (action.computation == Computation::forward) peak = std::max(peak, ++live);
      if (action.computation == Computation::weight_gradient || action.computation == Computation::backward)
        --live;
    }
    simulation.peak_activations.push_back(static_cast<double>(peak) /
                                          static_cast<double>(schedule.stages.chunks));
  }
  const double all = simulation.step_time * static_cast<double>(schedule.stages.ranks);
  simulation.idle_share = all > 0 ? std::max(1 - busy / all, 0.0) : 0;
  return simulation;
}

}  // namespace

double StageCost::of(Computation computation) const {
  if (computation == Computation::forward) return forward;
  return (computation == Computation::weight_gradient ? 0 : input_gradient) +
         (computation == Computation::input_gradient ? 0 : weight_gradient);
}

std::vector<StageCost> even_costs(const StageLayout& stages) {
  const double cost = 1 / static_cast<double>(stages.chunks);
  return std::vector(stages.count(), StageCost{cost, cost, cost});
}

std::vector<StageCost> estimate_costs(const std::vector<Range>& stages, double head_cost, bool is_training) {
  // Every cost is positive, so that a result always comes later than its input.
  constexpr double least = 0.01;
  std::vector<StageCost> costs;
  for (const Range stage : stages) {
    const int64_t layers = std::min(stage.end, stages.back().end - 1) - std::max<int64_t>(stage.first, 1);
    const double cost = static_cast<double>(layers) + least;
    costs.push_back({cost, cost, cost});
  }
  costs.back().forward += (is_training ? 3 : 1) * head_cost;
  return costs;
}

double Simulation::max_activations() const {
  return *std::max_element(peak_activations.begin(), peak_activations.end());
}

Simulation simulate(PipelineSchedule& schedule, const std::vector<StageCost>& costs, double transfer) {
  Results results(schedule, transfer);
  std::vector<size_t> next(schedule.ranks.size());
  for (bool has_progressed = true; std::exchange(has_progressed, false);) {
    for (size_t rank = 0; rank < next.size(); ++rank) {
      const size_t before =
          std::exchange(next[rank], time_actions(schedule.ranks[rank], next[rank], results, costs));
      has_progressed |= next[rank] != before;
    }
  }
  for (size_t rank = 0; rank < next.size(); ++rank) {
    require(next[rank] == schedule.ranks[rank].size(),
            "The pipeline's schedule deadlocks: rank {} waits for ever at its slot {}.", rank, next[rank]);
  }
  return summarise(schedule);
}

}  // namespace burnish
