#include "burnish/program/courier.h"

namespace burnish {
namespace {

// A send holds its cargo until it is waited for.
constexpr size_t most_leaving = 4;

constexpr std::string_view passing = "passing a micro-batch along the pipeline";

}  // namespace

void Courier::send(const Action& action, const Tensor& cargo) {
  if (cargo.numel() == 0) return;
  for (; leaving_.size() >= most_leaving; leaving_.pop_front()) wait_for(leaving_.front());
  leaving_.push_back({action, cargo, pipeline_.send(cargo, action.peer, passing), now()});
}

void Courier::receive(const Action& action, const Tensor& buffer) {
  Transfer transfer = buffer.numel() > 0 ? pipeline_.receive(buffer, action.peer, passing) : Transfer();
  coming_[action.micro_batch] = {action, buffer, std::move(transfer), now()};
}

void Courier::offload(int64_t micro_batch) {
  Parcel& parcel = coming_.at(micro_batch);
  wait_for(parcel);
  // The stream runs in order, so the device's memory can be freed at once.
  const Tensor copy =
      at::empty(parcel.cargo.sizes(), at::dtype(parcel.cargo.dtype()).pinned_memory(device_.is_cuda()));
  parcel.cargo = copy.copy_(parcel.cargo, /*non_blocking=*/device_.is_cuda());
  parcel.action.verb = Verb::offload;
  parcel.start = now();
}

Tensor Courier::take(int64_t micro_batch) {
  auto found = coming_.extract(micro_batch);
  if (found.empty()) return {};
  wait_for(found.mapped());
  const Tensor& cargo = found.mapped().cargo;
  return cargo.to(device_, cargo.scalar_type(), /*non_blocking=*/device_.is_cuda());
}

void Courier::finish() {
  for (; !leaving_.empty(); leaving_.pop_front()) wait_for(leaving_.front());
}

void Courier::wait_for(Parcel& parcel) const {
  parcel.transfer.wait();
  const Action& action = parcel.action;
  if (meter_) meter_->transfer(name_of(action.verb), {action.micro_batch, action.blocks.first}, parcel.start);
}

}  // namespace burnish
