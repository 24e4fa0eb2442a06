#pragma once

#include "burnish/rollout/session.h"

namespace burnish {

/// Samples `num_generations` episodes of each prompt, and returns them in order. Each replica
/// gathers its weights and generates a share of the prompts, and all ranks get all episodes. A sample's
/// random numbers come from `key`, its prompt's index and its own. `on_token` gets an episode's index in the
/// result.
///
/// If `kept` is given, a session that is worth keeping is left there, and the next call restarts it. That
/// call must have the same `setup`, with no `on_token`. `images` is empty, or has each prompt's
/// `Sequence::images`. `rows` is empty, or has the number by which the environment knows each prompt.
std::vector<Episode> generate(const GenerationSetup& setup, std::span<const Tokens> prompts, RandomKey key,
                              std::unique_ptr<GenerationSession>* kept = nullptr,
                              std::span<const int64_t> images = {}, std::span<const int64_t> rows = {});

}  // namespace burnish
