// Pipeline schedules, their checker and the sharding pass, with no model.

#include <gtest/gtest.h>

#include <set>

#include "burnish/program/checker.h"
#include "burnish/program/schedules.h"
#include "burnish/program/sharding.h"
#include "burnish/program/study.h"
#include "engine/draws.h"
#include "engine/refusal.h"

namespace burnish {
namespace {

constexpr std::array schedules{"gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipev"};

PipelineOptions drawn_options(Draws& draws, const std::string& schedule, int64_t most_ranks,
                              int64_t most_micro_batches) {
  const bool has_chunks = schedule == "interleaved" || schedule == "zero_bubble";
  PipelineOptions options{.pipeline_parallel_degree = draws.between(1, most_ranks),
                          .virtual_pp_degree = has_chunks ? draws.between(1, 4) : 1,
                          .pipeline_schedule = schedule,
                          .micro_batches = draws.between(1, most_micro_batches),
                          .best_unbalanced_scheduler = draws.between(0, 1) == 1,
                          .forward_backward_overlap_scheduler = draws.between(0, 1) == 1,
                          .enable_offload_queue = draws.between(0, 1) == 1};
  if (schedule == "interleaved" && options.virtual_pp_degree > 1 && draws.between(0, 1) == 1)
    options.pipeline_schedule.reset();
  return options;
}

struct Written {
  PipelinePass pass;
  std::vector<Program> programs;
};

/// For a model with any depth, head, frozen start and recomputation.
Written write(Timetable timetable, Draws& draws, bool learns, bool offloads) {
  const int64_t layers = timetable.stages.count() + draws.between(0, 9);
  const double head_cost = static_cast<double>(draws.between(1, 40)) / 4;
  PipelinePass pass{cut_stages(timetable.stages, layers, head_cost), {}, learns, offloads};
  const int64_t first_trained = draws.between(0, 2) == 0 ? draws.between(0, layers + 1) : 0;
  for (int64_t index = 0; index < timetable.micro_batches; ++index)
    pass.routes.push_back({index, layers + 2, 0, draws.between(0, layers), first_trained});
  simulate(timetable, estimate_costs(pass.stages, head_cost, learns));
  return {pass, pipeline_programs(timetable, pass)};
}

Written write_step(const PipelineOptions& options, Draws& draws) {
  return write(training_timetable(options, options.micro_batches), draws, /*learns=*/true,
               options.enable_offload_queue);
}

TEST(Schedules, PassTheCheckerAtAnySize) {
  for (RandomKey seed = 0; seed < 1200; ++seed) {
    Draws draws(seed);
    const bool is_large = seed < 240;
    PipelineOptions options =
        drawn_options(draws, schedules.at(seed % 6), is_large ? 16 : 5, is_large ? 64 : 12);
    if (seed < 6) std::tie(options.pipeline_parallel_degree, options.micro_batches) = std::pair(16, 64);
    SCOPED_TRACE(OptionVisitor::write(options).dump());
    const Written written = write_step(options, draws);
    ASSERT_NO_THROW(check_programs(written.programs, written.pass));
  }
}

TEST(Schedules, ScoreAndDecodeAtAnySize) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Stages stages = drawn_options(draws, schedules.at(seed % 6), 16, 1).stages();
    const int64_t groups = draws.between(1, stages.ranks);
    Timetable timetable = forward_timetable(stages, groups * draws.between(1, 4), groups);
    timetable.feedback = draws.between(0, 1) * groups;
    const Written written = write(timetable, draws, /*learns=*/false, /*offloads=*/false);
    ASSERT_NO_THROW(check_programs(written.programs, written.pass, timetable.feedback));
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
    Timetable timetable = training_timetable({.pipeline_parallel_degree = 2, .pipeline_schedule = name}, 5);
    const PipelinePass pass{
        cut_stages(timetable.stages, 2, 0), {{0, 4}, {1, 4}, {2, 4}, {3, 4}, {4, 4}}, /*learns=*/true};
    simulate(timetable, even_costs(timetable.stages));
    const std::vector<Peaks> peaks = check_programs(pipeline_programs(timetable, pass), pass);
    // A rank has a layer, and the embedding or the heads.
    for (const int rank : {0, 1}) EXPECT_EQ(peaks[rank].records, 2 * micro_batches[rank]) << name;
  }
}

