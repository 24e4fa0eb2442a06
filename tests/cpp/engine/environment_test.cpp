#include <thread>

#include "engine/refusal.h"
#include "engine/repeating_environment.h"

namespace burnish {
namespace {

class Turns : public EachFamily {};
INSTANTIATE_TEST_SUITE_P(Families, Turns, all_families(), family_name);

void expect_same_episodes(const std::vector<Episode>& actual, const std::vector<Episode>& expected) {
  for (size_t index = 0; index < expected.size(); ++index) {
    ASSERT_EQ(actual[index].tokens, expected[index].tokens);
    EXPECT_EQ(actual[index].is_sampled, expected[index].is_sampled);
    EXPECT_LE(ops::relative_error(to_tensor(actual[index].log_probs), to_tensor(expected[index].log_probs)),
              1e-5);
  }
}

TEST_P(Turns, KeepingTheCacheEqualsPrefillingEachTurnUnderAnyLimits) {
  for (const bool fused : {false, true}) {
    const Model model = tiny_model(GetParam(), {.use_fused_kernels = fused});
    const std::vector<Episode> expected = run_turns(model, large_limits, /*keeps_cache=*/false).episodes;
    for (const int64_t pages : fused ? std::vector<int64_t>{200, 9, 11, 16} : std::vector<int64_t>{200}) {
      MemoryLimits limits = large_limits;
      limits.cache_bytes = bytes_for(model, pages);
      limits.steps_per_sync = 1 + pages % 4;
      limits.micro_batch_tokens = pages;
      const TurnResults actual = run_turns(model, limits, /*keeps_cache=*/true, nullptr, /*delay=*/pages % 7);
      expect_same_episodes(actual.episodes, expected);
    }
  }
}

TEST_P(Turns, TheTapeCoversWholeEpisodes) {
  const Model model = tiny_model(GetParam());
  for (const bool keeps_cache : {true, false}) {
    MemoryLimits limits = large_limits;
    limits.steps_per_sync = 4;
    Tape tape;
    const std::vector<Sequence> sequences =
        run_turns(model, limits, keeps_cache, &tape, /*delay=*/2).sequences;
    EXPECT_EQ(tape.layers(), model.config().long_rope_threshold() > 0 ? 0 : tiny_layers - 1);
    EXPECT_TRUE(all_agree(pass_results(model, sequences, limits, &tape), pass_results(model, sequences)));
  }
}

TEST(Environment, EachTokenGoesThroughTheModelOnce) {
  const Model model = tiny_model("llama");
  const TurnResults kept = run_turns(model, large_limits, /*keeps_cache=*/true);
  int64_t tokens = 0;
  for (const Episode& episode : kept.episodes) tokens += episode.completion_length();
  for (const Tokens& prompt : tiny_prompts()) tokens += std::ssize(prompt);
  double per_token = 0;
  for (int64_t block = 0; block < model.block_count(); ++block)
    per_token += static_cast<double>(model.block(block).sizes().forward_flops);
  EXPECT_LE(kept.flops, per_token * static_cast<double>(tokens));
  EXPECT_GT(run_turns(model, large_limits, /*keeps_cache=*/false).flops,
            per_token * static_cast<double>(tokens));
}

TEST(Environment, AWaitingEpisodeGivesUpItsPagesToOneThatRuns) {
  Scheduler scheduler(/*page_count=*/6, /*max_running=*/2);
  scheduler.add(/*prompt_length=*/16, /*completion_tokens=*/32, {0, 1});
  scheduler.add(/*prompt_length=*/16, /*completion_tokens=*/16, {2});
  scheduler.schedule_prefills();
  scheduler.schedule_decodes();
  scheduler.append_slots(16);
  scheduler.pause(0, /*tokens=*/32, /*can_rewind=*/false);
  scheduler.pause(1, /*tokens=*/30, /*can_rewind=*/true);
  EXPECT_TRUE(scheduler.schedule_prefills().empty()) << "Paused sequences keep their places.";
  EXPECT_TRUE(scheduler.resume(1, /*tokens=*/34));
  EXPECT_TRUE(scheduler.is_paused(0));
  EXPECT_TRUE(scheduler.append_slots(1).empty());
  EXPECT_FALSE(scheduler.contains(0));
}

/// Replies from other threads, and gives each episode a prompt of its own.
class ThreadedEnvironment final : public Environment {
 public:
  std::vector<Tokens> reset(const std::vector<int64_t>& rows, Range own) override {
    std::vector<Tokens> prompts;
    for (int64_t episode = own.first; episode < own.end; ++episode)
      prompts.push_back({static_cast<Token>(rows[episode]), static_cast<Token>(episode)});
    return prompts;
  }

  bool ends_turn(std::span<const Token> tokens) override { return tokens.size() == 2; }

  void step(const Turn& turn, const std::shared_ptr<ObservationQueue>& replies) override {
    const int64_t episode = turn.index + offset;
    threads_.emplace_back([=] { replies->push({episode, Tokens{9}}); });
  }

  int64_t offset = 0;

 private:
  std::vector<std::jthread> threads_;
};

TEST(Environment, SetsPromptsEndsTurnsAndRepliesFromAnyThread) {
  const Model model = tiny_model("llama");
  const GenerationOptions options{.num_generations = 2, .max_completion_length = 6};
  Profiler profiler(model.device());
  ThreadedEnvironment environment;
  const GenerationSetup setup{model, options, large_limits, profiler, nullptr, {}, {}, false, &environment};
  const std::vector<Episode> episodes = generate(setup, tiny_prompts(), /*key=*/1);
  for (Token index = 0; index < 8; ++index) {
    const Episode& episode = episodes[index];
    EXPECT_EQ(Tokens(episode.tokens.begin(), episode.tokens.begin() + 2), (Tokens{index / 2, index}));
    EXPECT_EQ(episode.is_sampled, (std::vector<bool>{true, true, false, true, true, false}));
    EXPECT_FALSE(episode.stopped);
  }
  environment.offset = 8;
  EXPECT_TRUE(refuses([&] { generate(setup, tiny_prompts(), /*key=*/1); }, {"was not waiting"}));
}

}  // namespace
}  // namespace burnish
