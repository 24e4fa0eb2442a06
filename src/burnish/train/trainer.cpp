#include "burnish/train/trainer.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "burnish/core/memory.h"
#include "burnish/model/pretrained.h"
#include "burnish/train/checkpoint.h"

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

/// Prepares the models for a call, and sets the process's TF32, determinism and allocator settings until it
/// returns.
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

Trainer::Trainer(std::unique_ptr<Algorithm> algorithm, Mesh mesh)
    : algorithm_(std::move(algorithm)), mesh_(std::move(mesh)) {
  mesh_.pipeline_options.micro_batches = algorithm_->options().gradient_accumulation_steps;
  for (const Model* model : algorithm_->memory_needs().models) mesh_.check(*model);
  plan_ = make_plan();
}

MemoryPlan Trainer::make_plan() const {
  return plan_memory(algorithm_->memory_needs(), algorithm_->options().memory, mesh_);
}

void Trainer::set_algorithm(std::unique_ptr<Algorithm> algorithm) {
  for (const Model* model : algorithm->memory_needs().models) mesh_.check(*model);
  copy_progress(*algorithm_, *algorithm);
  next_algorithm_ = std::move(algorithm);
}

void Trainer::switch_algorithm() {
  if (!next_algorithm_) return;
  const MemoryNeeds now = algorithm_->memory_needs();
  const MemoryNeeds next = next_algorithm_->memory_needs();

  if (loop_) loop_->set_algorithm(*next_algorithm_);
  algorithm_ = std::move(next_algorithm_);
  if (next.models != now.models || next.generated_tokens != now.generated_tokens ||
      next.reward_model_bytes != now.reward_model_bytes) {
    if (loop_) loop_->release_rollout_memory();
    plan_ = make_plan();
  }
}

void Trainer::prepare(Dataset& dataset) {
  const RunScope scope(*algorithm_);
  Profiler profiler(at::kCPU);
  ModelRunner runner(plan_.limits, profiler, mesh_);
  algorithm_->prepare(runner, dataset);
}

Metrics Trainer::train(const Task& task, const Observer& observer,
                       const std::optional<std::filesystem::path>& checkpoint) {
  require(loop_ == nullptr, "train cannot be called during training.");
  switch_algorithm();
  const RunScope scope(*algorithm_);
  if (!checkpoint) prepare(task.dataset);
  const auto reset_loop = c10::make_scope_exit([&] { loop_.reset(); });
  loop_ = std::make_unique<TrainingLoop>(
      *algorithm_, task, plan_, mesh_,
      [&](Event event, Progress& progress, const Metrics& metrics) {
        if (event == Event::step_begin) checkpoint_writer_.poll();
        if (event == Event::train_end) checkpoint_writer_.finish();
        const auto plateau_metric = observer ? observer(event, progress, metrics) : std::nullopt;
        if (event == Event::step_begin) switch_algorithm();
        return plateau_metric;
      },
      custom_loss_);
  if (checkpoint) resume(*checkpoint);
  try {
    return loop_->run();
  } catch (const std::exception&) {
    checkpoint_writer_.wait();
    throw;
  }
}

Metrics Trainer::evaluate(const Task& task) {
  const RunScope scope(*algorithm_);
  Profiler profiler(at::kCPU);
  ModelRunner runner(plan_.limits, profiler, mesh_);
  if (loop_) loop_->release_rollout_memory();
  Algorithm& algorithm = next_algorithm_ ? *next_algorithm_ : *algorithm_;
  return algorithm.with_derived_metrics(custom_loss_
                                            ? algorithm.custom_evaluate(task, custom_loss_, mesh_.world)
                                            : algorithm.evaluate(runner, task));
}

