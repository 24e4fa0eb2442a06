#pragma once

#include "burnish/algo/experience.h"
#include "burnish/algo/rl_options.h"
#include "burnish/train/algorithm.h"

namespace burnish {

/// The prompts of a rollout, and what is at hand to make something of them.
struct Occasion {
  Runner& runner;
  PromptDataset& dataset;
  std::vector<Example> prompts;
  Step* step = nullptr;  ///< None in an evaluation.

  Mode mode() const { return step ? Mode::learn : Mode::evaluate; }
};

/// Makes experience: it samples completions from the policy, and has the reward functions judge them.
class Collector {
 public:
  /// With `fills_tape`, a rollout for training keeps its activations.
  Collector(const Model& policy, const RlOptions& options, bool fills_tape);

  void start() { rollouts_ = 0; }
  void carry(const Archive& archive) { archive.value("rollouts", rollouts_); }
  bool fills_tape() const { return fills_tape_; }

  Experience sample(const Occasion& occasion);

  /// One greedy completion of each prompt.
  Experience decode_greedily(const Occasion& occasion) const;

  /// Fills in the rewards. DAPO's overlong penalty, if it is on, is one more function after the user's.
  void judge(const Occasion& occasion, Experience& experience) const;

  /// [functions]
  const Tensor& weights() const { return weights_; }

  /// [episodes]: the weighted sum of the rewards, or NaN where no function applies.
  Tensor total(const Experience& experience) const;

  /// The same with no overlong penalty.
  Tensor task_reward(const Experience& experience) const;

  /// Lengths and rewards, under TRL's names.
  Metrics metrics(const Experience& experience) const;

 private:
  Experience roll_out(const Occasion& occasion, const GenerationOptions& generation, RandomKey key,
                      Tape* tape) const;

  const Model& policy_;
  const RlOptions& options_;
  bool fills_tape_;
  std::vector<std::string> names_;
  Tensor weights_;
  int64_t rollouts_ = 0;
};

}  // namespace burnish
