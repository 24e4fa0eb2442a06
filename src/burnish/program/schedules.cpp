#include "burnish/program/schedules.h"

#include <deque>

namespace burnish {
namespace {

/// Builds one rank's list of actions. Each of its chunks takes the micro-batches in order.
class RankBuilder {
 public:
  RankBuilder(const StageLayout& stages, int64_t rank, bool overlaps)
      : stages_(stages),
        rank_(rank),
        overlaps_(overlaps),
        forwards_(stages.chunks),
        backwards_(stages.chunks) {}

  void forward(int64_t chunk) { add(Computation::forward, chunk, forwards_[chunk]++); }
  void backward(int64_t chunk) { add(Computation::backward, chunk, backwards_[chunk]++); }

  /// The same as `backward`, but defers the weight gradient.
  void input_gradient(int64_t chunk) {
    add(Computation::input_gradient, chunk, backwards_[chunk]++);
    deferred_.push_back(actions_.back());
    deferred_.back().computation = Computation::weight_gradient;
  }

  /// Runs the oldest deferred weight gradient.
  void weight_gradient() {
    actions_.push_back(deferred_.front());
    deferred_.pop_front();
  }

  /// Runs both gradients, starting with the input gradient, for which another rank is waiting.
  void split_backward(int64_t chunk) {
    input_gradient(chunk);
    actions_.push_back(deferred_.back());
    deferred_.pop_back();
  }

  void forward_with_backward(int64_t forward_chunk, int64_t backward_chunk) {
    if (!overlaps_) {
      forward(forward_chunk);
      return stages_.is_v_shaped ? split_backward(backward_chunk) : backward(backward_chunk);
    }
    forward(forward_chunk);
    actions_.back().is_paired = true;
    backward(backward_chunk);
  }

  int64_t forwards(int64_t chunk) const { return forwards_[chunk]; }
  int64_t deferred() const { return std::ssize(deferred_); }

  std::vector<StageAction> finish() {
    while (!deferred_.empty()) weight_gradient();
    return std::move(actions_);
  }

 private:
  void add(Computation computation, int64_t chunk, int64_t micro_batch) {
    actions_.push_back({computation, stages_.stage_of(rank_, chunk), micro_batch});
  }

  StageLayout stages_;
  int64_t rank_;
  bool overlaps_;
  std::vector<int64_t> forwards_;
  std::vector<int64_t> backwards_;
  std::deque<StageAction> deferred_;
  std::vector<StageAction> actions_;
};

template <typename Body>
void repeat(int64_t times, Body body) {
  for (int64_t time = 0; time < times; ++time) body();
}

/// A rank's position in the pipeline, and the size of the step.
struct Position {
  int64_t ranks = 1;
  int64_t rank = 0;
  int64_t chunks = 1;
  int64_t micro_batches = 1;

  int64_t later_ranks() const { return ranks - 1 - rank; }

