#include "burnish/program/offloaded_inputs.h"

namespace burnish {
namespace {

constexpr int64_t chunk_floats = 1 << 24;

}  // namespace

void OffloadedInputs::store(int64_t block, const Tensor& input) {
  // An earlier input's memory may be reused only after its copy.
  for (auto& [index, earlier] : inputs_) {
    earlier.transfer.wait();
    earlier.on_device.reset();
  }
  Input& stored = inputs_[block] = {.shape = input.sizes().vec(), .on_device = input};
  stored.transfer = side_.start(SideStream::Waiter::device, [&] {
    for (const Tensor& part : input.flatten().split(chunk_floats)) {
      const Tensor chunk = at::empty(part.sizes(), at::dtype(at::kFloat).pinned_memory(device_.is_cuda()));
      stored.chunks.push_back(chunk.copy_(part, /*non_blocking=*/device_.is_cuda()));
    }
    return Transfer();
  });
}

void OffloadedInputs::fetch(Input& input) const {
  if (input.on_device.defined()) return;
  input.on_device = at::empty(input.shape, at::device(device_).dtype(at::kFloat));
  input.transfer = side_.start(SideStream::Waiter::device, [&] {
    const std::vector<Tensor> parts = input.on_device.flatten().split(chunk_floats);
    for (size_t index = 0; index < parts.size(); ++index)
      parts[index].copy_(input.chunks[index], /*non_blocking=*/device_.is_cuda());
    return Transfer();
  });
}

Tensor OffloadedInputs::take(int64_t block) {
  fetch(inputs_.at(block));
  Input input = std::move(inputs_.extract(block).mapped());
  input.transfer.wait();
  if (const auto next = inputs_.find(block - 1); next != inputs_.end()) fetch(next->second);
  return input.on_device;
}

}  // namespace burnish
