#pragma once

#include <functional>
#include <span>
#include <vector>

#include "burnish/core/meter.h"
#include "burnish/core/random.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/limits.h"
#include "burnish/program/tape.h"
#include "burnish/rollout/options.h"

namespace burnish {

struct Completion {
  Tokens tokens;                 ///< With the stop token, if it reached one.
  std::vector<float> log_probs;  ///< Of each token, at the sampling temperature.
  bool stopped = false;
  int32_t replica = 0;  ///< That generated it.

  /// On that replica, if it filled a tape: of the prompt's tokens, then of its own but the last.
  std::vector<int32_t> tape_rows;
};

struct Rollout {
  const Model& model;
  const GenerationOptions& options;
  const Limits& limits;
  Meter& meter;
  RandomKey key = 0;     ///< With a prompt's index, the sample's and the position, it fixes each draw.
  Tape* tape = nullptr;  ///< Not in a pipeline.
  Mesh mesh;
  std::function<void(int64_t completion, Token token)> on_token;
};

/// `num_generations` completions of each prompt, in order. A prompt is computed once for all of them, a
/// finished sequence leaves the batch at once, and a waiting one takes its place. Each replica generates
/// a share of the prompts, with its stages' weights gathered whole, and all ranks get all completions.
std::vector<Completion> generate(const Rollout& rollout, std::span<const Tokens> prompts);

}  // namespace burnish