TEST(Checker, RejectsAnyActionLeftOutOrRepeated) {
  for (RandomKey seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    PipelineOptions options = drawn_options(draws, schedules.at(seed % 6), 4, 6);
    options.enable_offload_queue = false;
    Written written = write_step(options, draws);
    Program& program = written.programs[draws.between(0, options.pipeline_parallel_degree - 1)];
    const auto place = program.begin() + draws.between(0, std::ssize(program) - 1);
    if (draws.between(0, 1) == 0) {
      program.erase(place);
    } else {
      program.insert(place, Action(*place));
    }
    ASSERT_TRUE(refuses([&] { check_programs(written.programs, written.pass); }, {"program is wrong"}));
  }
}

class BrokenPipeline : public testing::Test {
 protected:
  BrokenPipeline() {
    Timetable timetable = training_timetable({.pipeline_parallel_degree = 2}, 3);
    pass = {cut_stages(timetable.stages, 2, 0), {{0, 4}, {1, 4}, {2, 4}}, /*learns=*/true};
    simulate(timetable, even_costs(timetable.stages));
    programs = pipeline_programs(timetable, pass);
  }

  Program::iterator find(int64_t rank, Verb verb, int64_t micro_batch) {
    return std::find_if(programs[rank].begin(), programs[rank].end(), [&](const Action& action) {
      return action.verb == verb && action.micro_batch == micro_batch;
    });
  }

  testing::AssertionResult is_rejected(std::string_view why) const {
    return refuses([&] { check_programs(programs, pass); }, {why});
  }

  PipelinePass pass;
  std::vector<Program> programs;
};

TEST_F(BrokenPipeline, WeightGradientBeforeInputGradient) {
  std::iter_swap(find(0, Verb::input_gradient, 0), find(0, Verb::weight_gradient, 0));
  EXPECT_TRUE(is_rejected("is out of turn"));
}

TEST_F(BrokenPipeline, ReceivesInAnotherOrderThanTheirSends) {
  std::iter_swap(find(1, Verb::receive, 0), find(1, Verb::receive, 1));
  EXPECT_TRUE(is_rejected("program is wrong"));
}

TEST_F(BrokenPipeline, BothRanksSendFirst) {
  // This runs wherever sends are buffered: rank 1 takes the next micro-batch only after returning the first.
  const auto receive = find(1, Verb::receive, 1);
  std::rotate(receive, receive + 1, find(1, Verb::send, 0) + 1);
  EXPECT_TRUE(is_rejected("waits for ever"));
}

TEST(Stages, CoverTheBlocksAndAreAsEvenAsWholeLayersAllow) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const Stages stages = drawn_options(draws, schedules.at(seed % 6), 8, 1).stages();
    const int64_t head_cost = draws.between(0, 3);
    const int64_t layers = stages.count() + stages.ranks * head_cost + draws.between(0, 50);
    const std::vector<Range> blocks = cut_stages(stages, layers, static_cast<double>(head_cost));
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
size_t follow_sharding(const Program& program, const ShardingRule& rule) {
  std::set<int64_t> whole;
  std::set<int64_t> unreduced;
  std::set<int64_t> reduced;
  size_t most = 0;
  for (const Action& action : program) {
    const int64_t first = action.blocks.first;
    EXPECT_TRUE(action.verb != Verb::gather || whole.insert(first).second);
    EXPECT_TRUE(action.verb != Verb::release || whole.erase(first) == 1);
    if (action.verb == Verb::reduce) {
      unreduced.erase(first);
      EXPECT_TRUE(reduced.insert(first).second || !rule.keeps_gradients);
    }
    for (const int64_t block : action.used_blocks(rule.has_tied_head)) {
      EXPECT_TRUE(whole.contains(block) || (first == 0 && action.adds_gradients()));
      if (action.adds_gradients()) unreduced.insert(block);
    }
    most = std::max(most, whole.size());
  }
  EXPECT_TRUE(whole.empty());
  EXPECT_TRUE(unreduced.empty());
  return most;
}

TEST(Sharding, GathersBeforeEachUseAndReducesAfterEachGradient) {
  for (RandomKey seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Draws draws(seed);
    const auto flip = [&] { return draws.between(0, 1) == 1; };
    const ShardingRule rule{flip(), /*gathers=*/true, flip(), flip()};
    for (const Program& program :
         write_step(drawn_options(draws, schedules.at(seed % 6), 3, 5), draws).programs) {
      const size_t most = follow_sharding(with_sharding(program, rule), rule);
      // One that computes, the next, one that is soon wanted again, and a tied embedding.
      ASSERT_TRUE(rule.keeps_weights || most <= 4) << most;
    }
  }
}

}  // namespace
}  // namespace burnish
