#include "burnish/program/checker.h"

#include <deque>
#include <map>
#include <set>

#include "burnish/core/error.h"

namespace burnish {
namespace {

constexpr int64_t no_rank = -1;

enum class BlockStatus { untouched, forwarded, recomputed, has_input_gradient, finished };

struct BlockState {
  BlockStatus status = BlockStatus::untouched;
  Keep keep = Keep::nothing;
  int64_t rank = no_rank;
};

/// A micro-batch has one payload at a time: its tokens, then its hidden state, then its gradient.
struct CheckedMicroBatch {
  std::vector<BlockState> blocks;
  Payload payload = Payload::tokens;
  int64_t block = 0;  ///< The block that consumes the payload next.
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
    for (const MicroBatchPlan& plan : pass.plans) {
      const bool awaits_tokens = feedback > 0 && std::ssize(micro_batches_) >= feedback;
      micro_batches_.push_back(
          {.blocks = std::vector<BlockState>(plan.blocks), .rank = awaits_tokens ? no_rank : 0});
    }
  }

  std::vector<PeakUsage> run() {
    for (bool has_progressed = true; std::exchange(has_progressed, false);) {
      for (rank_ = 0; rank_ < std::ssize(programs_); ++rank_) {
        for (; next_[rank_] < programs_[rank_].size() && attempt(); ++next_[rank_]) has_progressed = true;
      }
    }
    for (rank_ = 0; rank_ < std::ssize(programs_); ++rank_) {
      if (next_[rank_] < programs_[rank_].size()) fail_with("waits for ever");
    }
    for (size_t index = 0; index < micro_batches_.size(); ++index)
      check_done(micro_batches_[index], pass_.plans[index]);
    return peaks_;
  }

 private:
  const Action& action() const { return programs_[rank_][next_[rank_]]; }

  [[noreturn]] void fail_with(std::string_view why) const {
    fail("A pipeline's program is wrong: on rank {}, {} of block {} for micro-batch {} {}.", rank_,
         name_of(action().type), action().blocks.first, action().micro_batch, why);
  }

  void expect(bool condition, std::string_view why) const {
    if (!condition) fail_with(why);
  }

  /// Returns false if the action must wait.
  bool attempt() {
    const int64_t index = action().micro_batch - pass_.plans.front().micro_batch;
    expect(index >= 0 && index < std::ssize(micro_batches_), "is of no micro-batch");
    CheckedMicroBatch& state = micro_batches_[index];
    const Range blocks = action().blocks;
    expect(blocks.size() == 1 && blocks.first >= 0 && blocks.first < std::ssize(state.blocks),
           "is not of one block");
    const ActionType type = action().type;
    const bool takes_payload =
        type == ActionType::forward || type == ActionType::input_gradient || type == ActionType::offload;
    if (takes_payload && state.awaited_by.contains(rank_)) return false;
    if (takes_payload && state.buffered_by.erase(rank_) > 0) --held_[rank_].waiting_payload;

    if (type == ActionType::send) return send(state);
    if (type == ActionType::receive) {
      receive(state);
    } else if (type == ActionType::readout) {
      read_out(state, index);
    } else if (type == ActionType::offload) {
      expect_payload(state, action().payload);
    } else {
      compute(state, state.blocks[blocks.first]);
    }
    peaks_[rank_] = {std::max(peaks_[rank_].records, held_[rank_].records),
                     std::max(peaks_[rank_].waiting_payload, held_[rank_].waiting_payload)};
    return true;
  }

  void expect_payload(const CheckedMicroBatch& state, Payload payload) const {
    expect(state.rank == rank_ && state.payload == payload && state.block == action().blocks.first,
           "does not have its input");
  }

  void compute(CheckedMicroBatch& state, BlockState& block) {
    const ActionType type = action().type;
    if (type == ActionType::forward) {
      expect_payload(state, state.block == 0 ? Payload::tokens : Payload::hidden);
      block = {BlockStatus::forwarded, action().keep, rank_};
      held_[rank_].records += block.keep == Keep::nothing ? 0 : 1;
      state.payload = Payload::hidden;
      ++state.block;
      return;
    }
    expect(block.rank == rank_ && block.keep != Keep::nothing, "has no record");
    const auto advance = [&](BlockStatus from, BlockStatus to) {
      expect(std::exchange(block.status, to) == from, "is out of turn");
    };
    if (type == ActionType::recompute) return advance(BlockStatus::forwarded, BlockStatus::recomputed);
    if (type == ActionType::input_gradient) {
      expect_payload(state, Payload::gradient);
      advance(block.keep == Keep::input ? BlockStatus::recomputed : BlockStatus::forwarded,
              BlockStatus::has_input_gradient);
      --state.block;
      return;
    }
    expect(type == ActionType::weight_gradient, "has no place in a pipeline");
    advance(BlockStatus::has_input_gradient, BlockStatus::finished);
    --held_[rank_].records;
  }

  void read_out(CheckedMicroBatch& state, int64_t index) {
    expect(state.rank == rank_ && state.block == std::ssize(state.blocks), "does not have its input");
    state.is_read_out = true;
    state.payload = Payload::gradient;
    --state.block;
    if (feedback_ > 0 && index + feedback_ < std::ssize(micro_batches_))
      micro_batches_[index + feedback_].rank = rank_;
  }

  void receive(CheckedMicroBatch& state) {
    expect(state.buffered_by.insert(rank_).second, "comes before the last one's cargo is taken");
    posted_[{rank_, action().peer}].push_back(&action());
    state.awaited_by.insert(rank_);
    ++held_[rank_].waiting_payload;
  }

  bool send(CheckedMicroBatch& state) {
    const int64_t peer = action().peer;
    expect_payload(state, action().payload);
    std::deque<const Action*>& theirs = posted_[{peer, rank_}];
    if (theirs.empty() || !posted_[{rank_, peer}].empty()) return false;
    const Action& receive = *theirs.front();
    expect(receive.micro_batch == action().micro_batch && receive.payload == action().payload &&
               receive.blocks.first == action().blocks.first,
           "meets the receive of something else");
    theirs.pop_front();
    state.rank = peer;
    state.awaited_by.erase(peer);
    return true;
  }

  void check_done(const CheckedMicroBatch& state, const MicroBatchPlan& plan) const {
    bool is_done = state.is_read_out && state.awaited_by.empty();
    for (int64_t block = plan.first_trained_block; pass_.is_training && block < plan.blocks; ++block) {
      is_done &= state.blocks[block].status == BlockStatus::finished;
    }
    require(is_done, "A pipeline's program is wrong: it leaves micro-batch {} unfinished.", plan.micro_batch);
  }

  const std::vector<Program>& programs_;
  const PipelinePass& pass_;
  int64_t feedback_;
  std::vector<size_t> next_;
  std::vector<PeakUsage> held_;
  std::vector<PeakUsage> peaks_;
  std::vector<CheckedMicroBatch> micro_batches_;
  std::map<std::pair<int64_t, int64_t>, std::deque<const Action*>> posted_;  ///< By receiver and sender.
  int64_t rank_ = 0;
};

}  // namespace

std::vector<PeakUsage> check_programs(const std::vector<Program>& programs, const PipelinePass& pass,
                                      int64_t feedback) {
  return Checker(programs, pass, feedback).run();
}

}  // namespace burnish
