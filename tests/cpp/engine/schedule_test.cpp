// Pipeline schedules, their checker and the sharding pass, with no model.

#include <gtest/gtest.h>

#include <set>

#include "burnish/program/checker.h"
#include "burnish/program/schedule_search.h"
#include "burnish/program/schedules.h"
#include "burnish/program/sharding.h"
#include "engine/random_ints.h"
#include "engine/refusal.h"

namespace burnish {
namespace {

constexpr std::array schedules{"gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev"};

PipelineOptions random_options(RandomInts& random, const std::string& schedule, int64_t max_ranks,
                               int64_t max_micro_batches) {
  const bool has_chunks = schedule == "interleaved" || schedule == "zero_bubble";
  PipelineOptions options{.pipeline_parallel_degree = random.between(1, max_ranks),
                          .virtual_pp_degree = has_chunks ? random.between(1, 4) : 1,
                          .pipeline_schedule = schedule,
                          .micro_batches = random.between(1, max_micro_batches),
                          .best_unbalanced_scheduler = random.between(0, 1) == 1,
                          .forward_backward_overlap_scheduler = random.between(0, 1) == 1,
                          .enable_offload_queue = random.between(0, 1) == 1};
  if (schedule == "interleaved" && options.virtual_pp_degree > 1 && random.between(0, 1) == 1)
    options.pipeline_schedule.reset();
  return options;
}

struct Programs {
  PipelinePass pass;
  std::vector<Program> programs;
};

/// For a model with any depth, head, frozen start and recomputation.
Programs build(PipelineSchedule schedule, RandomInts& random, bool is_training, bool offloads) {
  const int64_t layers = schedule.stages.count() + random.between(0, 9);
  const double head_cost = static_cast<double>(random.between(1, 40)) / 4;
  PipelinePass pass{assign_stages(schedule.stages, layers, head_cost), {}, is_training, offloads};
  const int64_t first_trained = random.between(0, 2) == 0 ? random.between(0, layers + 1) : 0;
  for (int64_t index = 0; index < schedule.micro_batches; ++index)
    pass.plans.push_back({index, layers + 2, 0, random.between(0, layers), first_trained});
  simulate(schedule, estimate_costs(pass.stages, head_cost, is_training));
  return {pass, pipeline_programs(schedule, pass)};
}

Programs build_step(const PipelineOptions& options, RandomInts& random) {
  return build(training_schedule(options, options.micro_batches), random, /*is_training=*/true,
               options.enable_offload_queue);
}

TEST(Schedules, PassTheCheckerAtAnySize) {
  for (RandomKey seed = 0; seed < 1200; ++seed) {
    RandomInts random(seed);
    const bool is_large = seed < 240;
    PipelineOptions options =
        random_options(random, schedules.at(seed % 6), is_large ? 16 : 5, is_large ? 64 : 12);
    if (seed < 6) std::tie(options.pipeline_parallel_degree, options.micro_batches) = std::pair(16, 64);
    SCOPED_TRACE(OptionVisitor::write(options).dump());
    const Programs built = build_step(options, random);
    ASSERT_NO_THROW(check_programs(built.programs, built.pass));
  }
}

TEST(Schedules, ScoreAndDecodeAtAnySize) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const StageLayout stages = random_options(random, schedules.at(seed % 6), 16, 1).stages();
    const int64_t groups = random.between(1, stages.ranks);
    PipelineSchedule schedule = forward_schedule(stages, groups * random.between(1, 4), groups);
    schedule.feedback = random.between(0, 1) * groups;
    const Programs built = build(schedule, random, /*is_training=*/false, /*offloads=*/false);
    ASSERT_NO_THROW(check_programs(built.programs, built.pass, schedule.feedback));
  }
}

TEST(Schedules, TakeTheirPublishedTimesAndMemory) {
  const std::map<std::string, std::pair<double, double>> published{
      {"gpipe", {33, 8}},       {"1f1b", {33, 4}},  {"interleaved", {28.5, 5.5}},
      {"zero_bubble", {27, 4}}, {"zbv", {25.5, 4}}, {"dualpipev", {25.5, 4.5}}};
  for (const auto& [name, figures] : published) {
    const Json step =
        describe_schedule({.pipeline_parallel_degree = 4, .pipeline_schedule = name, .micro_batches = 8}, {});
    EXPECT_DOUBLE_EQ(step["step_time"], figures.first) << name;
    EXPECT_DOUBLE_EQ(step["peak_activations"], figures.second) << name;
    EXPECT_DOUBLE_EQ(step["idle_share"], 1 - 24 / figures.first) << name;
  }
}

TEST(Checker, CountsTheRecordsThatARankHolds) {
  for (const auto& [name, micro_batches] : {std::pair("1f1b", std::array{2, 1}), {"gpipe", {5, 5}}}) {
    PipelineSchedule schedule =
        training_schedule({.pipeline_parallel_degree = 2, .pipeline_schedule = name}, 5);
    const PipelinePass pass{
        assign_stages(schedule.stages, 2, 0), {{0, 4}, {1, 4}, {2, 4}, {3, 4}, {4, 4}}, /*is_training=*/true};
    simulate(schedule, even_costs(schedule.stages));
    const std::vector<PeakUsage> peaks = check_programs(pipeline_programs(schedule, pass), pass);
    // A rank has a layer, and the embedding or the heads.
    for (const int rank : {0, 1}) EXPECT_EQ(peaks[rank].records, 2 * micro_batches[rank]) << name;
  }
}

