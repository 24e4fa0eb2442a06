#include "burnish/program/sequence.h"

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/random.h"

namespace burnish {
namespace {

// A prefill holds one layer's keys and values of its cached tokens, which is little beside a new token's
// work.
constexpr int64_t cached_tokens_per_token = 32;

/// The tokens that `units` add to a micro-batch that starts at the sequence `first`.
int64_t added_tokens(std::span<const Sequence> sequences, Range units, int64_t first) {
  int64_t tokens = 0;
  for (int64_t index = units.first; index < units.end; ++index) {
    const int64_t shared = index > first ? common_prefix_length(sequences[index - 1], sequences[index]) : 0;
    tokens += sequences[index].inputs() - (shared >= min_shared_prefix ? shared : 0);
    tokens -= sequences[index].cached - sequences[index].cached / cached_tokens_per_token;
  }
  return tokens;
}

std::vector<Range> fill_greedily(std::span<const Sequence> sequences, int64_t max_tokens,
                                 int64_t keep_together) {
  std::vector<Range> parts;
  int64_t filled = 0;
  for (Range next{0, keep_together}; next.end <= std::ssize(sequences);
       next = {next.end, next.end + keep_together}) {
    if (parts.empty() ||
        (filled > 0 && filled + added_tokens(sequences, next, parts.back().first) > max_tokens)) {
      parts.push_back({next.first, next.first});
      filled = 0;
    }
    filled += added_tokens(sequences, next, parts.back().first);
    parts.back().end = next.end;
  }
  return parts;
}

/// Searches for the smallest token budget that needs at most `count` parts. That balances them, so that none
/// is too small to be fast.
std::vector<Range> balance(std::span<const Sequence> sequences, int64_t enough, size_t count,
                           int64_t keep_together) {
  int64_t too_few = 0;
  while (count > 1 && enough - too_few > 1 + enough / 64) {
    const int64_t middle = (too_few + enough) / 2;
    (fill_greedily(sequences, middle, keep_together).size() <= count ? enough : too_few) = middle;
  }
  return fill_greedily(sequences, enough, keep_together);
}

}  // namespace

uint64_t Sequence::fingerprint() const {
  RandomKey key = tokens.size();
  for (const Token token : tokens) key = derive_key(key, token);
  for (const int32_t position : outputs) key = derive_key(key, position);
  return images == 0 ? key : derive_key(key, images);
}

Sequence prompt_and_completion(const Tokens& prompt, const Tokens& completion) {
  Sequence sequence{.tokens = prompt, .outputs = std::vector<int32_t>(completion.size())};
  sequence.tokens.insert(sequence.tokens.end(), completion.begin(), completion.end());
  std::iota(sequence.outputs.begin(), sequence.outputs.end(), prompt.size() - 1);
  return sequence;
}

Sequence classifier_input(Tokens tokens, std::optional<int64_t> pad_token) {
  require(!tokens.empty(), "A classifier cannot score a text that has no tokens.");
  auto last = static_cast<int32_t>(tokens.size() - 1);
  while (last > 0 && tokens[last] == pad_token) --last;
  return {.tokens = std::move(tokens), .outputs = {last}};
}

Ragged outputs_by_sequence(std::span<const Sequence> sequences, at::Device device) {
  std::vector<int64_t> lengths(sequences.size());
  for (size_t index = 0; index < sequences.size(); ++index)
    lengths[index] = std::ssize(sequences[index].outputs);
  return Ragged(lengths, device);
}

std::vector<Range> split_micro_batches(std::span<const Sequence> sequences, int64_t max_tokens,
                                       int64_t keep_together) {
  return balance(sequences, max_tokens, fill_greedily(sequences, max_tokens, keep_together).size(),
                 keep_together);
}

std::vector<Range> split_evenly(std::span<const Sequence> sequences, int64_t count, int64_t keep_together) {
  std::vector<Range> parts = balance(sequences, packed_tokens(sequences), count, keep_together);
  parts.resize(count, {std::ssize(sequences), std::ssize(sequences)});
  return parts;
}

int64_t packed_tokens(std::span<const Sequence> sequences) {
  return added_tokens(sequences, {0, std::ssize(sequences)}, 0);
}

}  // namespace burnish
