#include "burnish/parallel/mesh.h"

#include <c10/util/accumulate.h>

namespace burnish {

void ShardingOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, reshard_after_forward, no_sync, offload);
}

void PipelineOptions::visit(OptionVisitor& visit) {
  BURNISH_VISIT(visit, pipeline_parallel_degree, virtual_pp_degree, pipeline_schedule, micro_batches,
                best_unbalanced_scheduler, forward_backward_overlap_scheduler, enable_offload_queue,
                enable_timer);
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

StageLayout PipelineOptions::stages() const {
  const std::string name = schedule();
  if (name == "zbv" || name == "dualpipev") return {pipeline_parallel_degree, 2, /*is_v_shaped=*/true};
  if (name == "interleaved") return {pipeline_parallel_degree, std::max<int64_t>(virtual_pp_degree, 2)};
  return {pipeline_parallel_degree, name == "zero_bubble" ? virtual_pp_degree : 1};
}

bool PipelineOptions::splits_backward() const {
  return schedule() == "zero_bubble" || stages().is_v_shaped;
}

int64_t PipelineOptions::min_micro_batches() const {
  if (schedule() == "dualpipev") return 2 * pipeline_parallel_degree;
  return stages().chunks > 1 && !stages().is_v_shaped ? pipeline_parallel_degree : 1;
}

Partition Mesh::partition() const {
  return {.stages = is_pipeline() ? pipeline_options.stages() : StageLayout(),
          .pipeline_rank = pipeline.rank(),
          .shards = shard_group.size(),
          .shard = shard_group.rank(),
          .offload = sharding.offload};
}

void Mesh::check(const Model& model) const {
  pipeline_options.check();
  require(data_parallel.size() == replicate_group.size() * shard_group.size() &&
              world.size() == pipeline.size() * data_parallel.size() &&
              pipeline.size() == pipeline_options.pipeline_parallel_degree,
          "The mesh's groups do not make up its {} ranks.", world.size());
  require(model.options().partition == partition(), "A model was loaded for another mesh than the run's.");
}

Tensor Mesh::gather(const Slice& slice, std::optional<int64_t> root) const {
  if (!partition().is_distributed()) return slice.shaped(slice.values);
  constexpr std::string_view operation = "gathering a tensor";
  const bool contributes = replicate_group.rank() == 0 && !slice.is_copy;
  const Tensor local = slice.values.narrow(0, 0, contributes ? slice.values.numel() : 0).to(at::kCPU);
  Tensor all = world.all().gather_to(local, root.value_or(0), operation);
  if (root) return world.rank() == *root ? slice.shaped(all) : Tensor();
  if (world.rank() > 0) all = local.new_empty({c10::multiply_integers(slice.shape)});
  world.all().broadcast(all, 0, operation).wait();
  return slice.shaped(all);
}

Tensor Mesh::sample(const Slice& slice, int64_t step) const {
  Tensor indices = at::arange(0, c10::multiply_integers(slice.shape), step, at::kLong);
  if (slice.transposed) {
    indices = indices.remainder(slice.shape[1]) * slice.shape[0] + indices.div(slice.shape[1], "floor");
  }
  indices -= slice.first;
  // Adding -0.0 changes no value's bits, not even a zero's.
  Tensor samples = at::full(indices.sizes(), -0.0, at::kFloat);
  const bool is_distributed = partition().is_distributed();
  if (!is_distributed || (replicate_group.rank() == 0 && !slice.is_copy)) {
    const Tensor is_local = (indices >= 0) & (indices < slice.values.numel());
    const Tensor local =
        slice.values.index_select(0, indices.masked_select(is_local).to(slice.values.device()));
    samples.masked_scatter_(is_local, local.to(at::kCPU, at::kFloat));
  }
  if (is_distributed) world.all().all_reduce(samples, "sampling the weights").wait();
  return samples;
}

}  // namespace burnish
