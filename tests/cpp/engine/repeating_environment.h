#pragma once

#include <chrono>
#include <thread>

#include "engine/tiny.h"

namespace burnish {

/// Inserts tokens after each turn that stops: none, a few, or more than a sliding window's pages hold. An odd
/// episode's reply takes `delay` milliseconds.
class RepeatingEnvironment final : public Environment {
 public:
  explicit RepeatingEnvironment(int64_t delay) : delay_(delay) {}

  void step(const Turn& turn, const std::shared_ptr<ObservationQueue>& replies) override {
    constexpr std::array<int64_t, 5> lengths{1, 3, 35, 0, 2};
    const int64_t length = lengths[(turn.index + std::ssize(turn.episode.tokens)) % lengths.size()];
    Observation reply{turn.index};
    if (turn.episode.stopped) reply.tokens = RandomInts(length).tokens(length, tiny_vocabulary);
    if (delay_.count() == 0 || turn.index % 2 == 0) return replies->push(reply);
    threads_.emplace_back([=, delay = delay_] {
      std::this_thread::sleep_for(delay);
      replies->push(reply);
    });
  }

 private:
  std::chrono::milliseconds delay_;
  std::vector<std::jthread> threads_;
};

struct TurnResults {
  std::vector<Episode> episodes;
  std::vector<Sequence> sequences;
  double flops = 0;
};

inline TurnResults run_turns(const Model& model, const MemoryLimits& limits, bool keeps_cache,
                             Tape* tape = nullptr, int64_t delay = 0, int64_t length = 70) {
  const GenerationOptions options{.num_generations = 2,
                                  .max_completion_length = length,
                                  .keep_episode_cache = keeps_cache,
                                  .stop_token_ids = {0, 1, 2, 3, 4, 5, 6, 7}};
  Profiler profiler(model.device());
  RepeatingEnvironment environment(delay);
  TurnResults results{
      generate({model, options, limits, profiler, tape, {}, {}, /*records_routing=*/true, &environment},
               tiny_prompts(), /*key=*/3)};
  for (const Episode& episode : results.episodes)
    results.sequences.emplace_back(episode.sequence()).expert_picks = episode.picks_tensor(model);
  results.flops = profiler.flops();
  return results;
}

}  // namespace burnish
