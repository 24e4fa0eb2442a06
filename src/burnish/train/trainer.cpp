#include "burnish/train/trainer.h"

#include <ATen/Context.h>

#include "burnish/core/memory.h"
#include "burnish/train/loop.h"

namespace burnish {

/// Readies the models for a call, and holds the process's TF32 switch at the run's own setting until it
/// returns.
class Trainer::Setting {
 public:
  explicit Setting(const Algorithm& algorithm)
      : earlier_(at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)) {
    // Users change weights through the views that they are given.
    for (const Model* model : algorithm.memory_needs().models) model->weights().refresh();
    const bool allowed = algorithm.options().tf32.value_or(false);
    if (allowed != (earlier_ == at::Float32Precision::TF32)) {
      set(allowed ? at::Float32Precision::TF32 : at::Float32Precision::IEEE);
    }
  }

  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { set(earlier_); }

 private:
  static void set(at::Float32Precision precision) {
    at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL, precision);
  }

  at::Float32Precision earlier_;
};

Trainer::Trainer(std::unique_ptr<Algorithm> algorithm)
    : algorithm_(std::move(algorithm)),
      plan_(plan_memory(algorithm_->memory_needs(), algorithm_->options().memory)) {
  if (algorithm_->memory_needs().models.front()->device().is_cpu()) keep_freed_host_memory();
}

void Trainer::prepare(Dataset& dataset) {
  const Setting setting(*algorithm_);
  Meter meter(at::kCPU);
  Runner runner(plan_.limits, meter);
  algorithm_->prepare(runner, dataset);
}

Metrics Trainer::train(Dataset& dataset, const Observer& observer) {
  prepare(dataset);
  const Setting setting(*algorithm_);
  return run_loop(*algorithm_, dataset, plan_.limits, observer);
}

Metrics Trainer::evaluate(Dataset& dataset) {
  const Setting setting(*algorithm_);
  Meter meter(at::kCPU);
  Runner runner(plan_.limits, meter);
  MetricMeans means;
  for_each_batch(dataset, algorithm_->cadence().evaluation_rows, [&](const std::vector<Example>& examples) {
    means.add(algorithm_->evaluate(runner, dataset, examples), static_cast<double>(examples.size()));
  });
  Metrics metrics = means.means();
  require(!metrics.empty(), "The evaluation data has no rows.");
  metrics.erase("num_tokens");
  return metrics;
}

}  // namespace burnish
