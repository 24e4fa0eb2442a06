#pragma once

#include <optional>
#include <vector>

#include "burnish/rollout/environment.h"

namespace burnish {

/// A row of a dataset, as tokens.
struct Example {
  /// For SFT, one sequence or several packed ones. For DPO and reward models, chosen and then rejected. For
  /// RL, the prompt. The outputs are the positions just before the tokens that have a loss.
  std::vector<Sequence> sequences;
  float margin = 0;  ///< A reward model's margin, or KTO's label.
  int64_t row = 0;
  int64_t teacher = 0;  ///< In distillation, an index into `Models::teachers`.
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  /// The number of rows, or nothing for a stream.
  virtual std::optional<int64_t> size() const = 0;

  /// A stream is asked for consecutive rows, from 0 again each epoch, and gives fewer at its end.
  virtual std::vector<Example> fetch(const std::vector<int64_t>& rows) = 0;

  /// Tells a stream which epoch the next fetches belong to, so that it can shuffle each one differently.
  virtual void set_epoch(int64_t /*epoch*/) {}
};

/// An RL trainer's reward functions, in the order of its `reward_names` option.
class RewardFunctions {
 public:
  virtual ~RewardFunctions() = default;

  /// Returns each completion's reward from each function, or NaN where a function does not apply. `rows`
  /// gives each completion's row, which is among those of the dataset's latest fetch.
  virtual std::vector<std::vector<float>> rewards(const std::vector<int64_t>& rows,
                                                  const std::vector<Tokens>& completions) = 0;

  /// For logging: receives the advantages of the completions last given to `rewards`, or NaN if one was
  /// dropped.
  virtual void log_advantages(const std::vector<float>& /*advantages*/) {}
};

/// What a trainer trains or evaluates on. Only RL trainers need rewards, so a dataset alone converts to this.
struct Task {
  Task(Dataset& data) : dataset(data) {}
  Task(Dataset& prompts, RewardFunctions& functions, Environment* given = nullptr)
      : dataset(prompts), rewards(&functions), environment(given) {}

  Dataset& dataset;
  RewardFunctions* rewards = nullptr;
  Environment* environment = nullptr;
};

}  // namespace burnish
