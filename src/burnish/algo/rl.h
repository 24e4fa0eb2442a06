#pragma once

#include "burnish/algo/collector.h"
#include "burnish/algo/lesson.h"
#include "burnish/algo/reference.h"

namespace burnish {

/// What the RL trainers share. Each says how a rollout becomes a lesson; `Replaying` and `MiniBatched` say
/// how a lesson becomes updates.
class Rl : public Algorithm {
 public:
  Rl(const RlOptions& options, const Models& models, Reference reference, const PolicyLoss& loss,
     bool fills_tape);

  const TrainingOptions& options() const final { return options_; }
  const Model& policy() const final { return optimizer_.model(); }
  Cadence cadence() const override;
  MemoryNeeds memory_needs() const override;
  void start() override;
  void carry_position(const Archive& archive) override;
  void carry_tensors(const Archive& archive) override;
  Metrics evaluate(Runner& runner, Dataset& dataset) final;

 protected:
  /// Generates, scores, and estimates advantages.
  virtual Lesson study(const Occasion& occasion) = 0;

  /// The loss on a whole lesson, as one batch, with no update.
  virtual Metrics examine(Runner& runner, const Lesson& lesson) = 0;

  /// Studies the step's next prompts.
  Lesson next_lesson(Step& step);

  /// The step's next prompts.
  Occasion next_occasion(Step& step) const;

  /// The reference's log-probabilities of the completions, flat and on the device, or nothing if there is
  /// none. A GPU works on them while the host goes on to the rewards.
  Tensor start_reference(const Occasion& occasion, const Experience& experience) const;

  /// A lesson's episodes, in an order that is drawn anew for each call.
  std::vector<int64_t> shuffled(const Lesson& lesson);

  const std::shared_ptr<TrainingState> state_;
  const RlOptions options_;
  const PolicyLoss loss_;
  Optimizer optimizer_;
  Reference reference_;
  Collector collector_;

 private:
  Lesson study_and_tell(const Occasion& occasion);

  int64_t shuffles_ = 0;
};

/// [episodes, longest] on the host, from a value for each of the experience's outputs. Absent stays absent.
Tensor by_episode(const Experience& experience, const Tensor& flat);

}  // namespace burnish
