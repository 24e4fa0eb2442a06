#include "burnish/parallel/mesh.h"

#include <c10/util/accumulate.h>

namespace burnish {

Partition Mesh::partition() const {
  return {.stages = is_pipeline() ? pipelining.stages() : Stages(),
          .pipeline_rank = pipeline.rank(),
          .shards = shards.size(),
          .shard = shards.rank(),
          .offload = sharding.offload};
}

void Mesh::check(const Model& model) const {
  pipelining.check();
  require(replicas.size() == copies.size() * shards.size() &&
              world.size() == pipeline.size() * replicas.size() &&
              pipeline.size() == pipelining.pipeline_parallel_degree,
          "The mesh's groups do not make up its {} ranks.", world.size());
  require(model.options().partition == partition(), "A model was loaded for another mesh than the run's.");
}

Tensor Mesh::whole(const Slice& slice, std::optional<int64_t> root) const {
  if (!partition().is_spread()) return slice.shaped(slice.values);
  constexpr std::string_view operation = "gathering a tensor";
  const bool gives = copies.rank() == 0 && !slice.is_copy;
  const Tensor own = slice.values.narrow(0, 0, gives ? slice.values.numel() : 0).to(at::kCPU);
  Tensor all = world.all().gather_to(own, root.value_or(0), operation);
  if (root) return world.rank() == *root ? slice.shaped(all) : Tensor();
  if (world.rank() > 0) all = own.new_empty({c10::multiply_integers(slice.shape)});
  world.all().broadcast(all, 0, operation).wait();
  return slice.shaped(all);
}

Tensor Mesh::sample(const Slice& slice, int64_t step) const {
  Tensor places = at::arange(0, c10::multiply_integers(slice.shape), step, at::kLong);
  if (slice.transposed) {
    places = places.remainder(slice.shape[1]) * slice.shape[0] + places.div(slice.shape[1], "floor");
  }
  places -= slice.first;
  // Adding this zero changes no bit, not even of another zero.
  Tensor samples = at::full(places.sizes(), -0.0, at::kFloat);
  const bool is_spread = partition().is_spread();
  if (!is_spread || (copies.rank() == 0 && !slice.is_copy)) {
    const Tensor is_own = (places >= 0) & (places < slice.values.numel());
    const Tensor own = slice.values.index_select(0, places.masked_select(is_own).to(slice.values.device()));
    samples.masked_scatter_(is_own, own.to(at::kCPU, at::kFloat));
  }
  if (is_spread) world.all().all_reduce(samples, "sampling the weights").wait();
  return samples;
}

}  // namespace burnish
