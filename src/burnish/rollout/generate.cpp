#include "burnish/rollout/generate.h"

#include <bit>

#include "burnish/parallel/shards.h"
#include "burnish/rollout/generator.h"

namespace burnish {
namespace {

/// For each: its length, whether it stopped, then each token and its log-probability.
Tensor flattened(const std::vector<Completion>& completions) {
  std::vector<int32_t> flat;
  for (const Completion& completion : completions) {
    flat.insert(flat.end(), {static_cast<int32_t>(completion.tokens.size()), completion.stopped});
    for (size_t index = 0; index < completion.tokens.size(); ++index) {
      flat.insert(flat.end(),
                  {completion.tokens[index], std::bit_cast<int32_t>(completion.log_probs[index])});
    }
  }
  return to_tensor(flat);
}

std::vector<Completion> unflattened(const Tensor& values) {
  const std::vector<int32_t> flat = to_vector<int32_t>(values);
  std::vector<Completion> completions;
  for (auto next = flat.begin(); next != flat.end();) {
    Completion& completion = completions.emplace_back();
    const int32_t length = *next++;
    completion.stopped = *next++ != 0;
    for (int32_t index = 0; index < length; ++index) {
      completion.tokens.push_back(*next++);
      completion.log_probs.push_back(std::bit_cast<float>(*next++));
    }
  }
  return completions;
}

std::vector<Completion> of_all_replicas(const Group& replicas, std::vector<Completion> own) {
  if (replicas.size() == 1) return own;
  const std::vector<Tensor> shares = replicas.gather(flattened(own), "sharing completions");
  std::vector<Completion> all;
  for (int32_t replica = 0; replica < replicas.size(); ++replica) {
    for (Completion& completion : replica == replicas.rank() ? own : unflattened(shares[replica])) {
      completion.replica = replica;
      all.push_back(std::move(completion));
    }
  }
  return all;
}

std::vector<int64_t> blocks_to_gather(const Weights& weights) {
  std::vector<int64_t> blocks;
  for (int64_t block = 0; weights.partition().gathers() && block < std::ssize(weights.blocks()); ++block) {
    if (weights.blocks()[block].holding != Holding::none) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace

std::vector<Completion> generate(const Rollout& rollout, std::span<const Tokens> prompts) {
  const Mesh& mesh = rollout.mesh;
  mesh.check(rollout.model);
  rollout.options.check();
  require(static_cast<bool>(rollout.model.heads().language()), "A sequence classifier cannot generate text.");
  const auto share_start = [&](int64_t replica) {
    return std::ssize(prompts) * replica / mesh.replicas.size();
  };
  const Range share{share_start(mesh.replicas.rank()), share_start(mesh.replicas.rank() + 1)};

  Shards shards(rollout.model.weights(), mesh);
  const std::vector<int64_t> blocks = blocks_to_gather(rollout.model.weights());
  std::function<std::vector<Completion>()> complete_share = [] { return std::vector<Completion>(); };
  mesh.world.together("preparing to generate", [&] {
    for (const int64_t block : blocks) shards.reserve(block);
    if (share.size() > 0)
      complete_share = prepare_generation(rollout, prompts.subspan(share.first, share.size()), share.first);
  });
  for (const int64_t block : blocks) shards.gather(block);
  for (const int64_t block : blocks) shards.await(block);

  std::vector<Completion> own;
  mesh.world.together("generating", [&] { own = complete_share(); });
  return of_all_replicas(mesh.replicas, std::move(own));
}

}  // namespace burnish
