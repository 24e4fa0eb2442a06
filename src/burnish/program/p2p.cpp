#include "burnish/program/p2p.h"

namespace burnish {
namespace {

// A send keeps its tensor alive until it is waited for.
constexpr size_t max_pending_sends = 4;
constexpr std::string_view p2p_operation = "passing a micro-batch along the pipeline";

}  // namespace

void P2pCommunicator::send(const Action& action, const Tensor& payload) {
  if (payload.numel() == 0) return;
  for (; sends_.size() >= max_pending_sends; sends_.pop_front()) wait_for(sends_.front());
  sends_.push_back({action, payload, pipeline_.send(payload, action.peer, p2p_operation), now()});
}

void P2pCommunicator::receive(const Action& action, const Tensor& buffer) {
  Transfer transfer = buffer.numel() > 0 ? pipeline_.receive(buffer, action.peer, p2p_operation) : Transfer();
  receives_[action.micro_batch] = {action, buffer, std::move(transfer), now()};
}

void P2pCommunicator::offload(int64_t micro_batch) {
  Message& message = receives_.at(micro_batch);
  wait_for(message);
  // The stream runs in order, so the device's memory can be freed at once.
  const Tensor copy =
      at::empty(message.payload.sizes(), at::dtype(message.payload.dtype()).pinned_memory(device_.is_cuda()));
  message.payload = copy.copy_(message.payload, /*non_blocking=*/device_.is_cuda());
  message.action.type = ActionType::offload;
  message.start = now();
}

Tensor P2pCommunicator::take(int64_t micro_batch) {
  auto found = receives_.extract(micro_batch);
  if (found.empty()) return {};
  wait_for(found.mapped());
  const Tensor& payload = found.mapped().payload;
  return payload.to(device_, payload.scalar_type(), /*non_blocking=*/device_.is_cuda());
}

void P2pCommunicator::finish() {
  for (; !sends_.empty(); sends_.pop_front()) wait_for(sends_.front());
}

void P2pCommunicator::wait_for(Message& message) const {
  message.transfer.wait();
  const Action& action = message.action;
  if (profiler_)
    profiler_->transfer(name_of(action.type), {action.micro_batch, action.blocks.first}, message.start);
}

}  // namespace burnish
