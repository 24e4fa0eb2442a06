#pragma once

#include <string>

#include "burnish/algo/reference.h"
#include "burnish/train/trainer.h"

namespace burnish {

/// An algorithm from one of the option structs: `SftOptions`, `GrpoOptions` and so on.
template <typename Options>
std::unique_ptr<Algorithm> checked_algorithm(Options options, const Models& models) {
  options.take_replicas(models.mesh.replicas.size());
  options.check();
  return make_algorithm(options, models);
}

/// A trainer from the same. With several ranks, each makes one and calls it alike, on the whole of the same
/// data.
template <typename Options>
Trainer make_trainer(const Options& options, const Models& models) {
  return Trainer(checked_algorithm(options, models), models.mesh);
}

// The same by name: sft, reward, dpo, grpo, rloo, ppo or prime. Keys that the trainer does not read are
// ignored.
std::unique_ptr<Algorithm> checked_algorithm(const std::string& kind, const Json& options,
                                             const Models& models);
Trainer make_trainer(const std::string& kind, const Json& options, const Models& models);
void check_options(const std::string& kind, const Json& options, int64_t replicas = 1);
Json default_options(const std::string& kind);

}  // namespace burnish
