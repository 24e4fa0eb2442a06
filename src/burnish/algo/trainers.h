#pragma once

#include <string>

#include "burnish/algo/reference.h"
#include "burnish/train/trainer.h"

namespace burnish {

/// A trainer from one of the option structs: `SftOptions`, `GrpoOptions` and so on.
template <typename Options>
Trainer make_trainer(const Options& options, const Models& models) {
  options.check();
  return Trainer(make_algorithm(options, models));
}

// The same by name: sft, reward, dpo, grpo, rloo, ppo or prime. Keys that the trainer does not read are
// ignored.
Trainer make_trainer(const std::string& kind, const Json& options, const Models& models);
void check_options(const std::string& kind, const Json& options);
Json default_options(const std::string& kind);

}  // namespace burnish
