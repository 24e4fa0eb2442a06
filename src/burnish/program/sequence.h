#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "burnish/core/ragged.h"

namespace burnish {

using Token = int32_t;
using Tokens = std::vector<Token>;

/// Tokens, and the positions at which the model's output is wanted. The output at a position scores the token
/// that follows it, and nothing after the last output is computed.
struct Sequence {
  Tokens tokens;
  std::vector<int32_t> outputs;    ///< Ascending.
  std::vector<int32_t> tape_rows;  ///< Where generation left each token's activations, if it did.
  int32_t tape_holder = 0;         ///< The replica that generated it.

  int64_t inputs() const { return outputs.empty() ? 0 : outputs.back() + 1; }

  /// A hash of the tokens and the outputs.
  uint64_t fingerprint() const;
};

/// With an output for each token of the completion.
Sequence continued(const Tokens& prompt, const Tokens& completion);

/// With the one output at which a classifier scores it. transformers takes the last token that is not
/// padding.
Sequence classified(Tokens tokens, std::optional<int64_t> pad_token);

Ragged outputs_by_sequence(std::span<const Sequence> sequences, at::Device device = at::kCPU);

/// Sharing fewer tokens than this costs more in attention calls than it saves.
inline constexpr int64_t least_saved_tokens = 16;

inline int64_t common_inputs(const Sequence& one, const Sequence& other) {
  const auto end = one.tokens.begin() + std::min(one.inputs(), other.inputs());
  return std::mismatch(one.tokens.begin(), end, other.tokens.begin()).first - one.tokens.begin();
}

}  // namespace burnish
