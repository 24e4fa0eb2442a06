#include "burnish/parallel/shards.h"

namespace burnish {
namespace {

constexpr std::string_view reducing = "reducing gradients";

Tensor own_part(const Tensor& whole, const Group& shards) {
  return whole.view({shards.size(), -1})[shards.rank()];
}

}  // namespace

Shards::Shards(const Weights& weights, const Mesh& mesh, Meter* meter)
    : weights_(weights),
      mesh_(mesh),
      meter_(meter),
      side_(mesh.sharding.offload ? weights.device() : at::Device(at::kCPU)) {}

Shards::~Shards() {
  if (!weights_.partition().gathers()) return;
  side_.join();
  for (const BlockBuffers& buffers : weights_.blocks()) buffers.whole = {};
}

Transfer Shards::traced(std::string_view name, int64_t block, Transfer transfer) const {
  if (meter_ == nullptr) return transfer;
  return Transfer(
      [meter = meter_, name, block, transfer = std::move(transfer), start = meter_->seconds()]() mutable {
        transfer.wait();
        meter->transfer(name, {-1, block}, start);
      });
}

void Shards::reserve(int64_t block) const {
  const BlockBuffers& buffers = weights_.blocks()[block];
  if (buffers.whole.frozen.defined()) return;
  const auto options = at::device(weights_.device()).dtype(weights_.dtype());
  Tensor compute = at::empty({buffers.trained_size}, options);
  buffers.whole.frozen = at::empty({buffers.frozen_size}, options);
  buffers.whole.compute = std::move(compute);
}

void Shards::gather(int64_t block) {
  reserve(block);
  const BlockBuffers& buffers = weights_.blocks()[block];
  const auto start = [&](const Tensor& whole, const Tensor& resting) {
    if (whole.numel() == 0) return;
    gathering_[block].push_back(traced("gather", block, side_.start(SideStream::Waiter::device, [&] {
      own_part(whole, mesh_.shards).copy_(resting, /*non_blocking=*/whole.is_cuda());
      return mesh_.shards.all_gather(whole, "gathering weights");
    })));
  };
  start(buffers.whole.frozen, buffers.frozen);
  start(buffers.whole.compute, buffers.compute);
}

void Shards::await(int64_t block) {
  auto started = gathering_.extract(block);
  if (started.empty()) return;
  for (Transfer& transfer : started.mapped()) transfer.wait();
}

void Shards::release(int64_t block) {
  await(block);
  WholeBuffers& whole = weights_.blocks()[block].whole;
  whole = {.gradient = whole.gradient};
}

void Shards::begin_gradients() const {
  if (!weights_.has_gradients) return;
  const bool is_summed_again = !weights_.partition().gathers() && mesh_.copies.rank() > 0;
  for (const BlockBuffers& buffers : weights_.blocks()) {
    if (buffers.gradient.defined() && (is_summed_again || buffers.holding == Holding::copy))
      buffers.gradient.zero_();
  }
}

void Shards::open_gradient(int64_t block) const {
  const BlockBuffers& buffers = weights_.blocks()[block];
  if (!buffers.gradient.defined() || buffers.whole.gradient.defined()) return;
  buffers.whole.gradient = at::zeros({buffers.trained_size}, at::device(weights_.device()).dtype(at::kFloat));
}

void Shards::reduce(int64_t block) {
  const BlockBuffers& buffers = weights_.blocks()[block];
  if (!buffers.gradient.defined()) return;
  if (!weights_.partition().gathers()) {
    sums_in_place_.push_back(traced("reduce", block, mesh_.copies.all_reduce(buffers.gradient, reducing)));
    return;
  }
  open_gradient(block);
  advance_all();
  Transfer sum = traced("reduce", block, mesh_.shards.reduce_scatter(buffers.whole.gradient, reducing));
  const Tensor own = own_part(std::exchange(buffers.whole.gradient, {}), mesh_.shards);
  journeys_.push_back({block, own, std::move(sum)});
  // With no other shard there is nothing to wait for.
  if (mesh_.shards.size() == 1 && !advance(journeys_.back())) journeys_.pop_back();
}

bool Shards::advance(Journey& journey) const {
  using Leg = Journey::Leg;
  journey.transfer.wait();
  if (journey.leg < Leg::among_copies && mesh_.copies.size() > 1) {
    journey.transfer = mesh_.copies.all_reduce(journey.gradient, reducing);
    journey.leg = Leg::among_copies;
    return true;
  }
  if (journey.leg < Leg::to_host && mesh_.sharding.offload) {
    journey.transfer = side_.to_host(Tensor(journey.gradient), journey.gradient);
    journey.leg = Leg::to_host;
    return true;
  }
  weights_.blocks()[journey.block].gradient.add_(journey.gradient);
  return false;
}

void Shards::advance_all() {
  // Every journey has the same legs, so they end in the order that they began.
  for (size_t index = 0; index < journeys_.size();) {
    if (advance(journeys_[index])) {
      ++index;
    } else {
      journeys_.pop_front();
    }
  }
}

void Shards::end_gradients() {
  while (!journeys_.empty()) advance_all();
  for (Transfer& sum : sums_in_place_) sum.wait();
  const Tensor& embedding = weights_.blocks().front().gradient;
  if (weights_.has_tied_copy() && embedding.defined()) {
    mesh_.ends.all_reduce(embedding, "summing the tied embedding's gradients").wait();
  }
}

}  // namespace burnish
