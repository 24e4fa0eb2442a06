#pragma once

#include "burnish/rollout/generate.h"
#include "burnish/train/memory_plan.h"

// A model's uses outside a trainer, each under a memory plan of its own. All of a mesh's ranks make each
// call.

namespace burnish {

/// [tokens, vocabulary] float32, of a model that is whole on its device.
Tensor logits(const Model& model, const Tokens& tokens);

/// A classifier's outputs: [texts, labels] float32.
Tensor classify(const Model& model, const std::vector<Tokens>& texts, const Mesh& mesh = {});

struct InferenceOptions {
  GenerationOptions generation{.num_generations = 1};
  MemoryOptions memory;
  uint64_t seed = 42;

  void visit(OptionVisitor& visit);
};

/// As `generate` in a rollout.
std::vector<Completion> complete(const Model& model, const std::vector<Tokens>& prompts,
                                 const InferenceOptions& options,
                                 const std::function<void(int64_t completion, Token token)>& on_token = {},
                                 const Mesh& mesh = {});

}  // namespace burnish
