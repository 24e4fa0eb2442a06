#include "burnish/train/memory_plan.h"

#include <ATen/DeviceAccelerator.h>

#include <numeric>
#include <set>

#include "burnish/core/numbers.h"

namespace burnish {
namespace {

/// Sizes past which a device gains no more speed, and the micro-batch below which recomputing beats
/// shrinking.
struct DeviceSizes {
  int64_t micro_batch_tokens;
  int64_t least_micro_batch_tokens;
  int64_t head_chunk_tokens;
  int64_t live_sequences;
  int64_t decode_burst;
};

constexpr DeviceSizes cpu_sizes{1024, 256, 512, 128, 1};
constexpr DeviceSizes accelerator_sizes{16384, 4096, 1536, 512, 8};

// Of a device, the share that is planned for. Of what the weights leave, the share that is given out: the
// rest is for one layer's gradients and the allocator's gaps.
constexpr double device_share = 0.9;
constexpr double pool_share = 0.8;
constexpr int64_t least_head_chunk_tokens = 8;
// For the interpreter, libraries and data. It is not measured, since a run must get the same plan each time.
constexpr int64_t host_reserve_bytes = 1 << 30;
// A host's memory is shared with other programs, and the tape only buys time. So unless a budget offers more,
// there it takes at most this, or a third as much as the state.
constexpr int64_t host_tape_bytes = 768 << 20;

void count_state(const MemoryNeeds& needs, MemoryPlan& plan) {
  std::set<const c10::TensorImpl*> counted;
  const auto bytes_once = [&](const Tensor& buffer) {
    const bool is_new = buffer.defined() && counted.insert(buffer.unsafeGetTensorImpl()).second;
    return is_new ? static_cast<int64_t>(buffer.nbytes()) : 0;
  };
  for (const Model* model : needs.models) {
    for (const BlockBuffers& block : model->weights().blocks()) {
      plan.state.weights += bytes_once(block.frozen) + bytes_once(block.master) + bytes_once(block.compute);
      const int64_t gradient_bytes = bytes_once(block.gradient);
      plan.state.gradients += gradient_bytes;
      if (needs.trains) plan.state.optimizer += 2 * gradient_bytes;
    }
  }
}

int64_t share_of(int64_t bytes, double share) {
  return static_cast<int64_t>(share * static_cast<double>(bytes));
}

/// The most that a model's whole buffers take on the device, where they come and go.
int64_t gathered_bytes(const Model& model, const Mesh& mesh, const MemoryNeeds& needs) {
  // One computes, the next arrives, and a tied embedding stays. As many gradients are on their way to rest.
  static constexpr int64_t blocks_at_once = 3;
  if (!mesh.partition().gathers()) return 0;
  std::vector<int64_t> weights;
  std::vector<int64_t> gradients;
  for (const BlockBuffers& block : model.weights().blocks()) {
    if (block.holding == Holding::none) continue;
    weights.push_back((block.frozen_size + block.trained_size) * block.frozen.element_size());
    gradients.push_back(
        needs.trains && block.gradient.defined() ? block.trained_size * block.gradient.element_size() : 0);
  }
  const auto sum = [](std::vector<int64_t> sizes, bool of_all) {
    std::sort(sizes.rbegin(), sizes.rend());
    return std::accumulate(sizes.begin(),
                           of_all ? sizes.end() : sizes.begin() + std::min(blocks_at_once, std::ssize(sizes)),
                           int64_t{0});
  };
  const int64_t in_training =
      sum(weights, !mesh.sharding.reshard_after_forward) + sum(gradients, mesh.sharding.no_sync);
  const bool generates = needs.generated_tokens > 0 && &model == needs.models.front();
  return std::max(in_training, generates ? sum(weights, /*of_all=*/true) : 0);
}

/// Makes the plan's budget the least of any rank, and its state that of the fullest. Returns the least room.
int64_t agree_on_room(MemoryPlan& plan, int64_t room, const World& world) {
  constexpr std::string_view operation = "planning memory";
  world.together(operation, [] {});
  const std::vector<int64_t> least = world.all().reduce<int64_t>(
      {room, plan.budget_bytes, -plan.state.total()}, operation, Reduction::least);
  plan.budget_bytes = least[1];
  const StateBytes own = plan.state.total() == -least[2] ? plan.state : StateBytes();
  const std::vector<int64_t> fullest =
      world.all().reduce<int64_t>({own.weights, own.gradients, own.optimizer}, operation, Reduction::most);
  plan.state = {fullest[0], fullest[1], fullest[2]};
  return least[0];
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

[[noreturn]] void refuse_plan(const MemoryPlan& plan, int64_t other_bytes) {
  constexpr int64_t least_shown_bytes = 256 << 20;  // Libraries' workspaces take less.
  if (plan.reward_model_bytes == 0 && other_bytes < least_shown_bytes) plan.state.refuse(plan.budget_bytes);
  fail(
      "The run does not fit in {:.2f} GiB: weights take {:.2f}, gradients {:.2f}, the optimizer {:.2f}, "
      "reward "
      "models {:.2f} and this process's other tensors {:.2f}, which leaves too little to compute in. Use a "
      "smaller reward model, free other tensors, train a LoRA adapter (use_peft), shard or offload the model "
      "(fsdp), or raise memory_budget if it is set.",
      gibibytes(plan.budget_bytes + other_bytes), gibibytes(plan.state.weights),
      gibibytes(plan.state.gradients), gibibytes(plan.state.optimizer), gibibytes(plan.reward_model_bytes),
      gibibytes(other_bytes));
}

int64_t default_budget(at::Device device, const World& world, int64_t other_bytes = 0) {
  const int64_t capacity =
      memory_capacity(device) / (device.is_cpu() ? world.ranks_on_machine() : 1) - other_bytes;
  return share_of(capacity - (device.is_cpu() ? std::min(host_reserve_bytes, capacity / 2) : 0),
                  device_share);
}

/// Where little room is left, an accelerator's least micro-batch is too large for it, even with every layer
/// recomputed, and the layer that is computing takes more than the pool leaves for it.
void fit_micro_batch(Limits& limits, const Model& model, const MemoryOptions& options, int64_t room) {
  // That layer's record, its gradients, and their temporaries.
  const int64_t working_bytes = 3 * record_bytes(model);
  const int64_t input_bytes = model.config().layers * model.config().hidden * int64_t{sizeof(float)};
  int64_t& tokens = limits.micro_batch_tokens;
  if (!options.micro_batch_tokens)
    tokens = std::clamp<int64_t>(room / (input_bytes + working_bytes), 1, tokens);
  limits.activation_bytes = std::clamp<int64_t>(room - tokens * working_bytes, 0, limits.activation_bytes);
}

}  // namespace

void MemoryOptions::visit(OptionVisitor& visit) {
  visit("memory_budget", memory_budget);
  visit("micro_batch_tokens", micro_batch_tokens);
  visit("max_live_sequences", max_live_sequences);
  visit("activation_checkpointing", activation_checkpointing);
}

void MemoryOptions::check() const {
  require_at_least("memory_budget", memory_budget.value_or(1), 1);
  require_at_least("micro_batch_tokens", micro_batch_tokens.value_or(1), 1);
  require_at_least("max_live_sequences", max_live_sequences.value_or(1), 1);
}

void MemoryPlan::carry(const Archive& archive) {
  archive.value("budget_bytes", budget_bytes);
  archive.value("micro_batch_tokens", limits.micro_batch_tokens);
  archive.value("head_chunk_tokens", limits.head_chunk_tokens);
  archive.value("activation_bytes", limits.activation_bytes);
  archive.value("live_sequences", limits.live_sequences);
  archive.value("cache_bytes", limits.cache_bytes);
  archive.value("tape_bytes", limits.tape_bytes);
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
          {"head_chunk_tokens", limits.head_chunk_tokens},
          {"max_live_sequences", limits.live_sequences}};
}

int64_t bytes_on_device(const std::vector<const Model*>& models, at::Device device) {
  std::set<const c10::TensorImpl*> counted;
  int64_t bytes = 0;
  for (const Model* model : models) {
    for (const BlockBuffers& block : model->weights().blocks()) {
      for (const Tensor& buffer : {block.frozen, block.master, block.compute, block.gradient}) {
        if (buffer.defined() && buffer.device() == device &&
            counted.insert(buffer.unsafeGetTensorImpl()).second)
          bytes += static_cast<int64_t>(buffer.nbytes());
      }
    }
  }
  return bytes;
}

MemoryPlan plan_memory(const MemoryNeeds& needs, const MemoryOptions& options, const Mesh& mesh) {
  options.check();
  const Model& model = *needs.models.front();
  const at::Device device = needs.device.value_or(model.device());
  const DeviceSizes& sizes = device.is_cpu() ? cpu_sizes : accelerator_sizes;
  MemoryPlan plan{.reward_model_bytes = needs.reward_model_bytes};
  count_state(needs, plan);
  const int64_t other_bytes = options.memory_budget ? 0 : other_tensor_bytes(needs, device);
  plan.budget_bytes = options.memory_budget.value_or(default_budget(device, mesh.world, other_bytes));

  int64_t gathered = 0;
  for (const Model* one : needs.models) gathered = std::max(gathered, gathered_bytes(*one, mesh, needs));
  const bool rests_on_host = mesh.sharding.offload && !device.is_cpu();
  if (rests_on_host) {
    const int64_t share = default_budget(at::kCPU, mesh.world);
    mesh.world.together("planning memory", [&] {
      require(plan.state.total() <= share,
              "To offload, a rank needs {:.1f} GiB of the host's memory, and its share is {:.1f}. Shard over "
              "more machines, or train a LoRA adapter (use_peft).",
              gibibytes(plan.state.total()), gibibytes(share));
    });
  }
  const int64_t resting = (rests_on_host ? 0 : plan.state.total()) + plan.reward_model_bytes;
  const int64_t room = agree_on_room(plan, plan.budget_bytes - resting - gathered, mesh.world);
  int64_t pool = share_of(room, pool_share);
  // Float32 logits, and their gradient in bfloat16.
  const int64_t head_row_bytes = 6 * model.config().vocabulary;
  const int64_t head_chunk = std::min(sizes.head_chunk_tokens, pool / 4 / head_row_bytes);
  if (head_chunk < least_head_chunk_tokens) refuse_plan(plan, other_bytes);
  pool -= head_chunk * head_row_bytes;

  const int64_t token_bytes = model.config().layers * record_bytes(model);
  const int64_t tokens = options.micro_batch_tokens.value_or(
      std::clamp(pool / token_bytes, sizes.least_micro_batch_tokens, sizes.micro_batch_tokens));
  // The cache and a micro-batch take turns in one pool. The tape lives through both, so it gets only what
  // they are unlikely to want, reckoning prompts to be as long as completions.
  const int64_t spare = pool - tokens * token_bytes - 2 * needs.generated_tokens * cache_bytes(model);
  const bool tapes = needs.fills_tape && !options.activation_checkpointing.value_or(false);
  int64_t tape = tapes ? std::clamp<int64_t>(spare, 0, share_of(pool, 0.7)) : 0;
  if (device.is_cpu() && !options.memory_budget) {
    tape = std::min(tape, std::max(host_tape_bytes, plan.state.total() / 3));
  }
  plan.limits = {
      .micro_batch_tokens = tokens,
      .head_chunk_tokens = head_chunk,
      .activation_bytes = pool - tape,
      .recompute_all = options.activation_checkpointing,
      .live_sequences = options.max_live_sequences.value_or(std::min(sizes.live_sequences, head_chunk)),
      .decode_burst = sizes.decode_burst,
      .cache_bytes = needs.generated_tokens == 0 ? 0 : pool,
      .tape_bytes = tape};
  if (!device.is_cpu())
    fit_micro_batch(plan.limits, model, options, room - head_chunk * head_row_bytes - tape);
  return plan;
}

}  // namespace burnish
