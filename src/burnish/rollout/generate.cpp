#include "burnish/rollout/generate.h"

#include <bit>

#include "burnish/parallel/shard_manager.h"
#include "burnish/rollout/turns.h"

namespace burnish {
namespace {

/// Encodes each episode as its prompt's length, its completion's length, whether it stopped, its tokens, and
/// for each token of the completion whether it was sampled and, if so, its log-probability. The number
/// of its experts' picks and those picks come last.
Tensor encode(const std::vector<Episode>& episodes) {
  std::vector<int32_t> words;
  for (const Episode& episode : episodes) {
    words.insert(words.end(), {static_cast<int32_t>(episode.prompt_length),
                               static_cast<int32_t>(episode.completion_length()), episode.stopped});
    words.insert(words.end(), episode.tokens.begin(), episode.tokens.end());
    auto log_prob = episode.log_probs.begin();
    for (const bool is_sampled : episode.is_sampled) {
      words.push_back(is_sampled);
      if (is_sampled) words.push_back(std::bit_cast<int32_t>(*log_prob++));
    }
    words.push_back(static_cast<int32_t>(episode.expert_picks.size()));
    words.insert(words.end(), episode.expert_picks.begin(), episode.expert_picks.end());
  }
  return to_tensor(words);
}

std::vector<Episode> decode(const Tensor& encoded) {
  const std::vector<int32_t> words = to_vector<int32_t>(encoded);
  std::vector<Episode> episodes;
  for (auto next = words.begin(); next != words.end();) {
    Episode& episode = episodes.emplace_back();
    episode.prompt_length = *next++;
    const int64_t completion_length = *next++;
    episode.stopped = *next++ != 0;
    episode.tokens.assign(next, next + episode.prompt_length + completion_length);
    next += std::ssize(episode.tokens);
    for (int64_t index = 0; index < completion_length; ++index) {
      episode.is_sampled.push_back(*next++ != 0);
      if (episode.is_sampled.back()) episode.log_probs.push_back(std::bit_cast<float>(*next++));
    }
    const int64_t picks = *next++;
    episode.expert_picks.assign(next, next + picks);
    next += picks;
  }
  return episodes;
}

std::vector<Episode> all_gather_episodes(const Group& replicas, std::vector<Episode> local) {
  if (replicas.size() == 1) return local;
  const std::vector<Tensor> encoded = replicas.gather(encode(local), "sharing completions");
  std::vector<Episode> all;
  for (int32_t replica = 0; replica < replicas.size(); ++replica) {
    for (Episode& episode : replica == replicas.rank() ? local : decode(encoded[replica])) {
      episode.replica = replica;
      all.push_back(std::move(episode));
    }
  }
  return all;
}

/// Each stage of a pipeline has the picks of its own layers, and -1 for the others.
void share_picks(const Group& stages, std::vector<Episode>& episodes) {
  if (stages.size() == 1) return;
  std::vector<int32_t> picks;
  for (const Episode& episode : episodes)
    picks.insert(picks.end(), episode.expert_picks.begin(), episode.expert_picks.end());
  if (picks.empty()) return;
  picks = stages.reduce(picks, "sharing the experts' picks", Reduction::max);
  auto next = picks.begin();
  for (Episode& episode : episodes) {
    for (int16_t& pick : episode.expert_picks) pick = static_cast<int16_t>(*next++);
  }
}

std::vector<int64_t> blocks_to_gather(const Weights& weights) {
  std::vector<int64_t> blocks;
  for (int64_t block = 0; weights.partition().needs_gather() && block < std::ssize(weights.blocks());
       ++block) {
    if (weights.blocks()[block].ownership != Ownership::none) blocks.push_back(block);
  }
  return blocks;
}

/// Consecutive episodes that have the same prompt, and so share its prefill.
struct PromptGroup {
  Tokens tokens;
  Range episodes;
};

/// The groups of this replica's share of the prompts. An environment may give each episode its own prompt.
std::vector<PromptGroup> prompt_groups(const GenerationSetup& setup, std::span<const Tokens> prompts,
                                       std::span<const int64_t> rows, Range own) {
  const int64_t samples = setup.options.num_generations;
  std::vector<Tokens> replaced;
  if (setup.environment) {
    std::vector<int64_t> episode_rows;
    for (int64_t prompt = 0; prompt < std::ssize(prompts); ++prompt)
      episode_rows.insert(episode_rows.end(), samples, rows.empty() ? prompt : rows[prompt]);
    replaced = reset_environment(setup, episode_rows, own);
  }
  std::vector<PromptGroup> groups;
  for (int64_t episode = own.first; episode < own.end; ++episode) {
    const Tokens& tokens = replaced.empty() ? prompts[episode / samples] : replaced[episode - own.first];
    if (episode % samples == 0 || tokens != groups.back().tokens)
      groups.push_back({tokens, {episode, episode}});
    ++groups.back().episodes.end;
  }
  return groups;
}

void start_session(std::unique_ptr<GenerationSession>& session, GenerationSetup setup,
                   const std::vector<PromptGroup>& groups, std::span<const int64_t> images, RandomKey key) {
  const int64_t samples = setup.options.num_generations;
  if (setup.on_token) {
    setup.on_token = [on_token = setup.on_token, first = groups.front().episodes.first](
                         SequenceId sequence, Token token) { on_token(first + sequence, token); };
  }
  const bool is_shared =
      std::ranges::all_of(groups, [&](const PromptGroup& group) { return group.episodes.size() == samples; });
  std::vector<int64_t> lengths;
  for (const PromptGroup& group : groups)
    lengths.insert(lengths.end(), is_shared ? 1 : group.episodes.size(), std::ssize(group.tokens));
  if (session) {
    session->restart(lengths, is_shared ? samples : 1);
  } else {
    session = std::make_unique<GenerationSession>(std::move(setup), lengths, is_shared ? samples : 1);
  }
  for (const auto& [tokens, episodes] : groups) {
    const int64_t prompt = episodes.first / samples;
    std::vector<RandomKey> keys;
    for (int64_t episode = episodes.first; episode < episodes.end; ++episode)
      keys.push_back(derive_key(derive_key(key, prompt), episode % samples));
    session->add(tokens, keys, images.empty() ? 0 : images[prompt]);
  }
}

}  // namespace

std::vector<Episode> generate(const GenerationSetup& setup, std::span<const Tokens> prompts, RandomKey key,
                              std::unique_ptr<GenerationSession>* kept, std::span<const int64_t> images,
                              std::span<const int64_t> rows) {
  const Mesh& mesh = setup.mesh;
  mesh.check(setup.model);
  setup.options.check();
  const auto share_start = [&](int64_t replica) {
    return std::ssize(prompts) * replica / mesh.data_parallel.size() * setup.options.num_generations;
  };
  const Range share{share_start(mesh.data_parallel.rank()), share_start(mesh.data_parallel.rank() + 1)};

  // All memory is allocated before the gathers, so that running out of it leaves no rank waiting in one.
  ShardManager shards(setup.model.weights(), mesh);
  const std::vector<int64_t> blocks = blocks_to_gather(setup.model.weights());
  std::unique_ptr<GenerationSession> session = kept ? std::move(*kept) : nullptr;
  mesh.world.run_synchronized("preparing to generate", [&] {
    const std::vector<PromptGroup> groups = prompt_groups(setup, prompts, rows, share);
    for (const int64_t block : blocks) shards.reserve(block);
    if (!groups.empty()) start_session(session, setup, groups, images, key);
  });
  for (const int64_t block : blocks) shards.gather(block);
  for (const int64_t block : blocks) shards.await(block);

  std::vector<Episode> episodes;
  mesh.world.run_synchronized("generating", [&] {
    if (share.size() > 0) episodes = run_episodes(*session, setup, share);
  });
  if (kept && session && session->is_worth_keeping()) *kept = std::move(session);
  share_picks(mesh.pipeline, episodes);
  return all_gather_episodes(mesh.data_parallel, std::move(episodes));
}

}  // namespace burnish
