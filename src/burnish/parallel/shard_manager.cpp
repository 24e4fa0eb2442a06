#include "burnish/parallel/shard_manager.h"

namespace burnish {
namespace {

constexpr std::string_view reducing = "reducing gradients";

Tensor local_shard(const Tensor& full, const Group& shards) {
  return full.view({shards.size(), -1})[shards.rank()];
}

}  // namespace

ShardManager::ShardManager(const Weights& weights, const Mesh& mesh, Profiler* profiler)
    : weights_(weights),
      mesh_(mesh),
      profiler_(profiler),
      side_(mesh.sharding.offload ? weights.device() : at::Device(at::kCPU)) {}

ShardManager::~ShardManager() {
  if (!weights_.partition().needs_gather()) return;
  side_.join();
  for (const BlockBuffers& buffers : weights_.blocks()) buffers.unsharded = {};
}

Transfer ShardManager::traced(std::string_view name, int64_t block, Transfer transfer) const {
  if (profiler_ == nullptr) return transfer;
  return Transfer([profiler = profiler_, name, block, transfer = std::move(transfer),
                   start = profiler_->seconds()]() mutable {
    transfer.wait();
    profiler->transfer(name, {-1, block}, start);
  });
}

void ShardManager::reserve(int64_t block) const {
  const BlockBuffers& buffers = weights_.blocks()[block];
  if (buffers.unsharded.frozen.defined()) return;
  const auto options = at::device(weights_.device()).dtype(weights_.dtype());
  Tensor compute = at::empty({buffers.trained_size}, options);
  buffers.unsharded.frozen = at::empty({buffers.frozen_size}, options);
  buffers.unsharded.compute = std::move(compute);
}

void ShardManager::gather(int64_t block) {
  reserve(block);
  const BlockBuffers& buffers = weights_.blocks()[block];
  const auto start = [&](const Tensor& full, const Tensor& stored) {
    if (full.numel() == 0) return;
    gathering_[block].push_back(traced("gather", block, side_.start(SideStream::Waiter::device, [&] {
      local_shard(full, mesh_.shard_group).copy_(stored, /*non_blocking=*/full.is_cuda());
      return mesh_.shard_group.all_gather(full, "gathering weights");
    })));
  };
  start(buffers.unsharded.frozen, buffers.frozen);
  start(buffers.unsharded.compute, buffers.compute);
}

void ShardManager::await(int64_t block) {
  auto started = gathering_.extract(block);
  if (started.empty()) return;
  for (Transfer& transfer : started.mapped()) transfer.wait();
}

void ShardManager::release(int64_t block) {
  await(block);
  UnshardedBuffers& full = weights_.blocks()[block].unsharded;
  full = {.gradient = full.gradient};
}

void ShardManager::begin_gradients() const {
  if (!weights_.has_gradients) return;
  const bool is_reduced_again = !weights_.partition().needs_gather() && mesh_.replicate_group.rank() > 0;
  for (const BlockBuffers& buffers : weights_.blocks()) {
    if (buffers.gradient.defined() && (is_reduced_again || buffers.ownership == Ownership::tied_copy))
      buffers.gradient.zero_();
  }
}

void ShardManager::allocate_gradient(int64_t block) const {
  const BlockBuffers& buffers = weights_.blocks()[block];
  if (!buffers.gradient.defined() || buffers.unsharded.gradient.defined()) return;
  buffers.unsharded.gradient =
      at::zeros({buffers.trained_size}, at::device(weights_.device()).dtype(at::kFloat));
}

void ShardManager::reduce(int64_t block) {
  const BlockBuffers& buffers = weights_.blocks()[block];
  if (!buffers.gradient.defined()) return;
  if (!weights_.partition().needs_gather()) {
    all_reduces_.push_back(
        traced("reduce", block, mesh_.replicate_group.all_reduce(buffers.gradient, reducing)));
    return;
  }
  allocate_gradient(block);
  advance_all();
  Transfer sum =
      traced("reduce", block, mesh_.shard_group.reduce_scatter(buffers.unsharded.gradient, reducing));
  const Tensor local = local_shard(std::exchange(buffers.unsharded.gradient, {}), mesh_.shard_group);
  pending_.push_back({block, local, std::move(sum)});
  // With no other shard there is nothing to wait for.
  if (mesh_.shard_group.size() == 1 && !advance(pending_.back())) pending_.pop_back();
}

bool ShardManager::advance(PendingReduce& pending) const {
  using Phase = PendingReduce::Phase;
  pending.transfer.wait();
  if (pending.phase < Phase::all_reduce && mesh_.replicate_group.size() > 1) {
    pending.transfer = mesh_.replicate_group.all_reduce(pending.gradient, reducing);
    pending.phase = Phase::all_reduce;
    return true;
  }
  if (pending.phase < Phase::to_host && mesh_.sharding.offload) {
    pending.transfer = side_.to_host(Tensor(pending.gradient), pending.gradient);
    pending.phase = Phase::to_host;
    return true;
  }
  weights_.blocks()[pending.block].gradient.add_(pending.gradient);
  return false;
}

void ShardManager::advance_all() {
  // Every reduction has the same phases, so they finish in the order in which they began.
  for (size_t index = 0; index < pending_.size();) {
    if (advance(pending_[index])) {
      ++index;
    } else {
      pending_.pop_front();
    }
  }
}

void ShardManager::end_gradients() {
  while (!pending_.empty()) advance_all();
  for (Transfer& sum : all_reduces_) sum.wait();
  const Tensor& embedding = weights_.blocks().front().gradient;
  if (weights_.has_tied_copy() && embedding.defined()) {
    mesh_.embedding_group.all_reduce(embedding, "summing the tied embedding's gradients").wait();
  }
}

}  // namespace burnish
