#pragma once

#include <deque>

#include "burnish/algo/rl.h"

namespace burnish {

struct ReplayOptions : RlOptions {
  ReferenceOptions reference;
  double beta = 0;
  int64_t num_iterations = 1;
  double epsilon = 0.2;
  std::optional<double> epsilon_high;

  void visit(OptionVisitor& visit);
  void check() const;
};

/// TRL's way through a rollout: it is cut into batches, which are served `num_iterations` times over, and a
/// step is one update on the next `gradient_accumulation_steps` of them.
class Replaying : public Rl {
 public:
  Replaying(const ReplayOptions& options, const Models& models, const PolicyLoss& loss, bool fills_tape);

  Cadence cadence() const final;
  void start() final;
  void carry_position(const Archive& archive) final;
  Metrics step(Step& step) final;

 protected:
  /// Counts of the tokens that have a loss.
  struct Counts {
    float episode = 0;
    float batch = 0;
    float mean_batch = 0;  ///< Over the rollout.
    float episodes_in_batch = 0;
  };

  /// The weight of each of an episode's tokens in its batch's loss.
  virtual float token_weight(const Counts& counts) const = 0;

 private:
  using EpisodeBatch = std::vector<int64_t>;

  /// A step's share of one lesson.
  struct Portion {
    std::shared_ptr<Lesson> lesson;
    std::vector<Draw> draws;
    Metrics metrics;
  };

  Metrics examine(Runner& runner, const Lesson& lesson) final;
  std::vector<Portion> next_portions(Step& step);
  void queue_batches();
  void add_draws(std::vector<Draw>& draws, const Lesson& lesson, const EpisodeBatch& batch,
                 float share) const;

  int64_t iterations_;
  std::shared_ptr<Lesson> lesson_;
  std::deque<EpisodeBatch> queue_;
  int64_t served_ = 0;
};

}  // namespace burnish
