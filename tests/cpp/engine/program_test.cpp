// Packing and programs: what is decided on the host before a model runs.

#include "burnish/program/program.h"

#include <gtest/gtest.h>

#include <numeric>

#include "burnish/program/packing.h"
#include "burnish/program/sequence.h"
#include "engine/random_ints.h"

namespace burnish {
namespace {

/// Each starts as an earlier one does, for any length, and has outputs at any positions or none.
std::vector<Sequence> related_sequences(RandomInts& random, int64_t count) {
  std::vector<Sequence> sequences(count);
  for (int64_t index = 0; index < count; ++index) {
    Tokens& tokens = sequences[index].tokens;
    tokens = sequences[random.between(0, index)].tokens;
    tokens.resize(std::min(std::ssize(tokens), random.between(0, 40)));
    for (const Token token : random.tokens(random.between(0, 24), 3)) tokens.push_back(token);
    for (int32_t position = 0; position < std::ssize(tokens); ++position) {
      if (random.between(0, 2) == 0) sequences[index].outputs.push_back(position);
    }
  }
  return sequences;
}

/// The rows that attention lets `row` see, itself last.
std::vector<int32_t> visible_rows(const Packed& packed, int32_t row) {
  const auto holds_it = [&](const ops::Segment& segment) { return row < segment.start + segment.length; };
  std::vector<int32_t> rows;
  for (int64_t index =
           std::find_if(packed.segments.begin(), packed.segments.end(), holds_it) - packed.segments.begin();
       index >= 0; index = packed.segments[index].prefix) {
    const ops::Segment& segment = packed.segments[index];
    for (int32_t seen = std::min<int32_t>(row, segment.start + segment.length - 1); seen >= segment.start;) {
      rows.insert(rows.begin(), seen--);
    }
  }
  return rows;
}

TEST(Packing, ShowsEachSequenceItsOwnTokensAndNoOthers) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const std::vector<Sequence> sequences = related_sequences(random, random.between(0, 12));
    const Packed packed = pack(sequences);
    std::vector<int64_t> output_rows;
    std::vector<int64_t> targets;
    for (size_t index = 0; index < sequences.size(); ++index) {
      const Tokens& tokens = sequences[index].tokens;
      const std::vector<int32_t>& rows = packed.rows[index];
      ASSERT_EQ(std::ssize(rows), sequences[index].inputs());
      if (rows.empty()) continue;
      ASSERT_EQ(visible_rows(packed, rows.back()), rows);
      for (int64_t position = 0; position < std::ssize(rows); ++position) {
        ASSERT_EQ(packed.tokens[rows[position]], tokens[position]);
        ASSERT_EQ(packed.positions[rows[position]], position);
      }
      for (const int32_t position : sequences[index].outputs) {
        output_rows.push_back(rows[position]);
        targets.push_back(position + 1 < std::ssize(tokens) ? tokens[position + 1] : 0);
      }
    }
    ASSERT_EQ(packed.output_rows, output_rows);
    ASSERT_EQ(packed.targets, targets);
  }
}

TEST(Packing, TilesTheBatchDepthFirst) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const Packed packed = pack(related_sequences(random, 12));
    std::vector<int64_t> path{-1};
    int64_t end = 0;
    for (int64_t index = 0; index < std::ssize(packed.segments); ++index) {
      const ops::Segment& segment = packed.segments[index];
      ASSERT_GT(segment.length, 0);
      ASSERT_EQ(segment.start, std::exchange(end, end + segment.length));
      ASSERT_EQ(segment.position, packed.positions[segment.start]);
      const auto prefix = std::find(path.begin(), path.end(), segment.prefix);
      ASSERT_NE(prefix, path.end());
      path.erase(prefix + 1, path.end());
      path.push_back(index);
    }
    ASSERT_EQ(end, std::ssize(packed.tokens));
  }
}

TEST(Packing, HoldsASharedPromptOnceInAnyOrder) {
  std::vector<Sequence> sequences;
  for (Token index = 0; index < 8; ++index) {
    Tokens prompt(20, 9);
    prompt.resize(30, index % 2);
    sequences.push_back(prompt_and_completion(prompt, Tokens(6, index)));
  }
  // A system prompt, two questions, and each completion but for its last token.
  EXPECT_EQ(pack(sequences).tokens.size(), 20 + 2 * 10 + 8 * 5);
}

