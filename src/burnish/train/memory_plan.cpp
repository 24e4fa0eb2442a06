#include "burnish/train/memory_plan.h"

#include <ATen/DeviceAccelerator.h>

#include <numeric>
#include <set>

#include "burnish/core/device.h"
#include "burnish/core/numbers.h"
#include "burnish/program/schedule_search.h"

namespace burnish {
namespace {

/// Sizes past which a device gains no more speed. Below `min_micro_batch_tokens`, recomputing layers is
/// faster than shrinking the micro-batch.
struct DeviceSizes {
  int64_t micro_batch_tokens;
  int64_t min_micro_batch_tokens;
  int64_t head_chunk_tokens;
  int64_t live_sequences;
  int64_t steps_per_sync;
};

constexpr DeviceSizes cpu_sizes{1024, 256, 512, 128, 1};
// Autograd keeps about twice as much for each token as a native record does.
constexpr DeviceSizes cpu_module_sizes{640, 256, 512, 128, 1};
constexpr DeviceSizes accelerator_sizes{16384, 4096, 1536, 512, 8};

// The plan leaves `slack_share` of a device unused. On an accelerator that the models almost fill, it leaves
// only `slack_share_of_free` of the rest, since their buffers do not fragment. Of the memory that the models
// leave, it hands out `pool_share`. The rest is for one layer's gradients and for fragmentation.
constexpr double slack_share = 0.1;
constexpr double slack_share_of_free = 0.25;
constexpr int64_t min_slack_bytes = 256 << 20;  // For libraries' workspaces and the allocator's segments.
constexpr int64_t cuda_context_bytes = 600 << 20;
constexpr double pool_share = 0.8;
constexpr int64_t min_head_chunk_tokens = 8;
// For the interpreter, libraries and data. It is not measured, since a run must get the same plan each time.
constexpr int64_t host_reserve_bytes = 1 << 30;
// A host's memory is shared with other programs, and the tape only buys time. So unless a budget offers more,
// there it takes what the state leaves of this, or a third as much as the state.
constexpr int64_t host_state_and_tape_bytes = int64_t{2816} << 20;

/// Counts a buffer that several models share once. With a `device`, it counts only the buffers that are
/// there.
StateBytes model_bytes(const std::vector<const Model*>& models, std::optional<at::Device> device = {}) {
  std::set<const c10::TensorImpl*> counted;
  const auto bytes_once = [&](const Tensor& buffer) {
    const bool counts = buffer.defined() && buffer.device() == device.value_or(buffer.device()) &&
                        counted.insert(buffer.unsafeGetTensorImpl()).second;
    return counts ? static_cast<int64_t>(buffer.nbytes()) : 0;
  };
  StateBytes bytes;
  for (const Model* model : models) {
    for (const BlockBuffers& block : model->weights().blocks()) {
      bytes.weights += bytes_once(block.frozen) + bytes_once(block.master) + bytes_once(block.compute);
      bytes.gradients += bytes_once(block.gradient);
    }
  }
  return bytes;
}

int64_t share_of(int64_t bytes, double share) {
  return static_cast<int64_t>(share * static_cast<double>(bytes));
}

/// The peak memory of a sharded or offloaded model's gathered buffers.
int64_t gathered_bytes(const Model& model, const Mesh& mesh, const MemoryNeeds& needs) {
  // One block computes, the next is prefetched, and a tied embedding stays. As many gradients are being
  // reduced.
  static constexpr int64_t blocks_at_once = 3;
  if (!mesh.partition().needs_gather()) return 0;
  std::vector<int64_t> weights;
  std::vector<int64_t> gradients;
  for (const BlockBuffers& block : model.weights().blocks()) {
    if (block.ownership == Ownership::none) continue;
    weights.push_back((block.frozen_size + block.trained_size) * block.frozen.element_size());
    gradients.push_back(needs.optimizer_bytes > 0 && block.gradient.defined()
                            ? block.trained_size * block.gradient.element_size()
                            : 0);
  }
  const auto sum = [](std::vector<int64_t> sizes, bool keeps_all) {
    std::sort(sizes.rbegin(), sizes.rend());
    return std::accumulate(
        sizes.begin(), keeps_all ? sizes.end() : sizes.begin() + std::min(blocks_at_once, std::ssize(sizes)),
        int64_t{0});
  };
  const int64_t in_training =
      sum(weights, !mesh.sharding.reshard_after_forward) + sum(gradients, mesh.sharding.no_sync);
  const bool generates = needs.generated_tokens > 0 && &model == needs.models.front();
  return std::max(in_training, generates ? sum(weights, /*keeps_all=*/true) : 0);
}

/// Sets the plan's budget to the smallest of any rank and its state to the largest. Returns the smallest
/// `room`.
int64_t agree_on_room(MemoryPlan& plan, int64_t room, const World& world) {
  constexpr std::string_view operation = "planning memory";
  world.barrier(operation);
  const auto [min_room, min_budget, negated_max_state] =
      world.all().reduce(std::array{room, plan.budget_bytes, -plan.state.total()}, operation, Reduction::min);
  plan.budget_bytes = min_budget;
  const StateBytes local = plan.state.total() == -negated_max_state ? plan.state : StateBytes();
  const auto [weights, gradients, optimizer] = world.all().reduce(
      std::array{local.weights, local.gradients, local.optimizer}, operation, Reduction::max);
  plan.state = {weights, gradients, optimizer};
  return min_room;
}

/// What the process has on a GPU that the plan does not list, such as a model inside a reward function,
/// or the moments of a trainer whose model is only generating.
int64_t other_tensor_bytes(const MemoryNeeds& needs, at::Device device) {
  if (!device.is_cuda()) return 0;
  at::globalContext().lazyInitDevice(at::kCUDA);
  const int64_t listed =
      bytes_on_device(needs.models, device) + needs.allocated_optimizer_bytes + needs.reward_model_bytes;
  return std::max<int64_t>(
      at::accelerator::getDeviceStats(device.index()).allocated_bytes.front().current - listed, 0);
}

[[noreturn]] void refuse_plan(const MemoryPlan& plan, const MemoryNeeds& needs, int64_t other_bytes) {
  const Model& policy = *needs.models.front();
  Footprint footprint = policy.footprint();
  if (needs.optimizer_bytes == 0) footprint.optimizer_bytes_per_parameter = 0;
  for (const Model* model : needs.models) {
    if (model->weights().is_frozen_copy())
      footprint.reference_bytes += model_bytes({&policy, model}).total() - model_bytes({&policy}).total();
  }
  const int64_t of_other_models = plan.state.total() - footprint.state().total() - footprint.reference_bytes;
  constexpr int64_t min_shown_bytes = 256 << 20;  // Libraries' workspaces take less.
  const bool has_others = plan.reward_model_bytes > 0 || other_bytes >= min_shown_bytes;
  const std::string others =
      fmt::format(", with reward models {:.2f} and this process's other tensors {:.2f}",
                  gibibytes(plan.reward_model_bytes), gibibytes(other_bytes));
  fail("The run does not fit in {:.2f} GiB: {}{}, which leaves too little to compute in. {}",
       gibibytes(plan.budget_bytes + other_bytes), plan.state.describe(), has_others ? others : "",
       footprint.advice(plan.budget_bytes - plan.reward_model_bytes - std::max<int64_t>(of_other_models, 0)));
}

int64_t host_budget(const World& world) {
  const int64_t capacity = memory_capacity(at::kCPU) / world.ranks_on_machine();
  return share_of(capacity - std::min(host_reserve_bytes, capacity / 2), 1 - slack_share);
}

int64_t accelerator_budget(int64_t capacity, int64_t resident) {
  const int64_t slack = std::max(share_of(capacity - resident, slack_share_of_free), min_slack_bytes);
  return capacity - std::min(slack, share_of(std::max<int64_t>(capacity, 0), slack_share));
}

/// When little memory is free, even `min_micro_batch_tokens` with every layer recomputed is too much for an
/// accelerator, because the layer that is computing needs more than the pool leaves. This shrinks the
/// micro-batch.
void fit_micro_batch(MemoryLimits& limits, const Model& model, const MemoryOptions& options, int64_t room) {
  // That layer's record, its gradients, and their temporaries.
  const int64_t working_bytes = 3 * model.max_layer_sizes().record_bytes;
  const int64_t input_bytes = model.layer_count() * model.max_layer_sizes().input_bytes;
  int64_t& tokens = limits.micro_batch_tokens;
  if (!options.micro_batch_tokens)
    tokens = std::clamp<int64_t>(room / (input_bytes + working_bytes), 1, tokens);
  limits.activation_bytes = std::clamp<int64_t>(room - tokens * working_bytes, 0, limits.activation_bytes);
  limits.offload_above_tokens = std::max(room / (input_bytes + working_bytes), tokens);
}

}  // namespace

void MemoryOptions::check() const {
  require_at_least("memory_budget", memory_budget.value_or(1), 1);
  require_at_least("device_memory", device_memory.value_or(1), 1);
  require_at_least("micro_batch_tokens", micro_batch_tokens.value_or(1), 1);
  require_at_least("max_live_sequences", max_live_sequences.value_or(1), 1);
}

void MemoryPlan::serialize(const Archive& archive) {
  archive.value("budget_bytes", budget_bytes);
  archive.value("micro_batch_tokens", limits.micro_batch_tokens);
  archive.value("head_chunk_tokens", limits.head_chunk_tokens);
  archive.value("activation_bytes", limits.activation_bytes);
  archive.value("live_sequences", limits.live_sequences);
  archive.value("cache_bytes", limits.cache_bytes);
  archive.value("tape_bytes", limits.tape_bytes);
  if (!archive.is_loading() || archive.has("offload_above_tokens"))
    archive.value("offload_above_tokens", limits.offload_above_tokens);
}

std::map<std::string, int64_t> MemoryPlan::report() const {
  return {{"budget_bytes", budget_bytes},
          {"weight_bytes", state.weights},
          {"gradient_bytes", state.gradients},
          {"optimizer_bytes", state.optimizer},
          {"reward_model_bytes", reward_model_bytes},
          {"most_activation_bytes", limits.activation_bytes},
          {"most_cache_bytes", limits.cache_bytes},
          {"most_tape_bytes", limits.tape_bytes},
          {"micro_batch_tokens", limits.micro_batch_tokens},
          {"offload_above_tokens", limits.offload_above_tokens},
          {"head_chunk_tokens", limits.head_chunk_tokens},
          {"max_live_sequences", limits.live_sequences}};
}

int64_t bytes_on_device(const std::vector<const Model*>& models, at::Device device) {
  return model_bytes(models, device).total();
}

MemoryPlan plan_memory(const MemoryNeeds& needs, const MemoryOptions& options, const Mesh& mesh) {
  options.check();
  const Model& model = *needs.models.front();
  const at::Device device = needs.device.value_or(model.device());
  const DeviceSizes& sizes =
      device.is_cpu() ? (model.module() ? cpu_module_sizes : cpu_sizes) : accelerator_sizes;
  MemoryPlan plan{.state = model_bytes(needs.models), .reward_model_bytes = needs.reward_model_bytes};
  plan.state.optimizer = needs.optimizer_bytes;
  const int64_t other_bytes = options.memory_budget ? 0 : other_tensor_bytes(needs, device);

  int64_t gathered = 0;
  for (const Model* one : needs.models) gathered = std::max(gathered, gathered_bytes(*one, mesh, needs));
  const bool is_offloaded = mesh.sharding.offload && !device.is_cpu();
  if (is_offloaded) {
    const int64_t share = host_budget(mesh.world);
    mesh.world.run_synchronized("planning memory", [&] {
      require(plan.state.total() <= share,
              "To offload, a rank needs {:.1f} GiB of the host's memory, and its share is {:.1f}. Shard over "
              "more machines, or train a LoRA adapter (use_peft).",
              gibibytes(plan.state.total()), gibibytes(share));
    });
  }
  const int64_t resident = (is_offloaded ? 0 : plan.state.total()) + plan.reward_model_bytes;
  if (options.memory_budget || device.is_cpu()) {
    plan.budget_bytes = options.memory_budget.value_or(host_budget(mesh.world));
  } else {
    const int64_t capacity =
        options.device_memory ? *options.device_memory - cuda_context_bytes : memory_capacity(device);
    plan.budget_bytes = accelerator_budget(capacity - other_bytes, resident);
  }
  const int64_t room = agree_on_room(plan, plan.budget_bytes - resident - gathered, mesh.world);
  int64_t pool = share_of(room, pool_share);
  // Float32 logits, and their gradient in bfloat16.
  const int64_t head_row_bytes = 6 * model.config().vocabulary;
  const int64_t head_chunk = std::min(sizes.head_chunk_tokens, pool / 4 / head_row_bytes);
  if (head_chunk < min_head_chunk_tokens) refuse_plan(plan, needs, other_bytes);
  pool -= head_chunk * head_row_bytes;

  const int64_t token_bytes = model.layer_count() * model.max_layer_sizes().record_bytes;
  const int64_t tokens = options.micro_batch_tokens.value_or(
      std::clamp(pool / token_bytes, sizes.min_micro_batch_tokens, sizes.micro_batch_tokens));
  // The KV cache and a micro-batch's activations use the same pool at different times. The tape outlives
  // both, so it gets only what they are unlikely to need. This assumes that prompts are as long as
  // completions.
  const int64_t live_sequences =
      options.max_live_sequences.value_or(std::min(sizes.live_sequences, head_chunk));
  const int64_t spare = pool - tokens * token_bytes - 2 * needs.generated_tokens * model.cache_bytes() -
                        std::min(live_sequences, needs.generated_sequences) * model.state_bytes();
  std::optional<bool> recompute_all = options.activation_checkpointing;
  if (options.activation_offloading && !recompute_all) recompute_all = true;
  const bool uses_tape = needs.fills_tape && !recompute_all.value_or(false);
  int64_t tape = uses_tape ? std::clamp<int64_t>(spare, 0, share_of(pool, 0.7)) : 0;
  if (device.is_cpu() && !options.memory_budget) {
    tape = std::min(tape, std::max(host_state_and_tape_bytes - plan.state.total(), plan.state.total() / 3));
  }
  plan.limits = {.micro_batch_tokens = tokens,
                 .head_chunk_tokens = head_chunk,
                 .activation_bytes = pool - tape,
                 .recompute_all = recompute_all,
                 .live_sequences = live_sequences,
                 .steps_per_sync = sizes.steps_per_sync,
                 .cache_bytes = needs.generated_tokens == 0 ? 0 : pool,
                 .tape_bytes = tape};
  if (!device.is_cpu())
    fit_micro_batch(plan.limits, model, options, room - head_chunk * head_row_bytes - tape);
  if (options.activation_offloading) plan.limits.offload_above_tokens = 0;
  return plan;
}

std::string choose_schedule(const Mesh& mesh, const ModelConfig& config, ModelOptions model,
                            const MemoryOptions& memory) {
  const at::Device device = device_named(model.device);
  Mesh one_stage_each = mesh;
  one_stage_each.pipeline_options = {.pipeline_parallel_degree = mesh.pipeline.size()};
  model.bf16 = model.bf16.value_or(!model.fp16 && has_bfloat16(device));
  model.device = "meta";
  model.partition = one_stage_each.partition();
  const Model meta_model(config, model);
  const MemoryNeeds needs{
      .models = {&meta_model}, .optimizer_bytes = meta_model.footprint().state().optimizer, .device = device};
  const MemoryLimits limits = plan_memory(needs, memory, one_stage_each).limits;
  const int64_t micro_batch_bytes = limits.micro_batch_tokens * meta_model.max_layer_sizes().record_bytes *
                                    meta_model.layer_count() / mesh.pipeline.size();
  return choose_schedule(
      mesh.pipeline_options, {.layers = meta_model.layer_count(), .head_cost = meta_model.head_cost()},
      static_cast<double>(limits.activation_bytes) / static_cast<double>(micro_batch_bytes));
}

}  // namespace burnish
