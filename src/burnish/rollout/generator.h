#pragma once

#include "burnish/rollout/generate.h"

namespace burnish {

/// Takes the memory for one replica's prompts, the first of which is `first_prompt` of the rollout's. The
/// result completes them, with weights that are whole. All the replica's stages must call it.
std::function<std::vector<Completion>()> prepare_generation(const Rollout& rollout,
                                                            std::span<const Tokens> prompts,
                                                            int64_t first_prompt);

}  // namespace burnish
