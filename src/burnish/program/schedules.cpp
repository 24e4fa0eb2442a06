#include "burnish/program/schedules.h"

#include <deque>

namespace burnish {
namespace {

/// Writes one rank's slots. Each of its chunks takes the micro-batches in their order.
class RankWriter {
 public:
  RankWriter(const Stages& stages, int64_t rank, bool overlaps)
      : stages_(stages),
        rank_(rank),
        overlaps_(overlaps),
        forwards_(stages.chunks),
        backwards_(stages.chunks) {}

  void forward(int64_t chunk) { add(Work::forward, chunk, forwards_[chunk]++); }
  void backward(int64_t chunk) { add(Work::backward, chunk, backwards_[chunk]++); }

  /// The same as `backward`, but the weight gradient is put off.
  void input_gradient(int64_t chunk) {
    add(Work::input_gradient, chunk, backwards_[chunk]++);
    put_off_.push_back(slots_.back());
    put_off_.back().work = Work::weight_gradient;
  }

  /// The one that has been put off longest.
  void weight_gradient() {
    slots_.push_back(put_off_.front());
    put_off_.pop_front();
  }

  /// Both at once, but the gradient that another rank waits for comes first.
  void split_backward(int64_t chunk) {
    input_gradient(chunk);
    slots_.push_back(put_off_.back());
    put_off_.pop_back();
  }

  void forward_with_backward(int64_t forward_chunk, int64_t backward_chunk) {
    if (!overlaps_) {
      forward(forward_chunk);
      return stages_.is_folded ? split_backward(backward_chunk) : backward(backward_chunk);
    }
    forward(forward_chunk);
    slots_.back().is_paired = true;
    backward(backward_chunk);
  }

  int64_t forwards(int64_t chunk) const { return forwards_[chunk]; }
  int64_t put_off() const { return std::ssize(put_off_); }

  std::vector<Slot> finish() {
    while (!put_off_.empty()) weight_gradient();
    return std::move(slots_);
  }

 private:
  void add(Work work, int64_t chunk, int64_t micro_batch) {
    slots_.push_back({work, stages_.stage_of(rank_, chunk), micro_batch});
  }

  Stages stages_;
  int64_t rank_;
  bool overlaps_;
  std::vector<int64_t> forwards_;
  std::vector<int64_t> backwards_;
  std::deque<Slot> put_off_;
  std::vector<Slot> slots_;
};

template <typename Body>
void repeat(int64_t times, Body body) {
  for (int64_t time = 0; time < times; ++time) body();
}

/// A rank's place in a step.
struct Place {
  int64_t ranks = 1;
  int64_t rank = 0;
  int64_t chunks = 1;
  int64_t micro_batches = 1;

  int64_t later_ranks() const { return ranks - 1 - rank; }

