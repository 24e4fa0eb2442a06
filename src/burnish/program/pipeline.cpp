#include "burnish/program/pipeline.h"

#include <span>

namespace burnish {
namespace {

/// One stage action, or a pair that runs interleaved.
struct Unit {
  int64_t rank = 0;
  std::span<const StageAction> actions;
};

std::vector<Unit> in_order_of_ending(const PipelineSchedule& schedule) {
  std::vector<Unit> units;
  for (int64_t rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
    const std::span<const StageAction> actions = schedule.ranks[rank];
    for (size_t next = 0; next < actions.size(); next += units.back().actions.size()) {
      units.push_back({rank, actions.subspan(next, actions[next].is_paired ? 2 : 1)});
    }
  }
  std::stable_sort(units.begin(), units.end(), [](const Unit& one, const Unit& other) {
    return one.actions.back().end < other.actions.back().end;
  });
  return units;
}

/// Interleaves the two evenly, block by block. The forward starts first and ends first, so the backward's
/// input arrives during the forward, and the forward's output is sent during the backward.
Program interleave(const Program& forward, const Program& backward) {
  const auto blocks_in = [](const Program& program, ActionType type) {
    return std::count_if(program.begin(), program.end(),
                         [&](const Action& action) { return action.type == type; });
  };
  const int64_t forward_blocks = blocks_in(forward, ActionType::forward);
  const int64_t backward_blocks = blocks_in(backward, ActionType::weight_gradient);
  Program program;
  auto next = backward.begin();
  int64_t forwards_done = 0;
  int64_t backwards_done = 0;
  for (const Action& action : forward) {
    if (action.type == ActionType::forward) {
      for (; (backwards_done + 1) * forward_blocks <= forwards_done * backward_blocks; ++next) {
        program.push_back(*next);
        backwards_done += next->type == ActionType::weight_gradient ? 1 : 0;
      }
      ++forwards_done;
    }
    program.push_back(action);
  }
  program.insert(program.end(), next, backward.end());
  return program;
}

class PipelineBuilder {
 public:
  PipelineBuilder(const PipelineSchedule& schedule, const PipelinePass& pass)
      : schedule_(schedule), pass_(pass), programs_(schedule.ranks.size()), arrived_(programs_.size()) {}

  std::vector<Program> build() {
    for (const Unit& unit : in_order_of_ending(schedule_)) {
      const Program first = actions_of(unit.actions.front());
      append(programs_[unit.rank],
             unit.actions.size() == 1 ? first : interleave(first, actions_of(unit.actions.back())));
      if (pass_.offloads_waiting_payload) offload_received(unit);
    }
    return std::move(programs_);
  }

 private:
  /// The result ends with a send. The matching receive is added to the peer's program.
  Program actions_of(const StageAction& action) {
    const MicroBatchPlan& plan = pass_.plans[action.micro_batch];
    const Range stage = pass_.stages[action.stage];
    if (action.computation == Computation::weight_gradient)
      return training_backward(plan, stage, Gradients::weight);
    if (action.computation != Computation::forward) {
      Program actions = training_backward(
          plan, stage, action.computation == Computation::backward ? Gradients::both : Gradients::input);
      if (stage.first > plan.first_trained_block)
        add_transfer(actions, action, {Computation::backward, action.stage - 1, action.micro_batch});
      return actions;
    }
    Program actions = pass_.is_training ? training_forward(plan, stage) : scoring_forward(plan, stage);
    const int64_t consumer = action.micro_batch + schedule_.feedback;
    if (stage.end < plan.blocks) {
      add_transfer(actions, action, {Computation::forward, action.stage + 1, action.micro_batch});
    } else if (schedule_.feedback > 0 && consumer < schedule_.micro_batches) {
      add_transfer(actions, action, {Computation::forward, 0, consumer});
    }
    return actions;
  }

  void add_transfer(Program& actions, const StageAction& from, const StageAction& to) {
    const int64_t sender = schedule_.stages.rank_of(from.stage);
    const int64_t receiver = schedule_.stages.rank_of(to.stage);
    if (sender == receiver) return;
    const Range stage = pass_.stages[to.stage];
    const int64_t block = to.computation == Computation::forward ? stage.first : stage.end - 1;
    Action transfer{.type = ActionType::send,
                    .blocks = {block, block + 1},
                    .micro_batch = pass_.plans[to.micro_batch].micro_batch,
                    .payload = to.computation != Computation::forward
                                   ? Payload::gradient
                                   : (block == 0 ? Payload::tokens : Payload::hidden),
                    .peer = receiver};
    actions.push_back(transfer);
    transfer.type = ActionType::receive;
    transfer.peer = sender;
    programs_[receiver].push_back(transfer);
    if (pass_.offloads_waiting_payload && transfer.payload != Payload::tokens)
      arrived_[receiver].push_back(transfer);
  }

  /// Offloads what was received during a unit, unless that unit or the next consumes it.
  void offload_received(const Unit& unit) {
    const std::vector<StageAction>& all = schedule_.ranks[unit.rank];
    const auto rest = std::span(all).subspan(unit.actions.data() - all.data());
    size_t near = unit.actions.size();
    if (near < rest.size()) near += rest[near].is_paired ? 2 : 1;
    for (Action action : std::exchange(arrived_[unit.rank], {})) {
      const auto consumes_it = [&](const StageAction& next) {
        return pass_.plans[next.micro_batch].micro_batch == action.micro_batch &&
               next.computation != Computation::weight_gradient;
      };
      action.type = ActionType::offload;
      if (std::none_of(rest.begin(), rest.begin() + static_cast<int64_t>(near), consumes_it))
        programs_[unit.rank].push_back(action);
    }
  }

  const PipelineSchedule& schedule_;
  const PipelinePass& pass_;
  std::vector<Program> programs_;
  std::vector<Program> arrived_;  ///< By rank, the receives since its last unit.
};

}  // namespace

std::vector<Program> pipeline_programs(const PipelineSchedule& schedule, const PipelinePass& pass) {
  return PipelineBuilder(schedule, pass).build();
}

}  // namespace burnish
