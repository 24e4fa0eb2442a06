#include "burnish/program/pipeline.h"

#include <span>

namespace burnish {
namespace {

/// A slot, or a pair of them.
struct Unit {
  int64_t rank = 0;
  std::span<const Slot> slots;
};

std::vector<Unit> in_order_of_ending(const Timetable& timetable) {
  std::vector<Unit> units;
  for (int64_t rank = 0; rank < std::ssize(timetable.ranks); ++rank) {
    const std::span<const Slot> slots = timetable.ranks[rank];
    for (size_t next = 0; next < slots.size(); next += units.back().slots.size()) {
      units.push_back({rank, slots.subspan(next, slots[next].is_paired ? 2 : 1)});
    }
  }
  std::stable_sort(units.begin(), units.end(), [](const Unit& one, const Unit& other) {
    return one.slots.back().end < other.slots.back().end;
  });
  return units;
}

/// Takes the two in turn, a block at a time and evenly. The forward starts first and ends first, so the
/// backward's cargo arrives under it, and its own leaves under the backward.
Program interleave(const Program& forward, const Program& backward) {
  const auto blocks_in = [](const Program& program, Verb verb) {
    return std::count_if(program.begin(), program.end(),
                         [&](const Action& action) { return action.verb == verb; });
  };
  const int64_t forward_blocks = blocks_in(forward, Verb::forward);
  const int64_t backward_blocks = blocks_in(backward, Verb::weight_gradient);
  Program program;
  auto next = backward.begin();
  int64_t forwards_done = 0;
  int64_t backwards_done = 0;
  for (const Action& action : forward) {
    if (action.verb == Verb::forward) {
      for (; (backwards_done + 1) * forward_blocks <= forwards_done * backward_blocks; ++next) {
        program.push_back(*next);
        backwards_done += next->verb == Verb::weight_gradient ? 1 : 0;
      }
      ++forwards_done;
    }
    program.push_back(action);
  }
  program.insert(program.end(), next, backward.end());
  return program;
}

class PipelineWriter {
 public:
  PipelineWriter(const Timetable& timetable, const PipelinePass& pass)
      : timetable_(timetable), pass_(pass), programs_(timetable.ranks.size()), arrived_(programs_.size()) {}

  std::vector<Program> write() {
    for (const Unit& unit : in_order_of_ending(timetable_)) {
      const Program first = actions_of(unit.slots.front());
      append(programs_[unit.rank],
             unit.slots.size() == 1 ? first : interleave(first, actions_of(unit.slots.back())));
      if (pass_.offloads_waiting_cargo) offload_what_waits(unit);
    }
    return std::move(programs_);
  }

 private:
  /// Ends with the send of its result, whose receive it adds to the peer's program.
  Program actions_of(const Slot& slot) {
    const Route& route = pass_.routes[slot.micro_batch];
    const Range stage = pass_.stages[slot.stage];
    if (slot.work == Work::weight_gradient) return training_backward(route, stage, Gradients::weight);
    if (slot.work != Work::forward) {
      Program actions =
          training_backward(route, stage, slot.work == Work::backward ? Gradients::both : Gradients::input);
      if (stage.first > route.first_trained_block)
        hand_over(actions, slot, {Work::backward, slot.stage - 1, slot.micro_batch});
      return actions;
    }
    Program actions = pass_.learns ? training_forward(route, stage) : scoring_forward(route, stage);
    const int64_t fed = slot.micro_batch + timetable_.feedback;
    if (stage.end < route.blocks) {
      hand_over(actions, slot, {Work::forward, slot.stage + 1, slot.micro_batch});
    } else if (timetable_.feedback > 0 && fed < timetable_.micro_batches) {
      hand_over(actions, slot, {Work::forward, 0, fed});
    }
    return actions;
  }

  void hand_over(Program& actions, const Slot& from, const Slot& to) {
    const int64_t sender = timetable_.stages.rank_of(from.stage);
    const int64_t receiver = timetable_.stages.rank_of(to.stage);
    if (sender == receiver) return;
    const Range stage = pass_.stages[to.stage];
    const int64_t block = to.work == Work::forward ? stage.first : stage.end - 1;
    Action transfer{
        .verb = Verb::send,
        .blocks = {block, block + 1},
        .micro_batch = pass_.routes[to.micro_batch].micro_batch,
        .cargo = to.work != Work::forward ? Cargo::gradient : (block == 0 ? Cargo::tokens : Cargo::hidden),
        .peer = receiver};
    actions.push_back(transfer);
    transfer.verb = Verb::receive;
    transfer.peer = sender;
    programs_[receiver].push_back(transfer);
    if (pass_.offloads_waiting_cargo && transfer.cargo != Cargo::tokens)
      arrived_[receiver].push_back(transfer);
  }

  /// What has arrived during a unit goes to the host, unless that unit or the next takes it.
  void offload_what_waits(const Unit& unit) {
    const std::vector<Slot>& all = timetable_.ranks[unit.rank];
    const auto rest = std::span(all).subspan(unit.slots.data() - all.data());
    size_t near = unit.slots.size();
    if (near < rest.size()) near += rest[near].is_paired ? 2 : 1;
    for (Action action : std::exchange(arrived_[unit.rank], {})) {
      const auto takes_it = [&](const Slot& slot) {
        return pass_.routes[slot.micro_batch].micro_batch == action.micro_batch &&
               slot.work != Work::weight_gradient;
      };
      action.verb = Verb::offload;
      if (std::none_of(rest.begin(), rest.begin() + static_cast<int64_t>(near), takes_it))
        programs_[unit.rank].push_back(action);
    }
  }

  const Timetable& timetable_;
  const PipelinePass& pass_;
  std::vector<Program> programs_;
  std::vector<Program> arrived_;  ///< By rank, the receives since its last unit.
};

}  // namespace

std::vector<Program> pipeline_programs(const Timetable& timetable, const PipelinePass& pass) {
  return PipelineWriter(timetable, pass).write();
}

}  // namespace burnish
