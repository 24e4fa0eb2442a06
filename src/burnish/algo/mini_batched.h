#pragma once

#include "burnish/algo/rl.h"

namespace burnish {

struct MiniBatchOptions : RlOptions {
  int64_t num_ppo_epochs = 1;
  int64_t num_mini_batches = 1;
  double cliprange = 0.2;
  std::optional<double> epsilon_high;
  std::optional<double> clip_ratio_c;
  double entropy_coef = 0;

  void visit(OptionVisitor& visit);
  void check() const;

  PolicyLoss policy_loss() const;
};

/// PPO's way through a rollout: a step is one rollout and all its updates, one for each mini-batch of each
/// epoch. An update's loss is the mean over its tokens.
class MiniBatched : public Rl {
 public:
  MiniBatched(const MiniBatchOptions& options, const Models& models, Reference reference,
              const PolicyLoss& loss, bool fills_tape);

  Metrics step(Step& step) final;

 protected:
  /// Teaches any other model on the same draws, and updates it if there is a step. Its `loss` joins the
  /// policy's.
  virtual Metrics teach_others(Runner& /*runner*/, const Lesson& /*lesson*/,
                               const std::vector<Draw>& /*draws*/, Step* /*step*/) {
    return {};
  }

 private:
  Metrics examine(Runner& runner, const Lesson& lesson) final;
  Metrics teach(Runner& runner, const Lesson& lesson, std::span<const int64_t> episodes, Step* step);

  int64_t epochs_;
  int64_t mini_batches_;
};

}  // namespace burnish
