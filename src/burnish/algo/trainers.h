#pragma once

#include <string>

#include "burnish/algo/models.h"
#include "burnish/train/trainer.h"

namespace burnish {

/// Turns per-device batch sizes into global ones, because every rank follows the whole batch.
inline void scale_batch_sizes(TrainingOptions& options, int64_t replicas) {
  options.per_device_train_batch_size *= replicas;
  options.per_device_eval_batch_size *= replicas;
}

/// Makes an algorithm from one of the structs of options, such as `SftOptions` or `GrpoOptions`.
template <typename Options>
std::unique_ptr<Algorithm> checked_algorithm(Options options, const Models& models) {
  scale_batch_sizes(options, models.mesh.data_parallel.size());
  options.check();
  return make_algorithm(options, models);
}

/// Makes a trainer. With several ranks, each makes one and makes the same calls on it, with the whole
/// dataset.
template <typename Options>
Trainer make_trainer(const Options& options, const Models& models) {
  return Trainer(checked_algorithm(options, models), models.mesh);
}

// The same by the name of its command, such as sft or grpo. Keys that the trainer does not read are
// ignored.
std::unique_ptr<Algorithm> checked_algorithm(const std::string& kind, const Json& options,
                                             const Models& models);
Trainer make_trainer(const std::string& kind, const Json& options, const Models& models);
void check_options(const std::string& kind, const Json& options, int64_t replicas = 1);

}  // namespace burnish
