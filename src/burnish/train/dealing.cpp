#include "burnish/train/dealing.h"

#include "burnish/core/random.h"
#include "burnish/program/cutting.h"
#include "burnish/program/packing.h"

namespace burnish {
namespace {

std::span<const Sequence> part(std::span<const Sequence> sequences, Range range) {
  return sequences.subspan(range.first, range.size());
}

std::vector<Range> shares_by_tape(std::span<const Sequence> sequences, int64_t replicas) {
  std::vector<Range> shares(replicas);
  int64_t end = 0;
  for (int64_t replica = 0; replica < replicas; ++replica) {
    const int64_t first = end;
    while (end < std::ssize(sequences) && sequences[end].tape_holder == replica) ++end;
    shares[replica] = {first, end};
  }
  return shares;
}

int64_t heaviest(std::span<const Sequence> sequences, const std::vector<Range>& shares) {
  int64_t tokens = 0;
  for (const Range share : shares) tokens = std::max(tokens, packed_tokens(part(sequences, share)));
  return tokens;
}

}  // namespace

std::vector<Range> own_micro_batches(std::span<const Sequence> sequences, const Mesh& mesh,
                                     const Deal& deal) {
  if (mesh.world.size() == 1 || sequences.empty())
    return cut_micro_batches(sequences, deal.most_tokens, deal.unit);
  const int64_t replicas = mesh.replicas.size();
  const std::vector<Range> shares =
      deal.follows_tape ? shares_by_tape(sequences, replicas) : cut_evenly(sequences, replicas, deal.unit);
  const PipelineOptions& pipelining = mesh.pipelining;
  int64_t count =
      mesh.is_pipeline() ? std::max(pipelining.micro_batches, pipelining.least_micro_batches()) : 1;
  for (const Range share : shares) {
    count =
        std::max(count, std::ssize(cut_micro_batches(part(sequences, share), deal.most_tokens, deal.unit)));
  }
  const Range own = shares[mesh.replicas.rank()];
  std::vector<Range> runs = cut_evenly(part(sequences, own), count, deal.unit);
  for (Range& run : runs) run = {own.first + run.first, own.first + run.end};
  return runs;
}

bool is_worth_following_tape(std::span<const Sequence> sequences, const Mesh& mesh) {
  const int64_t replicas = mesh.replicas.size();
  const std::vector<Range> shares = shares_by_tape(sequences, replicas);
  // The tape spares the forward pass, which is a third of the work.
  return shares.back().end == std::ssize(sequences) &&
         2 * heaviest(sequences, shares) <= 3 * heaviest(sequences, cut_evenly(sequences, replicas));
}

bool agree_on_batch(std::span<const Sequence> sequences, const World& world, bool own_vote) {
  constexpr std::string_view operation = "comparing batches";
  RandomKey key = sequences.size();
  for (const Sequence& sequence : sequences) key = derive_key(key, sequence.fingerprint());
  const auto own = static_cast<int64_t>(key >> 1);
  world.together(operation, [] {});
  const std::vector<int64_t> least =
      world.all().reduce<int64_t>({own, -own, own_vote}, operation, Reduction::least);
  require(
      least[0] == -least[1],
      "The ranks have different rows in one batch. Each must be given the whole dataset, in the same order, "
      "since Burnish shares out every batch by itself: do not split it by rank, and seed any shuffle.");
  return least[2] != 0;
}

}  // namespace burnish
