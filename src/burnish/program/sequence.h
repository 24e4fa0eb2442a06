#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "burnish/core/ragged.h"
#include "burnish/core/range.h"

namespace burnish {

using Token = int32_t;
using Tokens = std::vector<Token>;

/// Tokens, and the positions at which the model's output is wanted. The output at a position scores the token
/// that follows it.
struct Sequence {
  Tokens tokens;
  std::vector<int32_t> outputs;    ///< Ascending.
  std::vector<int32_t> tape_rows;  ///< The tape's row for each token, if generation filled a tape.
  int32_t tape_replica = 0;        ///< The replica that generated it.
  /// [its first tokens, layers, experts per token] int16 on the host: what the sampler picked. It may be
  /// absent.
  Tensor expert_picks;

  int64_t images = 0;  ///< Identifies its images to a module, or is 0.
  int32_t batch = 0;   ///< Which of a step's per-device batches it is in, for the experts' balance loss.

  /// In generation, its first tokens that are in the KV cache. They get no rows, and it must have a
  /// `prefix_group` of its own.
  int32_t cached = 0;

  // `for_model` sets these two.
  bool is_whole = false;     ///< Whether the tokens after the last output are computed too.
  int32_t prefix_group = 0;  ///< Only sequences of one group share a prefix.

  int64_t inputs() const {
    if (is_whole) return std::ssize(tokens);
    return outputs.empty() ? 0 : outputs.back() + 1;
  }

  /// A hash of the tokens, the outputs and the images.
  uint64_t fingerprint() const;
};

/// A prompt and its completion, with an output that scores each token of the completion.
Sequence prompt_and_completion(const Tokens& prompt, const Tokens& completion);

/// A text for a classifier. As in transformers, its one output is at the last token that is not padding.
Sequence classifier_input(Tokens tokens, std::optional<int64_t> pad_token);

Ragged outputs_by_sequence(std::span<const Sequence> sequences, at::Device device = at::kCPU);

/// Sharing fewer tokens than this costs more in attention calls than it saves.
inline constexpr int64_t min_shared_prefix = 16;

inline int64_t common_prefix_length(const Sequence& one, const Sequence& other) {
  if (one.prefix_group != other.prefix_group) return 0;
  const auto end = one.tokens.begin() + std::min(one.inputs(), other.inputs());
  return std::mismatch(one.tokens.begin(), end, other.tokens.begin()).first - one.tokens.begin();
}

/// Splits sequences into balanced micro-batches of at most about `max_tokens`. Groups of `keep_together`
/// consecutive sequences are never split. Token counts assume that only neighbours share a prefix.
std::vector<Range> split_micro_batches(std::span<const Sequence> sequences, int64_t max_tokens,
                                       int64_t keep_together = 1);

/// Splits them into exactly `count` balanced parts. The last parts may be empty.
std::vector<Range> split_evenly(std::span<const Sequence> sequences, int64_t count,
                                int64_t keep_together = 1);

/// How many tokens the sequences pack to, if only neighbours share a prefix.
int64_t packed_tokens(std::span<const Sequence> sequences);

}  // namespace burnish
