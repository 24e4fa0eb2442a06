#include "burnish/program/timetable.h"

#include <span>

#include "burnish/core/error.h"

namespace burnish {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();

/// When each stage's results are ready.
class Results {
 public:
  Results(const Timetable& timetable, double transfer)
      : timetable_(timetable),
        transfer_(transfer),
        outputs_(timetable.stages.count(), std::vector(timetable.micro_batches, never)),
        gradients_(outputs_) {}

  double input_ready(const Slot& slot) const {
    const Stages& stages = timetable_.stages;
    const int64_t last = stages.count() - 1;
    const auto from = [&](const Times& times, int64_t stage, int64_t micro_batch) {
      return times[stage][micro_batch] +
             (stages.rank_of(stage) == stages.rank_of(slot.stage) ? 0 : transfer_);
    };
    const int64_t own = slot.micro_batch;
    if (slot.work == Work::weight_gradient) return gradients_[slot.stage][own];
    if (slot.work != Work::forward) {
      return slot.stage == last ? outputs_[last][own] : from(gradients_, slot.stage + 1, own);
    }
    if (slot.stage > 0) return from(outputs_, slot.stage - 1, own);
    const int64_t feedback = timetable_.feedback;
    return feedback > 0 && own >= feedback ? from(outputs_, last, own - feedback) : 0;
  }

  void record(const Slot& slot, double time) {
    if (slot.work == Work::weight_gradient) return;
    (slot.work == Work::forward ? outputs_ : gradients_)[slot.stage][slot.micro_batch] = time;
  }

 private:
  using Times = std::vector<std::vector<double>>;

  const Timetable& timetable_;
  double transfer_;
  Times outputs_;
  Times gradients_;
};

/// Times a rank's slots from `next` on, as far as their inputs are known, and returns where it stopped.
size_t time_slots(std::vector<Slot>& slots, size_t next, Results& results,
                  const std::vector<StageCost>& costs) {
  while (next < slots.size()) {
    const auto unit = std::span(slots).subspan(next, slots[next].is_paired ? 2 : 1);
    double time = next == 0 ? 0 : slots[next - 1].end;
    for (const Slot& slot : unit) time = std::max(time, results.input_ready(slot));
    if (time == never) break;
    for (Slot& slot : unit) {
      slot.start = time;
      slot.end = time += costs[slot.stage].of(slot.work);
    }
    for (const Slot& slot : unit) results.record(slot, time);
    next += unit.size();
  }
  return next;
}

Simulation summarise(const Timetable& timetable) {
  Simulation simulation;
  double busy = 0;
  for (const std::vector<Slot>& slots : timetable.ranks) {
    int64_t live = 0;
    int64_t peak = 0;
    for (const Slot& slot : slots) {
      busy += slot.end - slot.start;
      simulation.step_time = std::max(simulation.step_time, slot.end);
      if (slot.work == Work::forward) peak = std::max(peak, ++live);
      if (slot.work == Work::weight_gradient || slot.work == Work::backward) --live;
    }
    simulation.peak_activations.push_back(static_cast<double>(peak) /
                                          static_cast<double>(timetable.stages.chunks));
  }
  const double all = simulation.step_time * static_cast<double>(timetable.stages.ranks);
  simulation.idle_share = all > 0 ? std::max(1 - busy / all, 0.0) : 0;
  return simulation;
}

}  // namespace

double StageCost::of(Work work) const {
  if (work == Work::forward) return forward;
  return (work == Work::weight_gradient ? 0 : input_gradient) +
         (work == Work::input_gradient ? 0 : weight_gradient);
}

std::vector<StageCost> even_costs(const Stages& stages) {
  const double cost = 1 / static_cast<double>(stages.chunks);
  return std::vector(stages.count(), StageCost{cost, cost, cost});
}

std::vector<StageCost> estimate_costs(const std::vector<Range>& stages, double head_cost, bool learns) {
  // No work is free, so that its result is always later than its input.
  constexpr double least = 0.01;
  std::vector<StageCost> costs;
  for (const Range stage : stages) {
    const int64_t layers = std::min(stage.end, stages.back().end - 1) - std::max<int64_t>(stage.first, 1);
    const double cost = static_cast<double>(layers) + least;
    costs.push_back({cost, cost, cost});
  }
  costs.back().forward += (learns ? 3 : 1) * head_cost;
  return costs;
}

double Simulation::most_activations() const {
  return *std::max_element(peak_activations.begin(), peak_activations.end());
}

Simulation simulate(Timetable& timetable, const std::vector<StageCost>& costs, double transfer) {
  Results results(timetable, transfer);
  std::vector<size_t> next(timetable.ranks.size());
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (size_t rank = 0; rank < next.size(); ++rank) {
      const size_t before =
          std::exchange(next[rank], time_slots(timetable.ranks[rank], next[rank], results, costs));
      has_moved |= next[rank] != before;
    }
  }
  for (size_t rank = 0; rank < next.size(); ++rank) {
    require(next[rank] == timetable.ranks[rank].size(),
            "The pipeline's schedule deadlocks: rank {} waits for ever at its slot {}.", rank, next[rank]);
  }
  return summarise(timetable);
}

}  // namespace burnish
