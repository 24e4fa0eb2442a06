#include "burnish/program/cutting.h"

namespace burnish {
namespace {

/// The tokens that `units` add to a micro-batch that starts at the sequence `first`.
int64_t added_tokens(std::span<const Sequence> sequences, Range units, int64_t first) {
  int64_t tokens = 0;
  for (int64_t index = units.first; index < units.end; ++index) {
    const int64_t shared = index > first ? common_inputs(sequences[index - 1], sequences[index]) : 0;
    tokens += sequences[index].inputs() - (shared >= least_saved_tokens ? shared : 0);
  }
  return tokens;
}

std::vector<Range> fill_in_turn(std::span<const Sequence> sequences, int64_t most_tokens, int64_t unit) {
  std::vector<Range> runs;
  int64_t filled = 0;
  for (Range next{0, unit}; next.end <= std::ssize(sequences); next = {next.end, next.end + unit}) {
    if (runs.empty() ||
        (filled > 0 && filled + added_tokens(sequences, next, runs.back().first) > most_tokens)) {
      runs.push_back({next.first, next.first});
      filled = 0;
    }
    filled += added_tokens(sequences, next, runs.back().first);
    runs.back().end = next.end;
  }
  return runs;
}

/// The least budget that needs no more than `count` runs evens them out, so that none is too small to be
/// fast.
std::vector<Range> even_out(std::span<const Sequence> sequences, int64_t enough, size_t count, int64_t unit) {
  int64_t too_few = 0;
  while (count > 1 && enough - too_few > 1 + enough / 64) {
    const int64_t middle = (too_few + enough) / 2;
    (fill_in_turn(sequences, middle, unit).size() <= count ? enough : too_few) = middle;
  }
  return fill_in_turn(sequences, enough, unit);
}

}  // namespace

std::vector<Range> cut_micro_batches(std::span<const Sequence> sequences, int64_t most_tokens, int64_t unit) {
  return even_out(sequences, most_tokens, fill_in_turn(sequences, most_tokens, unit).size(), unit);
}

std::vector<Range> cut_evenly(std::span<const Sequence> sequences, int64_t count, int64_t unit) {
  std::vector<Range> runs = even_out(sequences, packed_tokens(sequences), count, unit);
  runs.resize(count, {std::ssize(sequences), std::ssize(sequences)});
  return runs;
}

int64_t packed_tokens(std::span<const Sequence> sequences) {
  return added_tokens(sequences, {0, std::ssize(sequences)}, 0);
}

}  // namespace burnish