TEST(MicroBatches, CoverAllSequencesInWholeUnitsWithinTheBudget) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const int64_t unit = random.between(1, 3);
    const int64_t max_tokens = random.between(1, 200);
    const std::vector<Sequence> sequences = related_sequences(random, unit * random.between(0, 8));
    int64_t end = 0;
    for (const Range run : split_micro_batches(sequences, max_tokens, unit)) {
      ASSERT_EQ(run.first, std::exchange(end, run.end));
      ASSERT_GT(run.size(), 0);
      ASSERT_EQ(run.size() % unit, 0);
      // Only a single unit may pass the budget, though empty ones may come before it.
      const auto own = std::span(sequences).subspan(run.first, run.size());
      const bool is_single = pack(own.first(run.size() - unit)).tokens.empty();
      ASSERT_TRUE(is_single || std::ssize(pack(own).tokens) <= max_tokens);
    }
    ASSERT_EQ(end, std::ssize(sequences));
  }
}

std::vector<MicroBatchPlan> all_plans(int64_t layers) {
  std::vector<MicroBatchPlan> plans;
  for (int64_t taped = 0; taped < layers; ++taped) {
    for (int64_t recomputed = 0; recomputed <= layers; ++recomputed) {
      for (int64_t trained = 0; trained <= layers + 2; ++trained) {
        plans.push_back({0, layers + 2, taped, recomputed, trained});
      }
    }
  }
  return plans;
}

/// Follows a program with no model, and expects each action to find what it needs.
struct Interpreter {
  MicroBatchPlan plan;
  std::map<int64_t, Keep> records;
  int64_t next_block = 0;
  int64_t readouts = 0;
  std::vector<int64_t> stored;
  std::vector<int64_t> input_gradients;
  std::vector<int64_t> weight_gradients;

  Interpreter(const MicroBatchPlan& given, const Program& program) : plan(given) {
    for (const Action& action : program) {
      for (int64_t block = action.blocks.first; block < action.blocks.end; ++block) act(action, block);
    }
    EXPECT_EQ(readouts, 1);
  }

  Keep taped(int64_t block) const { return block <= plan.taped_layers ? Keep::everything : Keep::input; }

  void act(const Action& action, int64_t block) {
    Keep& record = records[block];
    switch (action.type) {
      case ActionType::forward:
        EXPECT_EQ(block, next_block++);
        record = action.keep;
        return;
      case ActionType::recompute:
        EXPECT_EQ(std::exchange(record, Keep::everything), Keep::input);
        return;
      case ActionType::load_input:
        EXPECT_GT(plan.taped_layers, 0);
        EXPECT_EQ(std::exchange(next_block, block), 0);
        return;
      case ActionType::store:
        EXPECT_EQ(record, taped(block));
        return stored.push_back(block);
      case ActionType::restore:
        EXPECT_TRUE(plan.taped_layers > 0 && block >= 1 && block < plan.blocks - 1);
        record = taped(block);
        return;
      case ActionType::readout:
        EXPECT_EQ(next_block, plan.blocks);
        ++readouts;
        return;
      case ActionType::input_gradient:
        EXPECT_EQ(readouts, 1);
        // The embedding's gradient needs only the batch's tokens.
        EXPECT_TRUE(block == 0 || record == Keep::everything);
        return input_gradients.push_back(block);
      case ActionType::weight_gradient:
        EXPECT_EQ(std::count(input_gradients.begin(), input_gradients.end(), block), 1);
        record = Keep::nothing;
        return weight_gradients.push_back(block);
      default:
        ADD_FAILURE() << "One device needs no transfer.";
    }
  }
};

TEST(Programs, GiveEachTrainedBlockItsGradientOnceFromTheTopDown) {
  for (const MicroBatchPlan& plan : all_plans(4)) {
    std::vector<int64_t> trained;
    for (int64_t block = plan.blocks - 1; block >= plan.first_trained_block; --block)
      trained.push_back(block);
    const Interpreter interpreter(plan, training_program(plan));
    EXPECT_EQ(interpreter.input_gradients, trained);
    EXPECT_EQ(interpreter.weight_gradients, trained);
    for (const auto& record : interpreter.records) EXPECT_EQ(record.second, Keep::nothing);
  }
}

TEST(Programs, TapeAllThatTheyLaterRestoreAndScoreWithNoGradient) {
  for (const MicroBatchPlan& plan : all_plans(4)) {
    std::vector<int64_t> taped(plan.taped_layers == 0 ? 0 : plan.blocks - 2);
    std::iota(taped.begin(), taped.end(), 1);
    EXPECT_EQ(Interpreter(plan, generation_program(plan)).stored, taped);
    EXPECT_TRUE(Interpreter(plan, scoring_program(plan)).input_gradients.empty());
  }
}

}  // namespace
}  // namespace burnish