TEST(Checker, RejectsAnyActionLeftOutOrRepeated) {
  for (RandomKey seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    PipelineOptions options = random_options(random, schedules.at(seed % 6), 4, 6);
    options.enable_offload_queue = false;
    Programs built = build_step(options, random);
    Program& program = built.programs[random.between(0, options.pipeline_parallel_degree - 1)];
    const auto place = program.begin() + random.between(0, std::ssize(program) - 1);
    if (random.between(0, 1) == 0) {
      program.erase(place);
    } else {
      program.insert(place, Action(*place));
    }
    ASSERT_TRUE(refuses([&] { check_programs(built.programs, built.pass); }, {"program is wrong"}));
  }
}

class BrokenPipeline : public testing::Test {
 protected:
  BrokenPipeline() {
    PipelineSchedule schedule = training_schedule({.pipeline_parallel_degree = 2}, 3);
    pass = {assign_stages(schedule.stages, 2, 0), {{0, 4}, {1, 4}, {2, 4}}, /*is_training=*/true};
    simulate(schedule, even_costs(schedule.stages));
    programs = pipeline_programs(schedule, pass);
  }

  Program::iterator find(int64_t rank, ActionType type, int64_t micro_batch) {
    return std::find_if(programs[rank].begin(), programs[rank].end(), [&](const Action& action) {
      return action.type == type && action.micro_batch == micro_batch;
    });
  }

  testing::AssertionResult is_rejected(std::string_view why) const {
    return refuses([&] { check_programs(programs, pass); }, {why});
  }

  PipelinePass pass;
  std::vector<Program> programs;
};

TEST_F(BrokenPipeline, WeightGradientBeforeInputGradient) {
  std::iter_swap(find(0, ActionType::input_gradient, 0), find(0, ActionType::weight_gradient, 0));
  EXPECT_TRUE(is_rejected("is out of turn"));
}

TEST_F(BrokenPipeline, ReceivesInAnotherOrderThanTheirSends) {
  std::iter_swap(find(1, ActionType::receive, 0), find(1, ActionType::receive, 1));
  EXPECT_TRUE(is_rejected("program is wrong"));
}

TEST_F(BrokenPipeline, BothRanksSendFirst) {
  // This runs wherever sends are buffered: rank 1 takes the next micro-batch only after returning the first.
  const auto receive = find(1, ActionType::receive, 1);
  std::rotate(receive, receive + 1, find(1, ActionType::send, 0) + 1);
  EXPECT_TRUE(is_rejected("waits for ever"));
}

TEST(StageLayout, CoverTheBlocksAndAreAsEvenAsWholeLayersAllow) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const StageLayout stages = random_options(random, schedules.at(seed % 6), 8, 1).stages();
    const int64_t head_cost = random.between(0, 3);
    const int64_t layers = stages.count() + stages.ranks * head_cost + random.between(0, 50);
    const std::vector<Range> blocks = assign_stages(stages, layers, static_cast<double>(head_cost));
    std::vector<int64_t> costs(stages.ranks);
    int64_t end = 0;
    for (int64_t stage = 0; stage < stages.count(); ++stage) {
      ASSERT_EQ(std::exchange(end, blocks[stage].end), blocks[stage].first);
      costs[stages.rank_of(stage)] += blocks[stage].size();
    }
    ASSERT_EQ(end, layers + 2);
    --costs.front();
    costs[stages.rank_of(stages.count() - 1)] += head_cost - 1;
    ASSERT_LE(std::ranges::max(costs) - std::ranges::min(costs), 1);
  }
}

/// Follows a sharded program, and gives the most blocks that it held whole at once.
size_t follow_sharding(const Program& program, const ShardingPolicy& policy) {
  std::set<int64_t> full;
  std::set<int64_t> unreduced;
  std::set<int64_t> reduced;
  size_t most = 0;
  for (const Action& action : program) {
    const int64_t first = action.blocks.first;
    EXPECT_TRUE(action.type != ActionType::gather || full.insert(first).second);
    EXPECT_TRUE(action.type != ActionType::release || full.erase(first) == 1);
    if (action.type == ActionType::reduce) {
      unreduced.erase(first);
      EXPECT_TRUE(reduced.insert(first).second || !policy.keeps_gradients);
    }
    for (const int64_t block : action.used_blocks(policy.has_tied_head)) {
      EXPECT_TRUE(full.contains(block) || (first == 0 && action.adds_gradients()));
      if (action.adds_gradients()) unreduced.insert(block);
    }
    most = std::max(most, full.size());
  }
  EXPECT_TRUE(full.empty());
  EXPECT_TRUE(unreduced.empty());
  return most;
}

TEST(Sharding, GathersBeforeEachUseAndReducesAfterEachGradient) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    RandomInts random(seed);
    const auto flip = [&] { return random.between(0, 1) == 1; };
    const ShardingPolicy policy{flip(), /*gathers=*/true, flip(), flip()};
    for (const Program& program :
         build_step(random_options(random, schedules.at(seed % 6), 3, 5), random).programs) {
      const size_t most = follow_sharding(with_sharding(program, policy), policy);
      // One that computes, the next, one that is soon wanted again, and a tied embedding.
      ASSERT_TRUE(policy.keeps_weights || most <= 4) << most;
    }
  }
}

}  // namespace
}  // namespace burnish
