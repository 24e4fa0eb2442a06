#pragma once

#include "burnish/rollout/generate.h"
#include "burnish/train/memory_plan.h"

namespace burnish {

// Uses of a model outside a trainer. Each makes its own memory plan, and all ranks of the mesh make the call.

/// Returns [tokens, vocabulary] float32. The model must not be sharded, offloaded or pipelined.
Tensor logits(const Model& model, const Tokens& tokens);

/// A classifier's outputs: [texts, labels] float32.
Tensor classify(const Model& model, const std::vector<Tokens>& texts, const Mesh& mesh = {});

/// The log-probabilities at all the sequences' outputs, in order: [outputs] float32.
Tensor log_probs(const Model& model, const std::vector<Sequence>& sequences,
                 const MemoryOptions& memory = {});

struct InferenceOptions {
  GenerationOptions generation{.num_generations = 1};
  MemoryOptions memory;
  uint64_t seed = 42;

  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, generation, memory, seed); }
};

/// Calls `generate`, and retries if it runs out of memory.
std::vector<Episode> complete(const Model& model, const std::vector<Tokens>& prompts,
                              const InferenceOptions& options,
                              const std::function<void(int64_t episode, Token token)>& on_token = {},
                              const Mesh& mesh = {}, std::span<const int64_t> images = {},
                              Environment* environment = nullptr, std::span<const int64_t> rows = {});

/// Runs training passes and decode steps on made-up tokens, and reads no result. Tensors on the `meta` device
/// have no values, so there it throws if any of that reads from the device, which a CUDA graph would forbid.
void smoke_test(const Model& model);

}  // namespace burnish
