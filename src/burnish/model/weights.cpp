#include "burnish/model/weights.h"

#include "burnish/core/memory.h"
#include "burnish/core/numbers.h"

namespace burnish {
namespace {

// In elements. GEMM libraries take their fastest kernels only for aligned operands.
constexpr int64_t stack_alignment = 64;

Tensor part_of_stack(const Parameter& parameter, const Tensor& stack) {
  if (!stack.defined()) return stack;
  const Tensor rows = stack.narrow(0, parameter.first_row, parameter.rows);
  return parameter.transposed ? rows.t() : rows;
}

}  // namespace

Tensor Weights::Stack::view(const Tensor& buffer) const {
  if (columns == 0) return buffer.as_strided({rows}, {1}, offset);
  return buffer.as_strided({rows, columns}, {columns, 1}, offset);
}

Handle Weights::add(int64_t block, std::vector<Parameter> stacked) {
  const Handle handle{std::ssize(stacks_)};
  Stack stack{.block = block, .trainable = stacked.front().trainable, .columns = stacked.front().columns};
  for (Parameter& parameter : stacked) {
    parameter.stack = handle;
    parameter.first_row = stack.rows;
    stack.rows += parameter.rows;
    by_name_[parameter.name] = parameters_.size();
    parameters_.push_back(std::move(parameter));
  }
  stacks_.push_back(stack);
  if (block >= std::ssize(blocks_)) blocks_.resize(block + 1);
  return handle;
}

int64_t Weights::place(int64_t block, bool trainable, bool matrices, int64_t offset) {
  for (Stack& stack : stacks_) {
    if (stack.block != block || stack.trainable != trainable || (stack.columns > 0) != matrices) continue;
    stack.offset = offset;
    offset += round_up(stack.rows * std::max<int64_t>(stack.columns, 1), stack_alignment);
  }
  return offset;
}

void Weights::require_room() const {
  const auto compute_bytes = static_cast<int64_t>(c10::elementSize(dtype_));
  constexpr int64_t float_bytes = sizeof(float);
  StateBytes bytes;
  for (const Stack& stack : stacks_) {
    const int64_t elements = stack.rows * std::max<int64_t>(stack.columns, 1);
    bytes.weights += elements * (compute_bytes + (stack.trainable && dtype_ != at::kFloat ? float_bytes : 0));
    bytes.gradients += stack.trainable ? elements * float_bytes : 0;
  }
  bytes.optimizer = 2 * bytes.gradients;
  if (const int64_t capacity = memory_capacity(device_); bytes.total() > capacity) bytes.refuse(capacity);
}

void Weights::allocate() {
  if (!device_.is_meta()) require_room();
  const auto zeros = [&](int64_t size, at::ScalarType dtype) {
    return at::zeros({size}, at::device(device_).dtype(dtype));
  };
  for (int64_t block = 0; block < std::ssize(blocks_); ++block) {
    BlockBuffers& buffers = blocks_[block];
    const int64_t frozen_matrices = place(block, /*trainable=*/false, /*matrices=*/true, 0);
    buffers.frozen = zeros(place(block, /*trainable=*/false, /*matrices=*/false, frozen_matrices), dtype_);
    // transformers decays every matrix, and no bias or norm.
    buffers.decayed = place(block, /*trainable=*/true, /*matrices=*/true, 0);
    const int64_t trained = place(block, /*trainable=*/true, /*matrices=*/false, buffers.decayed);
    if (trained == 0) continue;
    buffers.master = zeros(trained, at::kFloat);
    buffers.compute = buffers.master.to(dtype_);
    buffers.gradient = zeros(trained, at::kFloat);
  }
}

Tensor Weights::compute(Handle handle) const {
  if (!handle) return {};
  const Stack& stack = stacks_[handle.index];
  return stack.view(stack.trainable ? blocks_[stack.block].compute : blocks_[stack.block].frozen);
}

Tensor Weights::gradient(Handle handle) const {
  if (!handle) return {};
  const Stack& stack = stacks_[handle.index];
  const Tensor& buffer = blocks_[stack.block].gradient;
  return stack.trainable && buffer.defined() ? stack.view(buffer) : Tensor();
}

Tensor Weights::value(const Parameter& parameter) const {
  const Stack& stack = stacks_[parameter.stack.index];
  const bool has_master = parameter.trainable;
  return part_of_stack(parameter,
                       has_master ? stack.view(blocks_[stack.block].master) : compute(parameter.stack));
}

Tensor Weights::state(const Parameter& parameter, Tensor BlockBuffers::*buffer) const {
  const Stack& stack = stacks_[parameter.stack.index];
  return parameter.trainable ? part_of_stack(parameter, stack.view(blocks_[stack.block].*buffer)) : Tensor();
}

void Weights::refresh() const {
  for (const BlockBuffers& block : blocks_) {
    if (block.master.defined() && !block.compute.is_same(block.master)) block.compute.copy_(block.master);
  }
}

void Weights::zero_gradients() const {
  for (const BlockBuffers& block : blocks_) {
    if (block.gradient.defined()) block.gradient.zero_();
  }
}

Weights Weights::frozen_copy() const {
  refresh();
  Weights copy = *this;
  for (BlockBuffers& block : copy.blocks_) {
    block = {.frozen = block.frozen, .compute = block.compute.defined() ? block.compute.clone() : Tensor()};
  }
  for (Parameter& parameter : copy.parameters_) parameter.trainable = false;
  return copy;
}

const Parameter* Weights::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &parameters_[found->second];
}

}  // namespace burnish
