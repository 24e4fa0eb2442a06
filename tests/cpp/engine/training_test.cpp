// What surrounds a step: the order of the data, and a whole run with no Python.

#include <numeric>
#include <set>

#include "burnish/train/bin_packing.h"
#include "engine/even_tokens.h"
#include "engine/refusal.h"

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
    RandomInts random(seed);
    const int64_t capacity = random.between(1, 50);
    const std::vector<int64_t> lengths = random.several(random.between(0, 40), 1, capacity);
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

Rows take_rows(DataLoader& loader, int64_t count, int64_t unit = 1) {
  Rows rows;
  for (const Example& example : loader.take(count, unit)) {
    EXPECT_EQ(std::ssize(example.sequences.at(0).tokens), example.row + 1);
    rows.push_back(example.row);
  }
  return rows;
}

TEST(DataLoader, ShufflesEachEpochAfreshFromItsSeed) {
  EvenTokens dataset(23);
  for (const auto kind :
       {RowOrder::Kind::shuffle_per_epoch, RowOrder::Kind::shuffle_continued, RowOrder::Kind::by_length}) {
    DataLoader loader(dataset, {kind, 5, 2});
    DataLoader again(dataset, {kind, 5, 2});
    DataLoader other(dataset, {kind, 50, 2});
    std::set<Rows> orders;
    for (int epoch = 0; epoch < 3; ++epoch) {
      const Rows rows = take_rows(loader, 23);
      EXPECT_TRUE(std::is_permutation(rows.begin(), rows.end(), first_rows(23).begin()));
      EXPECT_EQ(take_rows(again, 23), rows);
      EXPECT_NE(take_rows(other, 23), rows);
      EXPECT_TRUE(orders.insert(rows).second);
      EXPECT_TRUE(kind != RowOrder::Kind::by_length || std::is_sorted(rows.rend() - 4, rows.rend()));
    }
  }
}

TEST(DataLoader, EndsAnEpochOnWholeUnitsForTablesAndStreams) {
  for (const bool streams : {false, true}) {
    EvenTokens dataset(7, streams);
    DataLoader loader(dataset, {});
    EXPECT_EQ(take_rows(loader, 4, 2), (Rows{0, 1, 2, 3}));
    EXPECT_EQ(take_rows(loader, 4, 2), (Rows{4, 5}));
    EXPECT_EQ(take_rows(loader, 2, 2), (Rows{0, 1}));
    loader.end_epoch();
    EXPECT_EQ(take_rows(loader, 9), first_rows(7));
    EXPECT_TRUE(refuses([&] { loader.take(8, 8); }, {"fewer rows", "8"}));
  }
}

TEST(Grpo, RaisesTheReward) {
  Model model = tiny_model("llama");
  EvenTokens task(8);
  Trainer trainer = make_trainer(quick_grpo(40), {model});
  EXPECT_LT(trainer.evaluate({task, task}).at("reward"), 0.65);
  trainer.train({task, task});
  EXPECT_GT(trainer.evaluate({task, task}).at("reward"), 0.9);
}

TEST(Grpo, RepeatsBitForBit) {
  const auto trained_weights = [](uint64_t seed) {
    Model model = tiny_model("qwen3");
    EvenTokens task(8);
    GrpoOptions options = quick_grpo(3);
    options.seed = seed;
    make_trainer(options, {model}).train({task, task});
    return model.weights().blocks()[1].master;
  };
  const Tensor weights = trained_weights(1);
  EXPECT_TRUE(trained_weights(1).equal(weights));
  EXPECT_FALSE(trained_weights(2).equal(weights));
}

}  // namespace
}  // namespace burnish
