#include "burnish/model/partition.h"

#include "burnish/core/error.h"

namespace burnish {

std::vector<Range> assign_stages(const StageLayout& stages, int64_t layers, double head_cost) {
  const int64_t count = stages.count();
  require(count <= layers,
          "A pipeline of {} ranks with {} stages each needs {} layers, and the model has {}. Lower "
          "pipeline_parallel_degree{}.",
          stages.ranks, stages.chunks, count, layers,
          stages.chunks == 1   ? ""
          : stages.is_v_shaped ? ", or choose a pipeline_schedule with one stage a rank"
                               : " or virtual_pp_degree");
  std::vector<int64_t> sizes(count);
  std::vector<double> costs(count);
  std::vector<double> rank_costs(stages.ranks);
  const auto add = [&](int64_t stage, int64_t added_layers, double cost) {
    sizes[stage] += added_layers;
    costs[stage] += cost;
    rank_costs[stages.rank_of(stage)] += cost;
  };
  for (int64_t stage = 0; stage < count - 1; ++stage) add(stage, 1, 1);
  add(count - 1, 0, head_cost);
  for (int64_t left = layers - (count - 1); left > 0; --left) {
    const auto load = [&](int64_t stage) {
      return std::pair(rank_costs[stages.rank_of(stage)], costs[stage]);
    };
    int64_t lightest = 0;
    for (int64_t stage = 1; stage < count; ++stage)
      lightest = load(stage) < load(lightest) ? stage : lightest;
    add(lightest, 1, 1);
  }

  // The embedding is one more block of the first stage, and the heads of the last.
  ++sizes.front();
  ++sizes.back();
  std::vector<Range> blocks(count);
  for (int64_t stage = 0, first = 0; stage < count; first += sizes[stage++]) {
    blocks[stage] = {first, first + sizes[stage]};
  }
  return blocks;
}

}  // namespace burnish
