#include "burnish/rollout/turns.h"

#include <set>

#include "burnish/rollout/pipeline_decode.h"

namespace burnish {
namespace {

/// Only a pipeline's first stage talks to the environment. This runs `work` there, and gives all stages its
/// result or its error.
std::vector<Observation> on_first_stage(const Mesh& mesh,
                                        const std::function<std::vector<Observation>(bool is_first)>& work) {
  std::vector<Observation> observations;
  run_on_all_stages(mesh, [&] { observations = work(mesh.pipeline.rank() == 0); });
  if (!mesh.is_pipeline()) return observations;
  std::vector<int32_t> words{static_cast<int32_t>(observations.size())};
  for (const auto& [episode, tokens] : observations) {
    words.insert(words.end(),
                 {static_cast<int32_t>(episode), tokens ? static_cast<int32_t>(tokens->size()) : -1});
    if (tokens) words.insert(words.end(), tokens->begin(), tokens->end());
  }
  words = to_vector<int32_t>(mesh.pipeline.gather(to_tensor(words), "sharing observations").front());
  auto next = words.begin();
  observations.assign(*next++, {});
  for (Observation& observation : observations) {
    observation.episode = *next++;
    if (const int32_t size = *next++; size >= 0) {
      observation.tokens.emplace(next, next + size);
      next += size;
    }
  }
  return observations;
}

class TurnLoop {
 public:
  TurnLoop(GenerationSession& session, const GenerationSetup& setup, Range episodes)
      : session_(session), setup_(setup), first_(episodes.first), episodes_(episodes.size()) {}

  std::vector<Episode> run() && {
    Environment* environment = setup_.environment;
    if (environment && environment->is_multi_turn()) {
      environment->run([&] { run_turns(); }, *replies_);
    } else {
      while (session_.has_unfinished()) {
        for (const SequenceId sequence : session_.step()) end(sequence);
      }
    }
    return std::move(episodes_);
  }

 private:
  void run_turns() {
    while (session_.has_unfinished() || !waiting_.empty()) {
      const bool must_wait = setup_.is_deterministic && !waiting_.empty();
      const std::vector<SequenceId> finished = must_wait ? std::vector<SequenceId>() : session_.step();
      waiting_.insert(finished.begin(), finished.end());
      const auto ask = [&](bool is_first) {
        return is_first ? exchange(finished) : std::vector<Observation>();
      };
      for (Observation& reply : on_first_stage(setup_.mesh, ask)) received_.push_back(std::move(reply));
      if (setup_.is_deterministic && received_.size() < waiting_.size()) continue;
      std::ranges::sort(received_, {}, &Observation::episode);
      for (const Observation& reply : std::exchange(received_, {})) apply(reply);
    }
  }

  /// Sends the finished turns, and returns any replies. It waits for one only if there is nothing else to do.
  std::vector<Observation> exchange(const std::vector<SequenceId>& finished) const {
    for (const SequenceId sequence : finished) {
      setup_.environment->step(
          {first_ + sequence, session_.episode(sequence), session_.turn(sequence), session_.room(sequence)},
          replies_);
    }
    const int64_t missing = std::ssize(waiting_) - std::ssize(received_);
    if (setup_.is_deterministic) return replies_->take(missing);
    const bool is_idle = !session_.is_decoding() && (finished.empty() || !session_.has_unfinished());
    return replies_->take(is_idle && missing > 0 ? 1 : 0);
  }

  void apply(const Observation& reply) {
    const SequenceId sequence = reply.episode - first_;
    require(waiting_.erase(sequence) == 1, "The environment replied to episode {}, which was not waiting.",
            reply.episode);
    if (!reply.tokens || !session_.extend(sequence, *reply.tokens)) end(sequence);
  }

  void end(SequenceId sequence) { episodes_[sequence] = session_.release(sequence); }

  GenerationSession& session_;
  const GenerationSetup& setup_;
  int64_t first_;
  std::vector<Episode> episodes_;
  std::set<SequenceId> waiting_;
  std::vector<Observation> received_;
  std::shared_ptr<ObservationQueue> replies_ = std::make_shared<ObservationQueue>();
};

}  // namespace

std::vector<Episode> run_episodes(GenerationSession& session, const GenerationSetup& setup, Range episodes) {
  return TurnLoop(session, setup, episodes).run();
}

std::vector<Tokens> reset_environment(const GenerationSetup& setup, const std::vector<int64_t>& rows,
                                      Range own) {
  const auto reset = [&](bool is_first) {
    std::vector<Observation> prompts;
    for (Tokens& prompt : setup.environment->reset(rows, is_first ? own : Range()))
      prompts.push_back({.tokens = std::move(prompt)});
    return prompts;
  };
  std::vector<Tokens> prompts;
  for (Observation& prompt : on_first_stage(setup.mesh, reset))
    prompts.push_back(std::move(prompt.tokens).value_or(Tokens()));
  require(prompts.empty() || std::ssize(prompts) == own.size(),
          "The environment gave {} prompts for {} episodes.", prompts.size(), own.size());
  return prompts;
}

}  // namespace burnish
