#include "burnish/train/trainer.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "burnish/core/memory.h"
#include "burnish/model/pretrained.h"
#include "burnish/train/migration.h"

namespace burnish {
namespace {

/// While one exists, LibTorch uses deterministic algorithms. Flash attention's backward pass has no other
/// switch for that.
class DeterministicAlgorithms {
 public:
  DeterministicAlgorithms() {
    context_.setDeterministicAlgorithms(true, /*warn_only=*/false);
    // The engine reads no memory that it has not written, so filling each new tensor would only cost time.
    if (!was_on_) context_.setDeterministicFillUninitializedMemory(false);
  }

  ~DeterministicAlgorithms() {
    context_.setDeterministicAlgorithms(was_on_, only_warned_);
    context_.setDeterministicFillUninitializedMemory(filled_);
  }

  DeterministicAlgorithms(const DeterministicAlgorithms&) = delete;
  DeterministicAlgorithms& operator=(const DeterministicAlgorithms&) = delete;

 private:
  at::Context& context_ = at::globalContext();
  bool was_on_ = context_.deterministicAlgorithms();
  bool only_warned_ = context_.deterministicAlgorithmsWarnOnly();
  bool filled_ = context_.deterministicFillUninitializedMemory();
};

/// Readies the models for a call, and holds the process's switches for TF32 and determinism, and its
/// allocator, at the run's own settings until it returns.
class RunScope {
 public:
  explicit RunScope(const Algorithm& algorithm)
      : earlier_(at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)) {
    // Users change weights through the views that they are given.
    for (const Model* model : algorithm.memory_needs().models) model->weights().refresh();
    if (algorithm.policy().device().is_cpu()) cache_.emplace();
    if (algorithm.policy().device().is_cuda() && algorithm.options().full_determinism) determinism_.emplace();
    const bool allowed = algorithm.options().tf32.value_or(false);
    if (allowed != (earlier_ == Precision::TF32)) set(allowed ? Precision::TF32 : Precision::IEEE);
  }

  ~RunScope() { set(earlier_); }
  RunScope(const RunScope&) = delete;
  RunScope& operator=(const RunScope&) = delete;

 private:
  using Precision = at::Float32Precision;

  static void set(Precision precision) {
    at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL, precision);
  }

  Precision earlier_;
  std::optional<HostMemoryCache> cache_;
  std::optional<DeterministicAlgorithms> determinism_;
};

}  // namespace

Trainer::Trainer(std::unique_ptr<Algorithm> algorithm, Mesh mesh,
                 std::vector<const OptimizerState*> optimizers)
    : algorithm_(std::move(algorithm)), mesh_(std::move(mesh)), optimizers_(std::move(optimizers)) {
  mesh_.pipelining.micro_batches = algorithm_->options().gradient_accumulation_steps;
  for (const Model* model : algorithm_->memory_needs().models) mesh_.check(*model);
  plan_ = make_plan();
}

MemoryPlan Trainer::make_plan() const {
  MemoryNeeds needs = algorithm_->memory_needs();
  needs.reward_model_bytes = algorithm_->options().reward_model_bytes;
  for (const OptimizerState* optimizer : optimizers_) {
    for (const OptimizerState::Moments& moments : optimizer->blocks) {
      if (moments.first.defined() && moments.first.device() == algorithm_->policy().device())
        needs.allocated_optimizer_bytes += 2 * static_cast<int64_t>(moments.first.nbytes());
    }
  }
  return plan_memory(needs, algorithm_->options().memory, mesh_);
}

void Trainer::set_algorithm(std::unique_ptr<Algorithm> algorithm) {
  for (const Model* model : algorithm->memory_needs().models) mesh_.check(*model);
  copy_position(*algorithm_, *algorithm);
  next_algorithm_ = std::move(algorithm);
}

void Trainer::take_next_algorithm() {
  if (!next_algorithm_) return;
  const MemoryNeeds now = algorithm_->memory_needs();
  const MemoryNeeds next = next_algorithm_->memory_needs();
  const bool has_other_rewards =
      next_algorithm_->options().reward_model_bytes != algorithm_->options().reward_model_bytes;
  if (loop_) loop_->set_algorithm(*next_algorithm_);
  algorithm_ = std::move(next_algorithm_);
  if (next.models != now.models || next.generated_tokens != now.generated_tokens || has_other_rewards) {
    if (loop_) loop_->make_room();
    plan_ = make_plan();
  }
}

