#include <set>

#include "burnish/core/numbers.h"
#include "burnish/rollout/scheduler.h"
#include "engine/refusal.h"
#include "engine/tiny.h"

namespace burnish {
namespace {

/// Expects each page of a live sequence to be its own or its prompt's, and nobody else's.
void expect_pages_apart(const Scheduler& scheduler, const Scheduler::Demand& demand) {
  std::map<int64_t, std::string> holders;
  for (const int64_t sequence : scheduler.live()) {
    const int64_t prompt = sequence / demand.group;
    const int64_t shared = divide_up(demand.prompt_lengths[prompt], ops::page_tokens);
    const std::vector<int64_t> pages = scheduler.pages(sequence);
    EXPECT_EQ(std::ssize(pages), shared + divide_up(demand.own_tokens, ops::page_tokens));
    EXPECT_LE(std::ssize(pages), scheduler.table_width());
    for (int64_t place = 0; place < std::ssize(pages); ++place) {
      const std::string holder = place < shared ? fmt::format("page {} of prompt {}", place, prompt)
                                                : fmt::format("page {} of sequence {}", place, sequence);
      EXPECT_EQ(holders.emplace(pages[place], holder).first->second, holder);
      EXPECT_TRUE(pages[place] > 0 && pages[place] < scheduler.page_count());
    }
  }
}

TEST(Scheduler, FinishesAllWithinItsLimitsAndGivesNoPageTwice) {
  for (RandomKey seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Scheduler::Demand demand{draws.several(draws.between(1, 8), 1, 70), draws.between(1, 5),
                                   draws.between(0, 40)};
    const int64_t most_live = draws.between(1, 12);
    const int64_t most_pages = Scheduler(demand, 1, 1000).table_width() + draws.between(1, 25);
    Scheduler scheduler(demand, most_live, most_pages);
    ASSERT_LE(scheduler.page_count(), most_pages);

    std::set<int64_t> finished;
    const auto finish = [&](int64_t sequence) {
      EXPECT_TRUE(finished.insert(sequence).second);
      scheduler.finish(sequence);
    };
    for (int round = 0; !scheduler.done(); ++round) {
      ASSERT_LT(round, 100) << "It is stuck.";
      for (const int64_t prompt : scheduler.admit_prompts()) {
        // A sequence whose first token stops it never becomes live.
        if (draws.between(0, 2) == 0) finish(prompt * demand.group + draws.between(0, demand.group - 1));
      }
      scheduler.start_waiting();
      const std::vector<int64_t>& live = scheduler.live();
      ASSERT_LE(std::ssize(live), most_live);
      ASSERT_TRUE(std::is_sorted(live.begin(), live.end()));
      expect_pages_apart(scheduler, demand);
      if (!live.empty()) finish(live[draws.between(0, std::ssize(live) - 1)]);
    }
    ASSERT_EQ(std::ssize(finished), std::ssize(demand.prompt_lengths) * demand.group);
  }
}

TEST(Scheduler, RefusesACacheTooSmallForOneSequence) {
  EXPECT_TRUE(refuses(
      [] {
        return Scheduler({{32}, 2, 16}, 4, 3);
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
    const Samples samples = sample(model, roomy, nullptr, options);
    Meter meter(model.device());
    Limits limits = roomy;
    const Scores scores = Runner(limits, meter).score(model, samples.sequences, 0.7F);
    EXPECT_LE(ops::relative_error(samples.log_probs, scores.log_probs), 1e-5);
  }
}

TEST_P(Generation, GivesTheSameSamplesUnderAnyLimits) {
  const Model model = tiny_model(GetParam());
  GenerationOptions options = tiny_generation();
  options.repetition_penalty = 1.3;
  const Samples expected = sample(model, roomy, nullptr, options);
  const int64_t page_bytes = cache_bytes(model) * ops::page_tokens;
  // Six pages hold only the longest prompt with one completion. A burst pads the rows to a power of two.
  for (const Limits& limits :
       {Limits{.micro_batch_tokens = 99,
       .live_sequences = 64,
       .decode_burst = 8,
       .cache_bytes = 99 * page_bytes},
        Limits{.micro_batch_tokens = 99,
        .live_sequences = 64,
        .decode_burst = 8,
        .cache_bytes = 12 * page_bytes},
        Limits{
            .micro_batch_tokens = 1, .live_sequences = 5, .decode_burst = 3, .cache_bytes = 99 * page_bytes},
        Limits{.micro_batch_tokens = 1, .live_sequences = 64, .cache_bytes = 6 * page_bytes}}) {
    const Samples actual = sample(model, limits, nullptr, options);
    EXPECT_EQ(actual.completions, expected.completions);
    EXPECT_LE(ops::relative_error(actual.log_probs, expected.log_probs), 1e-5);
  }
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
    Limits limits = roomy;
    limits.micro_batch_tokens = 70;
    limits.live_sequences = 7;
    limits.decode_burst = 8;
    std::set<int64_t> depths;
    // The rollout has between 300 and 400 rows, so each step adds at most a layer.
    for (int64_t rows = 300; rows <= 1500; rows += 200) {
      limits.tape_bytes = rows * record_bytes(model);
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

}  // namespace
}  // namespace burnish
