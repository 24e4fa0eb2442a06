// What surrounds a step: the order of the data, the memory plan, and a whole run with no Python.

#include <numeric>
#include <set>

#include "burnish/algo/grpo.h"
#include "burnish/algo/trainers.h"
#include "burnish/train/bins.h"
#include "engine/refusal.h"
#include "engine/tiny.h"

namespace burnish {
namespace {

using Rows = std::vector<int64_t>;

Rows first_rows(int64_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

TEST(Bins, HoldEveryItemOnceAndNoTwoCouldBeJoined) {
  for (RandomKey seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const int64_t capacity = draws.between(1, 50);
    const std::vector<int64_t> lengths = draws.several(draws.between(0, 40), 1, capacity);
    Rows items;
    std::vector<int64_t> loads;
    for (const Rows& bin : best_fit_bins(lengths, capacity)) {
      int64_t load = 0;
      for (const int64_t item : bin) load += lengths.at(items.emplace_back(item));
      ASSERT_LE(load, capacity);
      for (const int64_t other : loads) ASSERT_GT(load + other, capacity);
      loads.push_back(load);
    }
    std::sort(items.begin(), items.end());
    ASSERT_EQ(items, first_rows(std::ssize(lengths)));
  }
}

TEST(Bins, GiveEachItemTheTightestFit) {
  EXPECT_EQ(best_fit_bins({1, 4, 7, 5}, 10), (std::vector<Rows>{{2}, {3, 1, 0}}));
}

/// Row `r` is a prompt of `r + 1` tokens, and a completion is rewarded for its share of even tokens.
class EvenTokens final : public PromptDataset {
 public:
  explicit EvenTokens(int64_t count, bool streams = false) : count_(count), streams_(streams) {}

  std::optional<int64_t> size() const override { return streams_ ? std::nullopt : std::optional(count_); }

  std::vector<Example> fetch(const Rows& rows) override {
    std::vector<Example> examples;
    for (const int64_t row : rows) {
      if (row < count_) examples.push_back({{{.tokens = Draws(row).tokens(row + 1, tiny_vocabulary)}}});
    }
    return examples;
  }

  std::vector<std::vector<float>> rewards(const Rows& /*rows*/,
                                          const std::vector<Tokens>& completions) override {
    std::vector<std::vector<float>> shares(completions.size());
    std::transform(completions.begin(), completions.end(), shares.begin(), [](const Tokens& tokens) {
      return to_vector<float>(to_tensor(tokens).remainder(2).eq(0).to(at::kFloat).mean());
    });
    return shares;
  }

 private:
  int64_t count_;
  bool streams_;
};

Rows take_rows(Feed& feed, int64_t count, int64_t unit = 1) {
  Rows rows;
  for (const Example& example : feed.take(count, unit)) {
    EXPECT_EQ(std::ssize(example.sequences.at(0).tokens), example.row + 1);
    rows.push_back(example.row);
  }
  return rows;
}

TEST(Feed, ShufflesEachEpochAfreshFromItsSeed) {
  EvenTokens dataset(23);
  for (const auto kind : {RowOrder::Kind::reseeded, RowOrder::Kind::continued, RowOrder::Kind::by_length}) {
    Feed feed(dataset, {kind, 5, 2});
    Feed again(dataset, {kind, 5, 2});
    Feed other(dataset, {kind, 50, 2});
    std::set<Rows> orders;
    for (int epoch = 0; epoch < 3; ++epoch) {
      const Rows rows = take_rows(feed, 23);
      EXPECT_TRUE(std::is_permutation(rows.begin(), rows.end(), first_rows(23).begin()));
      EXPECT_EQ(take_rows(again, 23), rows);
      EXPECT_NE(take_rows(other, 23), rows);
      EXPECT_TRUE(orders.insert(rows).second);
      EXPECT_TRUE(kind != RowOrder::Kind::by_length || std::is_sorted(rows.rend() - 4, rows.rend()));
    }
  }
}

TEST(Feed, EndsAnEpochOnWholeUnitsForTablesAndStreams) {
  for (const bool streams : {false, true}) {
    EvenTokens dataset(7, streams);
    Feed feed(dataset, {});
    EXPECT_EQ(take_rows(feed, 4, 2), (Rows{0, 1, 2, 3}));
    EXPECT_EQ(take_rows(feed, 4, 2), (Rows{4, 5}));
    EXPECT_EQ(take_rows(feed, 2, 2), (Rows{0, 1}));
    feed.end_epoch();
    EXPECT_EQ(take_rows(feed, 9), first_rows(7));
    EXPECT_TRUE(refuses([&] { feed.take(8, 8); }, {"fewer rows", "8"}));
  }
}

TEST(MemoryPlan, NeverGivesOutMoreThanTheBudget) {
  const std::array models{tiny_model("llama"), tiny_model("gpt2", {.bf16 = true}),
                          tiny_model("qwen3", {.lora = tiny_adapter()})};
  for (RandomKey seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Model& model = models[seed % models.size()];
    const int64_t budget = draws.between(1'500'000, 3'000'000) << draws.between(0, 6);
    const MemoryPlan plan = plan_memory(
        {.models = {&model}, .generated_tokens = draws.between(0, 4) * 500, .fills_tape = seed % 2 == 0},
        {.memory_budget = budget});
    const Limits& limits = plan.limits;
    const int64_t logit_bytes = limits.head_chunk_tokens * tiny_vocabulary * 4;
    const int64_t held = plan.state.total() + limits.tape_bytes;
    ASSERT_LE(held + logit_bytes + std::max(limits.activation_bytes, limits.cache_bytes), budget);
    ASSERT_GT(std::min({limits.activation_bytes, limits.micro_batch_tokens, limits.live_sequences}), 0);
    ASSERT_GE(std::min(limits.cache_bytes, limits.tape_bytes), 0);
  }
}

TEST(MemoryPlan, CountsOnlyTheAdapterOfALoraReference) {
  const Model policy = tiny_model("llama", {.lora = tiny_adapter()});
  const Model reference = policy.frozen_copy();
  const MemoryPlan alone = plan_memory({.models = {&policy}}, {});
  const MemoryPlan both = plan_memory({.models = {&policy, &reference}}, {});
  EXPECT_EQ(both.state.weights, alone.state.weights + alone.state.gradients);
  EXPECT_EQ(both.state.optimizer, 2 * alone.state.gradients);
}

TEST(MemoryPlan, RefusesByPurposeWhatCannotFit) {
  const Model model = tiny_model("llama");
  const MemoryOptions options{.memory_budget = 3 * plan_memory({.models = {&model}}, {}).state.weights};
  EXPECT_TRUE(refuses([&] { plan_memory({.models = {&model}}, options); },
                      {"weights", "gradients", "optimizer", "memory_budget"}));
  EXPECT_NO_THROW(plan_memory({.models = {&model}, .trains = false}, options));
}

GrpoOptions quick_grpo(int64_t steps) {
  GrpoOptions options;
  options.schedule = {.learning_rate = 1e-2, .lr_scheduler_type = "constant"};
  options.max_steps = steps;
  options.per_device_train_batch_size = 32;
  options.generation.max_completion_length = 6;
  options.reward_names = {"even"};
  return options;
}

TEST(Grpo, RaisesTheReward) {
  Model model = tiny_model("llama");
  EvenTokens task(8);
  Trainer trainer = make_trainer(quick_grpo(40), {model});
  EXPECT_LT(trainer.evaluate(task).at("reward"), 0.65);
  trainer.train(task);
  EXPECT_GT(trainer.evaluate(task).at("reward"), 0.9);
}

TEST(Grpo, RepeatsBitForBit) {
  const auto trained_weights = [](uint64_t seed) {
    Model model = tiny_model("qwen3");
    EvenTokens task(8);
    GrpoOptions options = quick_grpo(3);
    options.seed = seed;
    make_trainer(options, {model}).train(task);
    return model.weights().blocks()[1].master;
  };
  const Tensor weights = trained_weights(1);
  EXPECT_TRUE(trained_weights(1).equal(weights));
  EXPECT_FALSE(trained_weights(2).equal(weights));
}

}  // namespace
}  // namespace burnish
