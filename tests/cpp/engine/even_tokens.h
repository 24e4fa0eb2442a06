#pragma once

// A task that a tiny model learns in a few steps.

#include "burnish/algo/grpo.h"
#include "burnish/algo/trainers.h"
#include "engine/tiny.h"

namespace burnish {

/// Row `r` is a prompt of `r + shortest` tokens, and a completion is rewarded for its share of even tokens.
class EvenTokens final : public Dataset, public RewardFunctions {
 public:
  explicit EvenTokens(int64_t count, bool streams = false, int64_t shortest = 1)
      : count_(count), streams_(streams), shortest_(shortest) {}

  std::optional<int64_t> size() const override { return streams_ ? std::nullopt : std::optional(count_); }

  std::vector<Example> fetch(const std::vector<int64_t>& rows) override {
    std::vector<Example> examples;
    for (const int64_t row : rows) {
      if (row < count_)
        examples.push_back({{{.tokens = RandomInts(row).tokens(row + shortest_, tiny_vocabulary)}}});
    }
    return examples;
  }

  std::vector<std::vector<float>> rewards(const std::vector<int64_t>& /*rows*/,
                                          const std::vector<Tokens>& completions) override {
    std::vector<std::vector<float>> shares(completions.size());
    std::transform(completions.begin(), completions.end(), shares.begin(), [](const Tokens& tokens) {
      return to_vector<float>(to_tensor(tokens).remainder(2).eq(0).to(at::kFloat).mean());
    });
    return shares;
  }

 private:
  int64_t count_;
  bool streams_;
  int64_t shortest_;
};

inline GrpoOptions quick_grpo(int64_t steps) {
  GrpoOptions options;
  options.schedule = {.learning_rate = 1e-2, .lr_scheduler_type = "constant"};
  options.max_steps = steps;
  options.per_device_train_batch_size = 32;
  options.generation.max_completion_length = 6;
  options.reward_names = {"even"};
  return options;
}

}  // namespace burnish
