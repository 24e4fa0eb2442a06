#pragma once

#include "burnish/rollout/session.h"

namespace burnish {

/// Steps a session until all its sequences have ended, and returns their episodes in order. After each turn
/// the setup's environment, if any, says how the episode goes on. It knows the sequences as `episodes`.
std::vector<Episode> run_episodes(GenerationSession& session, const GenerationSetup& setup, Range episodes);

/// Resets the environment for this replica's episodes `own`, and returns any new prompts on all its stages.
std::vector<Tokens> reset_environment(const GenerationSetup& setup, const std::vector<int64_t>& rows,
                                      Range own);

}  // namespace burnish