void Trainer::prepare(Dataset& dataset) {
  const RunScope scope(*algorithm_);
  Meter meter(at::kCPU);
  Runner runner(plan_.limits, meter, mesh_);
  algorithm_->prepare(runner, dataset);
}

Metrics Trainer::train(Dataset& dataset, const Observer& observer,
                       const std::optional<std::filesystem::path>& checkpoint) {
  require(loop_ == nullptr, "train cannot be called during training.");
  take_next_algorithm();
  const RunScope scope(*algorithm_);
  if (!checkpoint) prepare(dataset);
  const auto forget_loop = c10::make_scope_exit([&] { loop_.reset(); });
  loop_ = std::make_unique<Loop>(
      *algorithm_, dataset, plan_, mesh_, [&](Event event, Progress& progress, const Metrics& metrics) {
        if (event == Event::step_begin) saver_.poll();
        if (event == Event::train_end) saver_.finish();
        const auto watched = observer ? observer(event, progress, metrics) : std::nullopt;
        if (event == Event::step_begin) take_next_algorithm();
        return watched;
      });
  if (checkpoint) resume(*checkpoint);
  try {
    return loop_->run();
  } catch (const std::exception&) {
    saver_.wait();
    throw;
  }
}

Metrics Trainer::evaluate(Dataset& dataset) {
  const RunScope scope(*algorithm_);
  Meter meter(at::kCPU);
  Runner runner(plan_.limits, meter, mesh_);
  if (loop_) loop_->make_room();
  return (next_algorithm_ ? next_algorithm_ : algorithm_)->evaluate(runner, dataset);
}

void Trainer::save_checkpoint(const CheckpointRequest& request) {
  require(loop_ != nullptr, "A checkpoint can be saved only during training.");
  Archived state;
  if (!request.only_model) {
    loop_->carry(Archive::saving(state));
    carry_plan(Archive::saving(state)["plan"]);
  }
  // On a CPU the copy competes with the next step's activations, and elsewhere with nothing of ours.
  const int64_t free = algorithm_->policy().device().is_cpu()
                           ? plan_.limits.activation_bytes
                           : memory_capacity(at::kCPU) - memory_held(at::kCPU);
  saver_.save(request, algorithm_->policy(), state, mesh_, free / 2);
}

void Trainer::load_weights(const std::filesystem::path& checkpoint) {
  mesh_.world.together("saving", [&] { finish_saving(); });
  Archived state = read(checkpoint);
  load_trained_weights(algorithm_->policy(), state.tensors);
  if (!state.values.empty()) algorithm_->carry_other_weights(Archive::loading(state));
}

Archived Trainer::read(const std::filesystem::path& checkpoint) const {
  Archived contents;
  mesh_.world.together("reading a checkpoint", [&] {
    contents = read_checkpoint(checkpoint, {mesh_.world.rank(), mesh_.world.size()});
  });
  return contents;
}

void Trainer::resume(const std::filesystem::path& checkpoint) {
  Archived state = read(checkpoint);
  require(!state.values.empty(),
          "{} was saved with save_only_model, so it cannot be resumed. Give it as the model instead.",
          checkpoint.string());
  add_untrained_vocabulary(state, algorithm_->policy(), mesh_);
  try {
    loop_->carry(Archive::loading(state));
    load_trained_weights(algorithm_->policy(), state.tensors);
    carry_plan(Archive::loading(state)["plan"]);
  } catch (const Error& error) {
    fail("{} is not of this run: {}.", checkpoint.string(), error.what());
  }
}

/// The same plan gives the same bits, so a resumed run keeps its plan wherever that is still sound.
void Trainer::carry_plan(const Archive& archive) {
  Json conditions{{"device", c10::DeviceTypeName(algorithm_->policy().device().type(), /*lower_case=*/true)},
                  {"options", OptionVisitor::write(algorithm_->options().memory)}};
  if (mesh_.world.size() > 1 || mesh_.sharding.offload) {
    conditions["mesh"] = {mesh_.copies.size(), mesh_.shards.size(), OptionVisitor::write(mesh_.sharding),
                          OptionVisitor::write(mesh_.pipelining)};
  }
  Json its_conditions = conditions;
  MemoryPlan its = plan_;
  archive.value("conditions", its_conditions);
  its.carry(archive);
  if (its_conditions == conditions && its.budget_bytes <= plan_.budget_bytes) plan_ = its;
}

}  // namespace burnish
