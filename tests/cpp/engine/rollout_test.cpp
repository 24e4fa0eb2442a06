#include <numeric>
#include <set>

#include "burnish/core/numbers.h"
#include "burnish/rollout/scheduler.h"
#include "engine/refusal.h"
#include "engine/tiny.h"

namespace burnish {
namespace {

/// What a session would know of a sequence.
struct Progress {
  std::string prompt;  ///< A name for the pages that it may share.
  int64_t prefill_length = 0;
  int64_t length = 0;
  int64_t final_length = 0;
  int64_t max_length = 0;
};

/// Expects each page that a running sequence attends to to be its own or its prompt's, and nobody else's.
void expect_disjoint_pages(const Scheduler& scheduler, const std::vector<Progress>& all, int64_t page_count,
                           const std::vector<int64_t>& windows) {
  std::map<int64_t, std::string> owners;
  for (const int64_t sequence : scheduler.running()) {
    const Progress& progress = all[sequence];
    const int64_t shared = divide_up(progress.prefill_length, ops::page_tokens);
    const int64_t stored = progress.length - 1;
    const PageLists lists = scheduler.pages(sequence);
    ASSERT_EQ(lists.size(), windows.size());
    for (size_t group = 0; group < lists.size(); ++group) {
      const std::vector<int64_t>& pages = lists[group];
      EXPECT_EQ(std::ssize(pages), shared + divide_up(stored - progress.prefill_length, ops::page_tokens));
      EXPECT_LE(std::ssize(pages), scheduler.table_width());
      const int64_t oldest = windows[group] > 0 ? std::max<int64_t>(stored - windows[group], 0) : 0;
      const int64_t own = oldest - progress.prefill_length;
      for (int64_t index = own < 0 ? oldest / ops::page_tokens : shared + own / ops::page_tokens;
           index < std::ssize(pages); ++index) {
        const std::string owner = index < shared
                                      ? fmt::format("page {} {} of prompt {}", group, index, progress.prompt)
                                      : fmt::format("page {} {} of sequence {}", group, index, sequence);
        EXPECT_EQ(owners.emplace(pages[index], owner).first->second, owner);
        EXPECT_TRUE(pages[index] > 0 && pages[index] < page_count);
      }
    }
  }
}

struct SchedulerCounts {
  int64_t decode_steps = 0;
  int64_t preemptions = 0;
};

/// Drives the scheduler as a session does, until each sequence has its final length or has been `released`.
SchedulerCounts run_to_the_end(Scheduler& scheduler, std::vector<Progress> all, int64_t page_count,
                               int64_t max_running, const std::function<SequenceId()>& released,
                               const std::vector<int64_t>& windows = {0}) {
  SchedulerCounts counts;
  const auto finish_if_done = [&](SequenceId sequence) {
    if (all[sequence].length >= all[sequence].final_length) scheduler.finish(sequence);
  };
  for (int round = 0; !scheduler.empty() && round < 100000; ++round) {
    for (const std::vector<SequenceId>& group : scheduler.schedule_prefills()) {
      for (const SequenceId sequence : group) {
        ++all[sequence].length;
        finish_if_done(sequence);
      }
    }
    if (const SequenceId any = released(); scheduler.contains(any)) scheduler.finish(any);
    scheduler.schedule_decodes();
    int64_t steps = 8;
    for (const SequenceId sequence : scheduler.running())
      steps = std::min(steps, all[sequence].max_length - all[sequence].length);
    for (const SequenceId sequence : scheduler.append_slots(steps)) {
      all[sequence].prefill_length = all[sequence].length;
      all[sequence].prompt = fmt::format("preemption {}", counts.preemptions++);
    }
    const std::vector<SequenceId> running = scheduler.running();
    EXPECT_LE(std::ssize(running), max_running);
    for (const SequenceId sequence : running) all[sequence].length += steps;
    expect_disjoint_pages(scheduler, all, page_count, windows);
    std::ranges::for_each(running, finish_if_done);
    counts.decode_steps += steps;
  }
  EXPECT_TRUE(scheduler.empty()) << "It is stuck.";
  return counts;
}

/// Adds `group` samples of a prompt.
void add_group(Scheduler& scheduler, std::vector<Progress>& all, int64_t length, int64_t group,
               int64_t max_completion, const std::function<int64_t()>& completion) {
  std::vector<SequenceId> sequences(group);
  std::iota(sequences.begin(), sequences.end(), std::ssize(all));
  scheduler.add(length, max_completion - 1, sequences);
  for (int64_t sample = 0; sample < group; ++sample) {
    all.push_back({std::to_string(sequences.front()), length, length,
                   length + std::min(completion(), max_completion), length + max_completion});
  }
}

TEST(Scheduler, FinishesAllWithinItsLimitsAndGivesNoPageTwice) {
  int64_t preemptions = 0;
  for (RandomKey seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const std::vector<int64_t> lengths = random.several(random.between(1, 8), 1, 70);
    const int64_t group = random.between(1, 5);
    const int64_t max_completion = random.between(1, 120);
    const int64_t max_running = random.between(1, 12);
    const std::vector<int64_t> windows =
        seed % 2 == 0 ? std::vector<int64_t>{0} : random.several(random.between(1, 3), 0, 50);
    const PageLayout layout(windows);
    const int64_t page_count = layout.pages_for(std::ranges::max(lengths)) +
                               layout.pages_for(max_completion - 1) + random.between(1, 14);
    Scheduler scheduler(page_count, max_running, layout);
    std::vector<Progress> all;
    for (const int64_t length : lengths) {
      add_group(scheduler, all, length, group, max_completion,
                [&] { return random.between(0, 1) == 0 ? random.between(1, 3) : random.between(1, 200); });
    }
    const auto released = [&] { return random.between(0, 30 * std::ssize(all)); };
    preemptions += run_to_the_end(scheduler, all, page_count, max_running, released, windows).preemptions;
  }
  EXPECT_GT(preemptions, 20);
}

TEST(Scheduler, FillsTheBatchWhenCompletionsAreShortAndPreemptsNoneWhenAllAreLong) {
  // There are pages for four sequences of full length.
  constexpr int64_t page_count = 1 + 4 * 64 + 32;
  for (const bool is_full_length : {false, true}) {
    RandomInts random(1);
    Scheduler scheduler(page_count, /*max_running=*/64);
    std::vector<Progress> all;
    for (int prompt = 0; prompt < 32; ++prompt) {
      add_group(scheduler, all, /*length=*/16, /*group=*/8, /*max_completion=*/1024,
                [&] { return is_full_length ? 1024 : random.between(20, 180); });
    }
    const SchedulerCounts counts = run_to_the_end(scheduler, all, page_count, 64, [] { return -1; });
    EXPECT_EQ(counts.preemptions, 0);
    // Four at a time would take 64 turns of the mean length.
    EXPECT_LE(counts.decode_steps, is_full_length ? 64 * 1024 : 64 * 100 / 3);
  }
}

TEST(Scheduler, NeedsFewPagesForLayersWithAWindow) {
  // Gemma 3 1B has 4 layers of full attention among 26.
  std::vector<BlockSizes> layers(26, {.cache_bytes = 1, .cache_window = 512});
  for (size_t layer = 5; layer < layers.size(); layer += 6) layers[layer].cache_window = 0;
  const CacheGroups groups = group_caches(layers);
  EXPECT_EQ(groups.windows, (std::vector<int64_t>{0, 512, 512, 512, 512, 512, 512}));
  std::set<std::pair<int64_t, int64_t>> places;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const auto [group, buffer] = groups.places[layer];
    EXPECT_TRUE(places.emplace(group, buffer).second && buffer < 4);
    EXPECT_EQ(groups.windows[group], layers[layer].cache_window);
  }
  EXPECT_EQ(PageLayout(groups.windows).pages_for(8192), 512 + 6 * 33);
}

TEST(Scheduler, RefusesACacheTooSmallForOneSequence) {
  EXPECT_TRUE(refuses(
      [] {
        Scheduler(/*page_count=*/3, 4).add(32, 16, {0, 1});
      },
      {"max_completion_length", "memory_budget"}));
}

class Generation : public EachFamily {};
INSTANTIATE_TEST_SUITE_P(Families, Generation, all_families(), family_name);

TEST_P(Generation, ScoresItsTokensAsTheForwardPassDoes) {
  for (const bool fused : {false, true}) {
    const Model model = tiny_model(GetParam(), {.use_fused_kernels = fused});
    GenerationOptions options = tiny_generation();
    options.temperature = 0.7;
    const Samples samples = sample(model, large_limits, nullptr, options);
    Profiler profiler(model.device());
    MemoryLimits limits = large_limits;
    const TokenOutputs scores = ModelRunner(limits, profiler).score(model, samples.sequences, 0.7F);
    EXPECT_LE(ops::relative_error(samples.log_probs, scores.log_probs), 1e-5);
  }
}

TEST_P(Generation, GivesTheSameSamplesUnderAnyLimits) {
  const Model model = tiny_model(GetParam());
  GenerationOptions options = tiny_generation();
  options.repetition_penalty = 1.3;
  const Samples expected = sample(model, large_limits, nullptr, options);
  // Six pages hold only the longest prompt with one completion. A burst pads the rows to a power of two.
  for (const MemoryLimits& limits :
       {MemoryLimits{.micro_batch_tokens = 99,
       .live_sequences = 64,
       .steps_per_sync = 8,
       .cache_bytes = bytes_for(model, 99)},
        MemoryLimits{.micro_batch_tokens = 99,
        .live_sequences = 64,
        .steps_per_sync = 8,
        .cache_bytes = bytes_for(model, 12)},
        MemoryLimits{.micro_batch_tokens = 1,
        .live_sequences = 5,
        .steps_per_sync = 3,
        .cache_bytes = bytes_for(model, 99)},
        MemoryLimits{.micro_batch_tokens = 1, .live_sequences = 64, .cache_bytes = bytes_for(model, 6)}}) {
    const Samples actual = sample(model, limits, nullptr, options);
    EXPECT_EQ(actual.completions, expected.completions);
    EXPECT_LE(ops::relative_error(actual.log_probs, expected.log_probs), 1e-5);
  }
}

TEST_P(Generation, GivesTheSameSamplesWhenSequencesArePreempted) {
  const Model model = tiny_model(GetParam());
  const GenerationOptions options{.num_generations = 12,
                                  .max_completion_length = 30,
                                  .repetition_penalty = 1.2,
                                  .stop_token_ids = {0, 1, 2}};
  Profiler profiler(model.device());
  for (int64_t pages = 6; pages < 18; ++pages) {
    const RandomKey key = pages;
    const std::vector<Episode> expected =
        generate({model, options, large_limits, profiler}, tiny_prompts(), key);
    MemoryLimits limits = large_limits;
    limits.cache_bytes = bytes_for(model, pages);
    limits.steps_per_sync = 1 + pages % 4;
    const std::vector<Episode> actual = generate({model, options, limits, profiler}, tiny_prompts(), key);
    for (size_t index = 0; index < expected.size(); ++index) {
      ASSERT_EQ(actual[index].tokens, expected[index].tokens);
      EXPECT_LE(ops::relative_error(to_tensor(actual[index].log_probs), to_tensor(expected[index].log_probs)),
                1e-5);
    }
  }
  EXPECT_GT(profiler.take_phases()["preemptions"], 0);
}

TEST_P(Generation, GivesTheSameBitsInASessionThatWasKept) {
  const Model model = tiny_model(GetParam());
  const GenerationOptions options = tiny_generation();
  MemoryLimits limits = large_limits;
  limits.steps_per_sync = 4;
  Profiler profiler(model.device());
  Tape kept_tape;
  std::unique_ptr<GenerationSession> kept;
  const std::vector<Tokens> all = tiny_prompts();
  RandomKey key = 0;
  // The rollouts grow, stay the same and shrink.
  for (const size_t count : {size_t{1}, all.size(), all.size(), size_t{2}}) {
    const auto prompts = std::span(all).first(count);
    Tape new_tape;
    const std::vector<Episode> expected =
        generate({model, options, limits, profiler, &new_tape}, prompts, ++key);
    const std::vector<Episode> actual =
        generate({model, options, limits, profiler, &kept_tape}, prompts, key, &kept);
    ASSERT_NE(kept, nullptr);
    std::vector<Sequence> sequences;
    for (size_t index = 0; index < expected.size(); ++index) {
      EXPECT_EQ(actual[index].tokens, expected[index].tokens);
      EXPECT_EQ(actual[index].log_probs, expected[index].log_probs);
      sequences.push_back(actual[index].sequence());
    }
    EXPECT_TRUE(
        all_agree(pass_results(model, sequences, limits, &kept_tape), pass_results(model, sequences)));
  }
  limits.activation_bytes =
      limits.micro_batch_tokens * model.layer_count() * model.max_layer_sizes().record_bytes;
  generate({model, options, limits, profiler, &kept_tape}, all, key, &kept);
  EXPECT_EQ(kept, nullptr) << "Training needs the cache's memory.";
}

TEST_P(Generation, EndsAtTheFirstStopTokenOrTheLength) {
  const GenerationOptions options = tiny_generation();
  const auto stops = [&](Token token) { return options.stop_token_ids.contains(token); };
  std::set<bool> endings;
  for (const Tokens& tokens : sample(tiny_model(GetParam())).completions) {
    EXPECT_TRUE(std::none_of(tokens.begin(), tokens.end() - 1, stops));
    EXPECT_TRUE(stops(tokens.back()) || std::ssize(tokens) == options.max_completion_length);
    endings.insert(stops(tokens.back()));
  }
  EXPECT_EQ(endings.size(), 2) << "These samples should end in both ways.";
}

TEST_P(Generation, LeavesATapeThatTrainsAsTheForwardPassDoes) {
  for (const ModelOptions& options : {ModelOptions{}, ModelOptions{.lora = tiny_adapter()}}) {
    const Model model = tiny_model(GetParam(), options);
    const NamedTensors expected = pass_results(model, sample(model).sequences);
    MemoryLimits limits = large_limits;
    limits.micro_batch_tokens = 70;
    limits.live_sequences = 7;
    limits.steps_per_sync = 8;
    std::set<int64_t> depths;
    // The rollout has between 300 and 400 rows, so each step adds at most a layer.
    for (int64_t rows = 300; rows <= 1500; rows += 200) {
      limits.tape_bytes = rows * model.max_layer_sizes().record_bytes;
      limits.recompute_all = rows == 700;
      Tape tape;
      const Samples samples = sample(model, limits, &tape);
      EXPECT_TRUE(all_agree(pass_results(model, samples.sequences, limits, &tape), expected))
          << tape.layers();
      depths.insert(tape.layers());
    }
    EXPECT_EQ(std::ssize(depths), tiny_layers);
  }
}

/// Runs episodes of several turns, inserting `inserted` after each turn that ends with a stop token.
std::vector<Episode> extend_turns(const GenerationSetup& setup, const Tokens& inserted,
                                  const std::vector<int64_t>& expected_prompt_lengths = {}) {
  GenerationSession session(setup, expected_prompt_lengths);
  RandomKey key = 0;
  for (const Tokens& prompt : tiny_prompts()) {
    session.add(prompt, {key, key + 1});
    key += 2;
  }
  std::vector<Episode> episodes(key);
  while (session.has_unfinished()) {
    for (const SequenceId sequence : session.step()) {
      if (!session.episode(sequence).stopped || !session.extend(sequence, inserted))
        episodes[sequence] = session.release(sequence);
    }
  }
  return episodes;
}

TEST_P(Generation, ScoresTheSampledTokensOfEveryTurnAsTheForwardPassDoes) {
  const Model model = tiny_model(GetParam());
  const GenerationOptions options{.max_completion_length = 30, .stop_token_ids = {0, 1, 2, 3, 4, 5, 6, 7}};
  const Tokens inserted{9, 9, 9};
  Profiler profiler(model.device());
  MemoryLimits limits = large_limits;
  limits.cache_bytes = 1 << 22;
  const std::vector<Episode> episodes = extend_turns({model, options, limits, profiler}, inserted);
  int64_t inserted_tokens = 0;
  for (const Episode& episode : episodes) {
    EXPECT_LE(episode.completion_length(), options.max_completion_length);
    for (int64_t index = 0; index < episode.completion_length(); ++index) {
      inserted_tokens += episode.is_sampled[index] ? 0 : 1;
      EXPECT_TRUE(episode.is_sampled[index] || episode.completion()[index] == 9);
    }
    const Tensor scored =
        ModelRunner(limits, profiler).score(model, std::array{episode.sequence()}).log_probs;
    EXPECT_LE(ops::relative_error(to_tensor(episode.log_probs), scored), 1e-5);
  }
  EXPECT_GT(inserted_tokens, 8 * std::ssize(inserted));

  // The other sequences in the batch, and the order in which turns finish, change no token.
  limits.live_sequences = 3;
  limits.steps_per_sync = 4;
  limits.cache_bytes = bytes_for(model, 9);
  const std::vector<Episode> again = extend_turns({model, options, limits, profiler}, inserted);
  for (size_t index = 0; index < episodes.size(); ++index)
    EXPECT_EQ(again[index].tokens, episodes[index].tokens);
}

TEST_P(Generation, FillsATapeOverSeveralTurnsOrReleasesOneThatOverflows) {
  const Model model = tiny_model(GetParam());
  const GenerationOptions options{.max_completion_length = 30, .stop_token_ids = {0, 1, 2, 3, 4, 5, 6, 7}};
  Profiler profiler(model.device());
  for (const size_t expected_prompts : {1, 20}) {
    Tape tape;
    std::vector<Sequence> sequences;
    for (const Episode& episode : extend_turns({model, options, large_limits, profiler, &tape}, {9},
                                               std::vector<int64_t>(expected_prompts, 33)))
      sequences.push_back(episode.sequence());
    EXPECT_EQ(tape.layers() > 0, expected_prompts == 20);
    EXPECT_TRUE(
        all_agree(pass_results(model, sequences, large_limits, &tape), pass_results(model, sequences)));
  }
}

TEST(GenerationSession, HasRoomForEveryTurnOfTheSequenceThatItWasSizedFor) {
  const Model model = tiny_model("llama");
  Profiler profiler(model.device());
  GenerationOptions options{.num_generations = 1};
  for (Token token = 0; token < tiny_vocabulary; ++token) options.stop_token_ids.insert(token);
  for (const int64_t prompt_length : {15, 16, 17}) {
    for (options.max_completion_length = 31; options.max_completion_length <= 34;
         ++options.max_completion_length) {
      GenerationSession session({model, options, large_limits, profiler}, {prompt_length});
      session.add(Tokens(prompt_length, 1), {5});
      do {
        ASSERT_EQ(session.step().size(), 1);
      } while (session.extend(0, {2}));
      EXPECT_GE(session.episode(0).completion_length(), options.max_completion_length - 1);
    }
  }
}

TEST(GenerationSession, RefusesBadInputWithoutHarmToOtherSequences) {
  const Model model = tiny_model("llama");
  const GenerationOptions options{.max_completion_length = 2};
  Profiler profiler(model.device());
  GenerationSession session({model, options, large_limits, profiler}, {3});
  session.add({1, 2, 3}, {5});
  EXPECT_TRUE(refuses([&] { session.add({1, 999}, {6}); }, {"999", "vocabulary"}));
  EXPECT_EQ(session.step(), std::vector<SequenceId>{0});
  EXPECT_TRUE(refuses([&] { session.extend(0, {999}); }, {"999", "vocabulary"}));
  EXPECT_EQ(session.release(0).completion_length(), 2);
  EXPECT_TRUE(refuses([&] { session.release(0); }, {"no sequence 0"}));
}

TEST(GenerationSession, LetsTheCallbackReleaseSequencesAndRefusesToGoOnAfterAFailedStep) {
  const Model model = tiny_model("llama");
  const GenerationOptions options{.max_completion_length = 2};
  Profiler profiler(model.device());
  std::optional<GenerationSession> session;
  const auto on_token = [&](SequenceId sequence, Token /*token*/) {
    require(sequence < 3, "The callback failed.");
    if (sequence != 0 || session->episode(0).completion_length() < 2) return;
    session->release(0);
    session->release(1);
  };
  session.emplace(GenerationSetup{model, options, large_limits, profiler, nullptr, {}, on_token},
                  std::vector<int64_t>{3});
  session->add({1, 2, 3}, {5, 6, 7});
  EXPECT_EQ(session->step(), std::vector<SequenceId>{2});
  session->add({1, 2, 3}, {8});
  EXPECT_TRUE(refuses([&] { session->step(); }, {"The callback failed."}));
  EXPECT_TRUE(refuses([&] { session->step(); }, {"new session"}));
}

TEST(GenerationSession, ReleasesAnUnfinishedSequenceButDoesNotExtendIt) {
  const Model model = tiny_model("llama");
  const GenerationOptions options{.max_completion_length = 20};
  Profiler profiler(model.device());
  GenerationSession session({model, options, large_limits, profiler}, {3});
  const SequenceId sequence = session.add({1, 2, 3}, {5}).front();
  EXPECT_TRUE(session.step().empty());
  EXPECT_TRUE(refuses([&] { session.extend(sequence, {4}); }, {"before its turn is finished"}));
  EXPECT_EQ(session.release(sequence).completion_length(), 2);
  EXPECT_FALSE(session.has_unfinished());
}

}  // namespace
}  // namespace burnish
