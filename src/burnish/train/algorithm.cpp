#include "burnish/train/algorithm.h"

namespace burnish {
namespace {

void check_interval(std::string_view strategy_name, const std::string& strategy, std::string_view name,
                    double steps) {
  require_one_of(strategy_name, strategy, {"no", "steps", "epoch"});
  if (strategy == "steps") require_positive(name, steps);
}

Metrics run_custom_loss(const CustomLoss& loss, const std::vector<Example>& examples, const Model& policy,
                        Mode mode, const World& world) {
  std::vector<int64_t> rows(examples.size());
  std::ranges::transform(examples, rows.begin(), &Example::row);
  Metrics metrics;
  world.run_synchronized("computing the loss",
                         [&] { metrics = loss(rows, mode == Mode::train, policy.weights().loss_scale); });
  return metrics;
}

}  // namespace

void TrainingOptions::check() const {
  schedule.check();
  optimizer.check();
  memory.check();
  if (max_steps <= 0) require_positive("num_train_epochs", num_train_epochs);
  require_at_least("per_device_train_batch_size", per_device_train_batch_size, 1);
  require_at_least("per_device_eval_batch_size", per_device_eval_batch_size, 1);
  require_at_least("gradient_accumulation_steps", gradient_accumulation_steps, 1);
  require_one_of("train_sampling_strategy", train_sampling_strategy,
                 {"random", "sequential", "group_by_length"});
  check_interval("logging_strategy", logging_strategy, "logging_steps", logging_steps);
  check_interval("eval_strategy", eval_strategy, "eval_steps", eval_steps.value_or(logging_steps));
  check_interval("save_strategy", save_strategy, "save_steps", save_steps);
}

std::vector<Example> Step::take(int64_t count, int64_t unit) const {
  const Profiler::Span phase = runner.profiler().phase("data");
  return loader.take(count, unit);
}

double Step::update(const TrainedModel& trained, double loss) {
  Optimizer::unscale(trained.model);
  if (trained.is_policy()) notify(Event::pre_optimizer_step);
  double norm = 0;
  {
    const Profiler::Span phase = runner.profiler().phase("optimize");
    has_updated = true;
    const double learning_rate =
        (trained.follows_lr_schedule ? learning_rate_factor : 1) * trained.learning_rate;
    const Optimizer::Result result =
        trained.optimizer.step(trained.model, trained.options, learning_rate, loss, runner.mesh());
    norm = result.norm;
    has_skipped |= std::isnan(norm) && !result.has_lowered_loss_scale;
    const Weights& weights = trained.model.weights();
    if (trained.is_policy() && weights.dtype() == at::kHalf) loss_scale = weights.loss_scale;
  }
  if (trained.is_policy()) notify(Event::optimizer_step);
  return norm;
}

const TrainedModel& Algorithm::add_trained_model(TrainedModel trained) {
  require(trained.model.first_trained_block() < trained.model.block_count(),
          "Every parameter of the model is frozen, so there is nothing to train.");
  return trained_models_.emplace_back(std::move(trained));
}

MemoryNeeds Algorithm::memory_needs() const {
  MemoryNeeds needs{.reward_model_bytes = options().reward_model_bytes};
  for (const TrainedModel& trained : trained_models_) {
    needs.models.push_back(&trained.model);
    needs.optimizer_bytes += Optimizer::state_bytes(trained.model, trained.options);
    needs.allocated_optimizer_bytes += trained.optimizer.allocated_bytes(policy().device());
  }
  return needs;
}

void Algorithm::start() {
  for (const TrainedModel& trained : trained_models_) {
    trained.model.weights().zero_gradients();
    trained.optimizer.allocate(trained.model, trained.options);
  }
}

Metrics Algorithm::custom_step(Step& step, const CustomLoss& loss) const {
  const BatchShape shape = batch_shape();
  const Mesh& mesh = step.runner.mesh();
  const auto examples = step.take(step.batches * shape.rows, shape.keeps_remainder ? 1 : shape.rows);
  Metrics metrics;
  {
    const Profiler::Span phase = step.runner.profiler().phase("train");
    metrics = run_custom_loss(loss, examples, policy(), Mode::train, mesh.world);
    for (const BlockBuffers& block : policy().weights().blocks()) {
      if (block.gradient.defined())
        mesh.data_parallel.all_reduce_coalesced({block.gradient}, "summing the gradients");
    }
  }
  metrics["grad_norm"] = step.update(trained_models_.front(), metrics.at("loss"));
  return metrics;
}

Metrics Algorithm::custom_evaluate(const Task& task, const CustomLoss& loss, const World& world) const {
  EvaluationMetrics metrics;
  for_each_batch(task.dataset, batch_shape().evaluation_rows, [&](const std::vector<Example>& examples) {
    metrics.add(run_custom_loss(loss, examples, policy(), Mode::evaluate, world), examples.size());
  });
  return metrics.totals();
}

void Algorithm::serialize_tensors(const Archive& archive) {
  for (const TrainedModel& trained : trained_models_)
    trained.optimizer.serialize(archive[trained.role], trained.model);
  serialize_extra_weights(archive);
}

void Algorithm::serialize_extra_weights(const Archive& archive) const {
  for (const TrainedModel& trained : trained_models_) {
    const Weights& weights = trained.model.weights();
    for (const Parameter& parameter : weights.parameters()) {
      if (parameter.trainable && (!trained.is_policy() || parameter.role == Role::value_head))
        archive[trained.role]["weight"].slice(parameter.name, weights.slice(parameter));
    }
    if (archive.is_loading()) weights.refresh();
  }
}

void copy_progress(Algorithm& from, Algorithm& to) {
  StateDict position;
  from.serialize_progress(Archive::saving(position));
  to.serialize_progress(Archive::loading(position));
}

void EvaluationMetrics::add(const Metrics& metrics, size_t rows, const Metrics& counts) {
  rows_ += rows;
  for (const auto& [name, value] : metrics) {
    const bool is_min = name.starts_with("min_") || name.starts_with("completions/min_");
    const bool is_max = name.starts_with("max_") || name.starts_with("completions/max_");
    const double count = counts.contains(name) ? counts.at(name) : static_cast<double>(rows);
    if (!is_min && !is_max) {
      means_.add(name, value, count);
    } else if (count > 0) {
      double& extreme = extremes_.emplace(name, value).first->second;
      extreme = is_min ? std::fmin(extreme, value) : std::fmax(extreme, value);
    }
  }
}

Metrics EvaluationMetrics::totals() const {
  require(rows_ > 0, "The evaluation data has no rows.");
  Metrics totals = means_.means();
  totals.insert(extremes_.begin(), extremes_.end());
  totals.erase("num_tokens");
  return totals;
}

}  // namespace burnish