  /// Interleaving takes the micro-batches through a chunk in rounds of `ranks`. One round also has the rest.
  int64_t long_round() const { return std::min(micro_batches, ranks + micro_batches % ranks); }
};

/// The chunk of each of a rank's passes in turn, on the way out.
std::vector<int64_t> chunk_order(const Place& place, bool long_round_last) {
  std::vector<int64_t> rounds(std::max<int64_t>(place.micro_batches / place.ranks, 1), place.ranks);
  (long_round_last ? rounds.back() : rounds.front()) = place.long_round();
  std::vector<int64_t> order;
  for (const int64_t round : rounds) {
    for (int64_t chunk = 0; chunk < place.chunks; ++chunk) order.insert(order.end(), round, chunk);
  }
  return order;
}

/// GPipe, 1F1B and interleaved 1F1B: `warm_up` forwards, then a forward and a backward in turn, then the
/// rest.
void alternate(RankWriter& writer, const Place& place, int64_t warm_up, bool long_round_last = false) {
  const std::vector<int64_t> forwards = chunk_order(place, /*long_round_last=*/false);
  const std::vector<int64_t> backwards = chunk_order(place, long_round_last);
  const int64_t passes = std::ssize(forwards);
  warm_up = std::min(warm_up, passes);
  for (int64_t pass = 0; pass < warm_up; ++pass) writer.forward(forwards[pass]);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t chunk = place.chunks - 1 - backwards[pass];
    if (warm_up + pass < passes) {
      writer.forward_with_backward(forwards[warm_up + pass], chunk);
    } else {
      writer.backward(chunk);
    }
  }
}

void interleaved(RankWriter& writer, const Place& place, const PipelineOptions& options) {
  const int64_t earlier_chunks = (place.chunks - 1) * place.long_round();
  // A pair needs both of its inputs at once, so it must follow one more forward.
  const int64_t for_pairs = options.forward_backward_overlap_scheduler ? 1 : 0;
  const int64_t usual = earlier_chunks + 2 * place.later_ranks() + for_pairs;
  if (place.micro_batches >= 2 * place.ranks)
    return alternate(writer, place, usual, options.best_unbalanced_scheduler);
  if (for_pairs > 0) return alternate(writer, place, usual);
  if (options.best_unbalanced_scheduler)
    return alternate(writer, place, earlier_chunks + place.later_ranks());
  // Where Paddle's rules choose, one round has all its forwards first.
  alternate(writer, place, options.pipeline_schedule ? usual : place.chunks * place.micro_batches);
}

/// ZB-H1. A later rank puts its weight gradients off for longer, to fill the wait at the end.
void zero_bubble(RankWriter& writer, const Place& place) {
  const std::vector<int64_t> order = chunk_order(place, /*long_round_last=*/false);
  const int64_t passes = std::ssize(order);
  const int64_t warm_up = std::min((place.chunks - 1) * place.long_round() + place.later_ranks(), passes);
  for (int64_t pass = 0; pass < warm_up; ++pass) writer.forward(order[pass]);
  for (int64_t pass = 0; pass < passes; ++pass) {
    if (warm_up + pass < passes) writer.forward(order[warm_up + pass]);
    writer.input_gradient(place.chunks - 1 - order[pass]);
    if (writer.put_off() > place.rank) writer.weight_gradient();
  }
}

// In a V, the chunk on the way out and the one on the way back.
constexpr int64_t out = 0;
constexpr int64_t back = 1;

void zero_bubble_v(RankWriter& writer, const Place& place) {
  const int64_t rank = place.rank;
  const int64_t remaining = place.ranks - rank;
  repeat(2 * remaining - 1, [&] { writer.forward(out); });
  repeat(rank, [&] {
    writer.forward(back);
    writer.forward(out);
  });
  repeat(remaining, [&] { writer.forward_with_backward(back, back); });
  while (writer.forwards(back) < place.micro_batches) {
    if (writer.forwards(out) < place.micro_batches) writer.forward(out);
    writer.split_backward(out);
    writer.forward_with_backward(back, back);
  }
  repeat(rank, [&] {
    writer.input_gradient(out);
    writer.input_gradient(back);
  });
  repeat(remaining, [&] { writer.split_backward(out); });
}

void dual_pipe_v(RankWriter& writer, const Place& place) {
  const int64_t later = place.later_ranks();
  const int64_t earlier = place.rank + 1;
  // 1 to 3: fill the V.
  repeat(2 * later, [&] { writer.forward(out); });
  repeat(earlier, [&] {
    writer.forward(out);
    writer.forward(back);
  });
  repeat(later, [&] {
    writer.split_backward(back);
    writer.forward(back);
  });
  // 4: the steady state. At the V's tip the first forward goes ahead, since its partner's input is not due.
  for (int64_t step = 0; step < place.micro_batches - 2 * place.ranks + earlier; ++step) {
    if (step == 0 && later == 0) {
      writer.forward(out);
      writer.split_backward(back);
    } else {
      writer.forward_with_backward(out, back);
    }
    writer.forward_with_backward(back, out);
  }
  // 5 to 7: drain it, putting weight gradients off. 8, which does them, is left to the writer.
  repeat(later, [&] {
    writer.split_backward(back);
    writer.forward_with_backward(back, out);
  });
  for (int64_t pass = 0; pass < 2 * earlier; ++pass) {
    const int64_t chunk = pass % 2 == 0 ? back : out;
    pass < earlier ? writer.split_backward(chunk) : writer.input_gradient(chunk);
  }
  repeat(later, [&] {
    writer.weight_gradient();
    writer.input_gradient(out);
  });
}

std::vector<Slot> rank_slots(const PipelineOptions& options, Place place) {
  const std::string schedule = options.schedule();
  const bool overlaps = options.forward_backward_overlap_scheduler && can_overlap(options);
  const int64_t micro_batches = place.micro_batches;
  RankWriter writer(options.stages(), place.rank, overlaps);
  if (schedule == "gpipe") alternate(writer, place, micro_batches);
  if (schedule == "1f1b")
    alternate(writer, place, overlaps ? 2 * place.later_ranks() + 1 : place.later_ranks());
  if (schedule == "interleaved") interleaved(writer, place, options);
  if (schedule == "zero_bubble") zero_bubble(writer, place);
  if (schedule == "dualpipev") dual_pipe_v(writer, place);
  if (schedule == "zbv") {
    // It is made for a full V, and then loses the micro-batches that are not there.
    place.micro_batches = std::max(micro_batches, 2 * place.ranks - 1);
    zero_bubble_v(writer, place);
  }
  std::vector<Slot> slots = writer.finish();
  std::erase_if(slots, [&](const Slot& slot) { return slot.micro_batch >= micro_batches; });
  return slots;
}

}  // namespace

bool can_overlap(const PipelineOptions& options) {
  const std::string schedule = options.schedule();
  return schedule == "1f1b" || schedule == "interleaved" || schedule == "dualpipev";
}

Timetable training_timetable(const PipelineOptions& options, int64_t micro_batches) {
  const Stages stages = options.stages();
  Timetable timetable{stages, std::max(micro_batches, options.least_micro_batches())};
  for (int64_t rank = 0; rank < stages.ranks; ++rank) {
    timetable.ranks.push_back(
        rank_slots(options, {stages.ranks, rank, stages.chunks, timetable.micro_batches}));
  }
  return timetable;
}

Timetable forward_timetable(const Stages& stages, int64_t micro_batches, int64_t in_flight) {
  // A rank of a V meets micro-batches going both ways, and spacing them keeps the two apart.
  const int64_t spacing = stages.is_folded ? 2 : 1;
  const auto tick = [&](const Slot& slot) {
    return slot.micro_batch / in_flight * stages.count() + slot.micro_batch % in_flight * spacing +
           slot.stage;
  };
  Timetable timetable{stages, micro_batches, std::vector<std::vector<Slot>>(stages.ranks)};
  for (int64_t micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
    for (int64_t stage = 0; stage < stages.count(); ++stage) {
      timetable.ranks[stages.rank_of(stage)].push_back({Work::forward, stage, micro_batch});
    }
  }
  for (std::vector<Slot>& slots : timetable.ranks) {
    std::stable_sort(slots.begin(), slots.end(),
                     [&](const Slot& one, const Slot& other) { return tick(one) < tick(other); });
  }
  return timetable;
}

}  // namespace burnish