Metrics Trainer::batch_loss(Dataset& batch, std::optional<double> gradient_scale, RandomKey dropout_key) {
  Algorithm& algorithm = next_algorithm_ ? *next_algorithm_ : *algorithm_;
  double& scale = algorithm.policy().weights().loss_scale;
  const auto restore = c10::make_scope_exit([&scale, earlier = scale] { scale = earlier; });
  scale = gradient_scale.value_or(scale);
  Profiler profiler(at::kCPU);
  ModelRunner runner(plan_.limits, profiler, Mesh{.sharding = mesh_.sharding});
  runner.set_dropout_key(dropout_key);
  Metrics metrics;
  bool has_tried = false;
  for_each_batch(batch, batch.size().value(), [&](const std::vector<Example>& examples) {
    runner.retry_on_oom([&] {
      // A retry would have to discard the gradients of the step's earlier batches.
      require(!std::exchange(has_tried, true) || !gradient_scale,
              "The device ran out of memory. Lower per_device_train_batch_size or micro_batch_tokens.");
      metrics = algorithm.batch_loss(runner, examples, gradient_scale ? Mode::train : Mode::evaluate);
    });
  });
  return metrics;
}

void Trainer::save_checkpoint(const CheckpointRequest& request) {
  require(loop_ != nullptr, "A checkpoint can be saved only during training.");
  StateDict state;
  if (!request.only_model) {
    loop_->serialize(Archive::saving(state));
    serialize_plan(Archive::saving(state)["plan"]);
  }
  // On a CPU the host copy competes with the next step's activations. Otherwise it has the host's free
  // memory.
  const int64_t free = algorithm_->policy().device().is_cpu()
                           ? plan_.limits.activation_bytes
                           : memory_capacity(at::kCPU) - memory_held(at::kCPU);
  checkpoint_writer_.save(request, algorithm_->policy(), state, mesh_, free / 2);
}

void Trainer::load_weights(const std::filesystem::path& checkpoint) {
  mesh_.world.run_synchronized("saving", [&] { finish_saving(); });
  StateDict state = read(checkpoint);
  load_trained_weights(algorithm_->policy(), state.tensors);
  if (!state.values.empty()) algorithm_->serialize_extra_weights(Archive::loading(state));
}

StateDict Trainer::read(const std::filesystem::path& checkpoint) const {
  StateDict contents;
  mesh_.world.run_synchronized("reading a checkpoint", [&] {
    contents = read_checkpoint(checkpoint, {mesh_.world.rank(), mesh_.world.size()});
  });
  return contents;
}

void Trainer::resume(const std::filesystem::path& checkpoint) {
  StateDict state = read(checkpoint);
  require(!state.values.empty(),
          "{} was saved with save_only_model, so it cannot be resumed. Give it as the model instead.",
          checkpoint.string());
  add_untrained_vocabulary(state, algorithm_->policy(), mesh_);
  try {
    loop_->serialize(Archive::loading(state));
    load_trained_weights(algorithm_->policy(), state.tensors);
    serialize_plan(Archive::loading(state)["plan"]);
  } catch (const Error& error) {
    fail("{} does not belong to this run: {}.", checkpoint.string(), error.what());
  }
}

/// The same plan gives the same bits, so a resumed run keeps its plan if that still fits.
void Trainer::serialize_plan(const Archive& archive) {
  Json conditions{{"device", c10::DeviceTypeName(algorithm_->policy().device().type(), /*lower_case=*/true)},
                  {"options", OptionVisitor::write(algorithm_->options().memory)}};
  if (mesh_.world.size() > 1 || mesh_.sharding.offload) {
    conditions["mesh"] = {mesh_.replicate_group.size(), mesh_.shard_group.size(),
                          OptionVisitor::write(mesh_.sharding), OptionVisitor::write(mesh_.pipeline_options)};
  }
  Json saved_conditions = conditions;
  MemoryPlan saved = plan_;
  archive.value("conditions", saved_conditions);
  saved.serialize(archive);
  // An option that the checkpoint lacks had its default.
  saved_conditions["options"] =
      OptionVisitor::write(OptionVisitor::read<MemoryOptions>(saved_conditions["options"]));
  if (saved_conditions == conditions && saved.budget_bytes <= plan_.budget_bytes) plan_ = saved;
}

}  // namespace burnish
