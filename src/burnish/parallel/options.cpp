#include "burnish/parallel/options.h"

namespace burnish {

void ShardingOptions::visit(OptionVisitor& visit) {
  visit("reshard_after_forward", reshard_after_forward);
  visit("no_sync", no_sync);
  visit("offload", offload);
}

void PipelineOptions::visit(OptionVisitor& visit) {
  visit("pipeline_parallel_degree", pipeline_parallel_degree);
  visit("virtual_pp_degree", virtual_pp_degree);
  visit("pipeline_schedule", pipeline_schedule);
  visit("micro_batches", micro_batches);
  visit("best_unbalanced_scheduler", best_unbalanced_scheduler);
  visit("forward_backward_overlap_scheduler", forward_backward_overlap_scheduler);
  visit("enable_offload_queue", enable_offload_queue);
  visit("enable_timer", enable_timer);
}

void PipelineOptions::check() const {
  require_at_least("pipeline_parallel_degree", pipeline_parallel_degree, 1);
  require_at_least("virtual_pp_degree", virtual_pp_degree, 1);
  require_at_least("micro_batches", micro_batches, 1);
  require_one_of("pipeline_schedule", schedule(),
                 {"gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev"});
  require(
      virtual_pp_degree == 1 || virtual_pp_degree == stages().chunks,
      "virtual_pp_degree is {}, but in the {} schedule a rank has {}. Leave virtual_pp_degree out, or set "
      "pipeline_schedule to interleaved or zero_bubble.",
      virtual_pp_degree, schedule(), stages().chunks == 1 ? "one stage" : "two stages");
}

std::string PipelineOptions::schedule() const {
  return pipeline_schedule.value_or(virtual_pp_degree > 1 ? "interleaved" : "1f1b");
}

Stages PipelineOptions::stages() const {
  const std::string name = schedule();
  if (name == "zbv" || name == "dualpipev") return {pipeline_parallel_degree, 2, /*is_folded=*/true};
  if (name == "interleaved") return {pipeline_parallel_degree, std::max<int64_t>(virtual_pp_degree, 2)};
  return {pipeline_parallel_degree, name == "zero_bubble" ? virtual_pp_degree : 1};
}

bool PipelineOptions::splits_backward() const {
  return schedule() == "zero_bubble" || stages().is_folded;
}

int64_t PipelineOptions::least_micro_batches() const {
  if (schedule() == "dualpipev") return 2 * pipeline_parallel_degree;
  return stages().chunks > 1 && !stages().is_folded ? pipeline_parallel_degree : 1;
}

}  // namespace burnish
