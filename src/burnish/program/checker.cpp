#include "burnish/program/checker.h"

#include <deque>
#include <map>
#include <set>

#include "burnish/core/error.h"

namespace burnish {
namespace {

constexpr int64_t nowhere = -1;

enum class Stage { untouched, forwarded, recomputed, has_input_gradient, finished };

struct BlockState {
  Stage stage = Stage::untouched;
  Keep keep = Keep::nothing;
  int64_t rank = nowhere;
};

/// A micro-batch has one piece of cargo at a time: its tokens, then its hidden state, then its gradient.
struct MicroBatch {
  std::vector<BlockState> blocks;
  Cargo cargo = Cargo::tokens;
  int64_t block = 0;  ///< That takes it next.
  int64_t rank = 0;
  std::set<int64_t> awaited_by;   ///< The ranks whose receives have not been matched.
  std::set<int64_t> buffered_by;  ///< Those with a receive's buffer on the device.
  bool is_read_out = false;
};

class Checker {
 public:
  Checker(const std::vector<Program>& programs, const PipelinePass& pass, int64_t feedback)
      : programs_(programs),
        pass_(pass),
        feedback_(feedback),
        next_(programs.size()),
        held_(programs.size()),
        peaks_(programs.size()) {
    for (const Route& route : pass.routes) {
      const bool is_fed = feedback > 0 && std::ssize(micro_batches_) >= feedback;
      micro_batches_.push_back(
          {.blocks = std::vector<BlockState>(route.blocks), .rank = is_fed ? nowhere : 0});
    }
  }

  std::vector<Peaks> run() {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (rank_ = 0; rank_ < std::ssize(programs_); ++rank_) {
        for (; next_[rank_] < programs_[rank_].size() && attempt(); ++next_[rank_]) has_moved = true;
      }
    }
    for (rank_ = 0; rank_ < std::ssize(programs_); ++rank_) {
      if (next_[rank_] < programs_[rank_].size()) reject("waits for ever");
    }
    for (size_t index = 0; index < micro_batches_.size(); ++index)
      check_done(micro_batches_[index], pass_.routes[index]);
    return peaks_;
  }

 private:
  const Action& action() const { return programs_[rank_][next_[rank_]]; }

  [[noreturn]] void reject(std::string_view why) const {
    fail("A pipeline's program is wrong: on rank {}, {} of block {} for micro-batch {} {}.", rank_,
         name_of(action().verb), action().blocks.first, action().micro_batch, why);
  }

  void demand(bool condition, std::string_view why) const {
    if (!condition) reject(why);
  }

  /// Returns false if the action must wait.
  bool attempt() {
    const int64_t index = action().micro_batch - pass_.routes.front().micro_batch;
    demand(index >= 0 && index < std::ssize(micro_batches_), "is of no micro-batch");
    MicroBatch& own = micro_batches_[index];
    const Range blocks = action().blocks;
    demand(blocks.size() == 1 && blocks.first >= 0 && blocks.first < std::ssize(own.blocks),
           "is not of one block");
    const Verb verb = action().verb;
    const bool takes_cargo = verb == Verb::forward || verb == Verb::input_gradient || verb == Verb::offload;
    if (takes_cargo && own.awaited_by.contains(rank_)) return false;
    if (takes_cargo && own.buffered_by.erase(rank_) > 0) --held_[rank_].waiting_cargo;

    if (verb == Verb::send) return send(own);
    if (verb == Verb::receive) {
      receive(own);
    } else if (verb == Verb::readout) {
      read_out(own, index);
    } else if (verb == Verb::offload) {
      demand_cargo(own, action().cargo);
    } else {
      compute(own, own.blocks[blocks.first]);
    }
    peaks_[rank_] = {std::max(peaks_[rank_].records, held_[rank_].records),
                     std::max(peaks_[rank_].waiting_cargo, held_[rank_].waiting_cargo)};
    return true;
  }

  void demand_cargo(const MicroBatch& own, Cargo cargo) const {
    demand(own.rank == rank_ && own.cargo == cargo && own.block == action().blocks.first,
           "does not have its input");
  }

  void compute(MicroBatch& own, BlockState& block) {
    const Verb verb = action().verb;
    if (verb == Verb::forward) {
      demand_cargo(own, own.block == 0 ? Cargo::tokens : Cargo::hidden);
      block = {Stage::forwarded, action().keep, rank_};
      held_[rank_].records += block.keep == Keep::nothing ? 0 : 1;
      own.cargo = Cargo::hidden;
      ++own.block;
      return;
    }
    demand(block.rank == rank_ && block.keep != Keep::nothing, "has no record");
    const auto move_on = [&](Stage from, Stage to) {
      demand(std::exchange(block.stage, to) == from, "is out of turn");
    };
    if (verb == Verb::recompute) return move_on(Stage::forwarded, Stage::recomputed);
    if (verb == Verb::input_gradient) {
      demand_cargo(own, Cargo::gradient);
      move_on(block.keep == Keep::input ? Stage::recomputed : Stage::forwarded, Stage::has_input_gradient);
      --own.block;
      return;
    }
    demand(verb == Verb::weight_gradient, "has no place in a pipeline");
    move_on(Stage::has_input_gradient, Stage::finished);
    --held_[rank_].records;
  }

  void read_out(MicroBatch& own, int64_t index) {
    demand(own.rank == rank_ && own.block == std::ssize(own.blocks), "does not have its input");
    own.is_read_out = true;
    own.cargo = Cargo::gradient;
    --own.block;
    if (feedback_ > 0 && index + feedback_ < std::ssize(micro_batches_))
      micro_batches_[index + feedback_].rank = rank_;
  }

  void receive(MicroBatch& own) {
    demand(own.buffered_by.insert(rank_).second, "comes before the last one's cargo is taken");
    posted_[{rank_, action().peer}].push_back(&action());
    own.awaited_by.insert(rank_);
    ++held_[rank_].waiting_cargo;
  }

  bool send(MicroBatch& own) {
    const int64_t peer = action().peer;
    demand_cargo(own, action().cargo);
    std::deque<const Action*>& theirs = posted_[{peer, rank_}];
    if (theirs.empty() || !posted_[{rank_, peer}].empty()) return false;
    const Action& receive = *theirs.front();
    demand(receive.micro_batch == action().micro_batch && receive.cargo == action().cargo &&
               receive.blocks.first == action().blocks.first,
           "meets the receive of something else");
    theirs.pop_front();
    own.rank = peer;
    own.awaited_by.erase(peer);
    return true;
  }

  void check_done(const MicroBatch& own, const Route& route) const {
    bool is_done = own.is_read_out && own.awaited_by.empty();
    for (int64_t block = route.first_trained_block; pass_.learns && block < route.blocks; ++block) {
      is_done &= own.blocks[block].stage == Stage::finished;
    }
    require(is_done, "A pipeline's program is wrong: it leaves micro-batch {} unfinished.",
            route.micro_batch);
  }

  const std::vector<Program>& programs_;
  const PipelinePass& pass_;
  int64_t feedback_;
  std::vector<size_t> next_;
  std::vector<Peaks> held_;
  std::vector<Peaks> peaks_;
  std::vector<MicroBatch> micro_batches_;
  std::map<std::pair<int64_t, int64_t>, std::deque<const Action*>> posted_;  ///< By receiver and sender.
  int64_t rank_ = 0;
};

}  // namespace

std::vector<Peaks> check_programs(const std::vector<Program>& programs, const PipelinePass& pass,
                                  int64_t feedback) {
  return Checker(programs, pass, feedback).run();
}

}  // namespace burnish
