#include "burnish/train/pipeline_choice.h"

#include "burnish/core/device.h"
#include "burnish/program/study.h"

namespace burnish {

std::string choose_schedule(const Mesh& mesh, const ModelConfig& config, ModelOptions model,
                            const MemoryOptions& memory) {
  const at::Device device = device_named(model.device);
  Mesh plain = mesh;
  plain.pipelining = {.pipeline_parallel_degree = mesh.pipeline.size()};
  model.bf16 = model.bf16.value_or(has_bfloat16(device));
  model.device = "meta";
  model.partition = plain.partition();
  const Model outline(config, model);
  const Limits limits = plan_memory({.models = {&outline}, .device = device}, memory, plain).limits;
  const int64_t rank_bytes =
      limits.micro_batch_tokens * record_bytes(outline) * config.layers / mesh.pipeline.size();
  return choose_schedule(mesh.pipelining, {.layers = config.layers, .head_cost = outline.head_cost()},
                         static_cast<double>(limits.activation_bytes) / static_cast<double>(rank_bytes));
}

}  // namespace burnish