  /// Interleaving takes micro-batches through a chunk in rounds of `ranks`. One longer round takes the
  /// remainder.
  int64_t long_round() const { return std::min(micro_batches, ranks + micro_batches % ranks); }
};

/// The chunk of each of a rank's forward passes, in order.
std::vector<int64_t> chunk_order(const Position& position, bool long_round_last) {
  std::vector<int64_t> rounds(std::max<int64_t>(position.micro_batches / position.ranks, 1), position.ranks);
  (long_round_last ? rounds.back() : rounds.front()) = position.long_round();
  std::vector<int64_t> order;
  for (const int64_t round : rounds) {
    for (int64_t chunk = 0; chunk < position.chunks; ++chunk) order.insert(order.end(), round, chunk);
  }
  return order;
}

/// GPipe, 1F1B and interleaved 1F1B: `warm_up` forwards, then a forward and a backward in turn, then the
/// rest.
void alternate(RankBuilder& builder, const Position& position, int64_t warm_up,
               bool long_round_last = false) {
  const std::vector<int64_t> forwards = chunk_order(position, /*long_round_last=*/false);
  const std::vector<int64_t> backwards = chunk_order(position, long_round_last);
  const int64_t passes = std::ssize(forwards);
  warm_up = std::min(warm_up, passes);
  for (int64_t pass = 0; pass < warm_up; ++pass) builder.forward(forwards[pass]);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t chunk = position.chunks - 1 - backwards[pass];
    if (warm_up + pass < passes) {
      builder.forward_with_backward(forwards[warm_up + pass], chunk);
    } else {
      builder.backward(chunk);
    }
  }
}

void interleaved(RankBuilder& builder, const Position& position, const PipelineOptions& options) {
  const int64_t earlier_chunks = (position.chunks - 1) * position.long_round();
  // A pair needs both of its inputs at once, so it must follow one more forward.
  const int64_t for_pairs = options.forward_backward_overlap_scheduler ? 1 : 0;
  const int64_t usual = earlier_chunks + 2 * position.later_ranks() + for_pairs;
  if (position.micro_batches >= 2 * position.ranks)
    return alternate(builder, position, usual, options.best_unbalanced_scheduler);
  if (for_pairs > 0) return alternate(builder, position, usual);
  if (options.best_unbalanced_scheduler)
    return alternate(builder, position, earlier_chunks + position.later_ranks());
  // When Paddle's rules chose the schedule, a single round runs all its forwards first.
  alternate(builder, position, options.pipeline_schedule ? usual : position.chunks * position.micro_batches);
}

/// ZB-H1. Later ranks defer their weight gradients for longer, to fill the bubble at the end.
void zero_bubble(RankBuilder& builder, const Position& position) {
  const std::vector<int64_t> order = chunk_order(position, /*long_round_last=*/false);
  const int64_t passes = std::ssize(order);
  const int64_t warm_up =
      std::min((position.chunks - 1) * position.long_round() + position.later_ranks(), passes);
  for (int64_t pass = 0; pass < warm_up; ++pass) builder.forward(order[pass]);
  for (int64_t pass = 0; pass < passes; ++pass) {
    if (warm_up + pass < passes) builder.forward(order[warm_up + pass]);
    builder.input_gradient(position.chunks - 1 - order[pass]);
    if (builder.deferred() > position.rank) builder.weight_gradient();
  }
}

// In a V-shaped pipeline, each rank has a chunk on the way out and one on the way back.
constexpr int64_t out = 0;
constexpr int64_t back = 1;

void zero_bubble_v(RankBuilder& builder, const Position& position) {
  const int64_t rank = position.rank;
  const int64_t remaining = position.ranks - rank;
  repeat(2 * remaining - 1, [&] { builder.forward(out); });
  repeat(rank, [&] {
    builder.forward(back);
    builder.forward(out);
  });
  repeat(remaining, [&] { builder.forward_with_backward(back, back); });
  while (builder.forwards(back) < position.micro_batches) {
    if (builder.forwards(out) < position.micro_batches) builder.forward(out);
    builder.split_backward(out);
    builder.forward_with_backward(back, back);
  }
  repeat(rank, [&] {
    builder.input_gradient(out);
    builder.input_gradient(back);
  });
  repeat(remaining, [&] { builder.split_backward(out); });
}

void dual_pipe_v(RankBuilder& builder, const Position& position) {
  const int64_t later = position.later_ranks();
  const int64_t earlier = position.rank + 1;
  // 1 to 3: fill the V.
  repeat(2 * later, [&] { builder.forward(out); });
  repeat(earlier, [&] {
    builder.forward(out);
    builder.forward(back);
  });
  repeat(later, [&] {
    builder.split_backward(back);
    builder.forward(back);
  });
  // 4: the steady state. At the V's tip the first forward goes ahead, since its partner's input is not due.
  for (int64_t step = 0; step < position.micro_batches - 2 * position.ranks + earlier; ++step) {
    if (step == 0 && later == 0) {
      builder.forward(out);
      builder.split_backward(back);
    } else {
      builder.forward_with_backward(out, back);
    }
    builder.forward_with_backward(back, out);
  }
  // 5 to 7: drain it, deferring weight gradients. `finish` runs them, as phase 8.
  repeat(later, [&] {
    builder.split_backward(back);
    builder.forward_with_backward(back, out);
  });
  for (int64_t pass = 0; pass < 2 * earlier; ++pass) {
    const int64_t chunk = pass % 2 == 0 ? back : out;
    pass < earlier ? builder.split_backward(chunk) : builder.input_gradient(chunk);
  }
  repeat(later, [&] {
    builder.weight_gradient();
    builder.input_gradient(out);
  });
}

std::vector<StageAction> rank_actions(const PipelineOptions& options, Position position) {
  const std::string schedule = options.schedule();
  const bool overlaps = options.forward_backward_overlap_scheduler && can_overlap(options);
  const int64_t micro_batches = position.micro_batches;
  RankBuilder builder(options.stages(), position.rank, overlaps);
  if (schedule == "gpipe") alternate(builder, position, micro_batches);
  if (schedule == "1f1b")
    alternate(builder, position, overlaps ? 2 * position.later_ranks() + 1 : position.later_ranks());
  if (schedule == "interleaved") interleaved(builder, position, options);
  if (schedule == "zero_bubble") zero_bubble(builder, position);
  if (schedule == "dualpipev") dual_pipe_v(builder, position);
  if (schedule == "zbv") {
    // ZBV is defined for a full V. Micro-batches that do not exist are removed below.
    position.micro_batches = std::max(micro_batches, 2 * position.ranks - 1);
    zero_bubble_v(builder, position);
  }
  std::vector<StageAction> actions = builder.finish();
  std::erase_if(actions, [&](const StageAction& action) { return action.micro_batch >= micro_batches; });
  return actions;
}

}  // namespace

bool can_overlap(const PipelineOptions& options) {
  const std::string schedule = options.schedule();
  return schedule == "1f1b" || schedule == "interleaved" || schedule == "dualpipev";
}

PipelineSchedule training_schedule(const PipelineOptions& options, int64_t micro_batches) {
  const StageLayout stages = options.stages();
  PipelineSchedule schedule{stages, std::max(micro_batches, options.min_micro_batches())};
  for (int64_t rank = 0; rank < stages.ranks; ++rank) {
    schedule.ranks.push_back(
        rank_actions(options, {stages.ranks, rank, stages.chunks, schedule.micro_batches}));
  }
  return schedule;
}

PipelineSchedule forward_schedule(const StageLayout& stages, int64_t micro_batches, int64_t in_flight) {
  // In a V, micro-batches pass a rank in both directions. Spacing them keeps the two from colliding.
  const int64_t spacing = stages.is_v_shaped ? 2 : 1;
  const auto tick = [&](const StageAction& action) {
    return action.micro_batch / in_flight * stages.count() + action.micro_batch % in_flight * spacing +
           action.stage;
  };
  PipelineSchedule schedule{stages, micro_batches, std::vector<std::vector<StageAction>>(stages.ranks)};
  for (int64_t micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
    for (int64_t stage = 0; stage < stages.count(); ++stage) {
      schedule.ranks[stages.rank_of(stage)].push_back({Computation::forward, stage, micro_batch});
    }
  }
  for (std::vector<StageAction>& actions : schedule.ranks) {
    std::stable_sort(actions.begin(), actions.end(), [&](const StageAction& one, const StageAction& other) {
      return tick(one) < tick(other);
    });
  }
  return schedule;
}

}  // namespace burnish
