#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "burnish/rollout/episode.h"

namespace burnish {

/// An environment's reply to a turn.
struct Observation {
  int64_t episode = 0;
  std::optional<Tokens> tokens;  ///< To insert before the next turn. Without them, the episode ends.
};

/// Carries replies to the generation loop, from any thread.
class ObservationQueue {
 public:
  void push(Observation observation);

  /// Makes generation throw, for when a reply will never come.
  void cancel();

  /// Returns the replies so far, by episode. It first waits a short time for there to be `count` of them.
  std::vector<Observation> take(int64_t count);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Observation> observations_;
  bool is_cancelled_ = false;
};

/// A turn that has ended, at a stop or at the length limit. The references last only for the call.
struct Turn {
  int64_t index = 0;  ///< The episode's, among those of all replicas.
  const Episode& episode;
  std::span<const Token> tokens;  ///< Those of this turn.
  int64_t room = 0;               ///< A reply with more tokens ends the episode, and is not inserted.
};

/// What the model acts on in its episodes. While one episode waits for a reply, the others go on.
class Environment {
 public:
  virtual ~Environment() = default;

  /// Starts a rollout, on every rank. `rows` has each episode's row of the dataset. This rank is to answer
  /// the episodes `own`, which is empty on a pipeline's later stages. It may return a new prompt for each of
  /// them.
  virtual std::vector<Tokens> reset(const std::vector<int64_t>& /*rows*/, Range /*own*/) { return {}; }

  /// Must push one reply, at once or later. Generation waits while this call runs.
  virtual void step(const Turn& turn, const std::shared_ptr<ObservationQueue>& replies) = 0;

  /// If not, `step` is never called, and each episode is one turn.
  virtual bool is_multi_turn() const { return true; }

  /// Whether a turn's tokens so far end it, as a stop string does. All stages of a pipeline ask.
  virtual bool ends_turn(std::span<const Token> /*tokens*/) { return false; }

  /// Calls `generation`, perhaps on another thread so that this one is free to run tools.
  virtual void run(const std::function<void()>& generation, ObservationQueue& /*replies*/) { generation(); }

  /// May replace generation in a trainer, by returning the same episode for each row on all ranks. The
  /// trainer computes their `log_probs`.
  virtual std::vector<Episode> rollouts(const std::vector<int64_t>& /*rows*/) { return {}; }
};

}  // namespace burnish
