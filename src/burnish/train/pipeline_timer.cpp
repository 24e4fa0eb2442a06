#include "burnish/train/pipeline_timer.h"

#include <numeric>

#include "burnish/program/schedules.h"

namespace burnish {
namespace {

constexpr int64_t kinds = 3;

/// The index of a verb's cost in a `StageCost`.
int64_t kind_of(Verb verb) {
  if (verb == Verb::forward || verb == Verb::readout) return 0;
  return verb == Verb::weight_gradient ? 2 : 1;
}

int64_t stage_of(const Model& model, int64_t block) {
  const std::vector<Range>& stages = model.stages();
  return std::find_if(stages.begin(), stages.end(), [&](Range stage) { return block < stage.end; }) -
         stages.begin();
}

}  // namespace

Metrics pipeline_metrics(const Model& model, const Mesh& mesh, const std::vector<Timing>& timings,
                         int64_t micro_batches) {
  constexpr std::string_view operation = "sharing timings";
  std::vector<double> seconds(model.stages().size() * kinds);
  double end = 0;
  for (const Timing& timing : timings) {
    if (timing.action.micro_batch >= micro_batches) continue;
    seconds[stage_of(model, timing.action.blocks.first) * kinds + kind_of(timing.action.verb)] +=
        timing.end - timing.start;
    end = timing.end;
  }
  seconds = mesh.pipeline.reduce(seconds, operation, Reduction::sum);
  end = mesh.pipeline.reduce<double>({end}, operation, Reduction::most).front();

  std::vector<StageCost> costs;
  const auto count = static_cast<double>(micro_batches);
  for (size_t first = 0; first < seconds.size(); first += kinds) {
    costs.push_back({seconds[first] / count, seconds[first + 1] / count, seconds[first + 2] / count});
  }
  Timetable timetable = training_timetable(mesh.pipelining, micro_batches);
  const Simulation simulation = simulate(timetable, costs);
  const double busy = std::accumulate(seconds.begin(), seconds.end(), 0.0);
  return {{"pipeline/idle_share", 1 - busy / (end * static_cast<double>(mesh.pipeline.size()))},
          {"pipeline/simulated_idle_share", simulation.idle_share},
          {"pipeline/peak_activations", simulation.most_activations()},
          {"pipeline/micro_batches", count}};
}

}  // namespace burnish
