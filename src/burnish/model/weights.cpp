#include "burnish/model/weights.h"

#include "burnish/core/error.h"
#include "burnish/core/numbers.h"
#include "burnish/ops/adamw_arguments.h"

namespace burnish {
namespace {

// In elements. GEMM libraries take their fastest kernels only for aligned operands.
constexpr int64_t stack_alignment = 64;

/// What is large enough for 8-bit moments starts where a block of those does.
int64_t alignment_for(int64_t size) {
  return size >= min_8bit_elements ? ops::moment_block : stack_alignment;
}

}  // namespace

std::vector<int64_t> Parameter::shape() const {
  if (module_shape) return *module_shape;
  if (columns == 0) return {rows};
  return transposed ? std::vector{columns, rows} : std::vector{rows, columns};
}

int64_t Parameter::matrices() const {
  if (role != Role::experts) return 1;
  return shape().front() * (name.ends_with("gate_up_proj") ? 2 : 1);
}

Parameter Parameter::part(int64_t index, int64_t count) const {
  Parameter share = *this;
  share.rows /= count;
  share.first_row += index * share.rows;
  if (count > 1) share.module_shape.reset();
  return share;
}

Tensor Weights::Stack::view(const Tensor& buffer) const {
  if (columns == 0) return buffer.as_strided({rows}, {1}, offset);
  return buffer.as_strided({rows, columns}, {columns, 1}, offset);
}

Handle Weights::add(int64_t block, std::vector<Parameter> stacked) {
  const Handle handle{std::ssize(stacks_)};
  Stack stack{.block = block,
              .trainable = stacked.front().trainable,
              .columns = stacked.front().columns,
              .quantized = stacked.front().quantized};
  for (Parameter& parameter : stacked) {
    parameter.stack = handle;
    parameter.first_row = stack.rows;
    stack.rows += parameter.rows;
    stack.size += parameter.stored_size() /
                  (parameter.is_quantized() ? static_cast<int64_t>(c10::elementSize(dtype_)) : 1);
    by_name_[parameter.name] = parameters_.size();
    parameters_.push_back(std::move(parameter));
  }
  stacks_.push_back(stack);
  reserve_blocks(block + 1);
  return handle;
}

int64_t Weights::place(int64_t block, bool trainable, bool matrices, int64_t offset) {
  for (Stack& stack : stacks_) {
    if (stack.block != block || stack.trainable != trainable || (stack.columns > 0) != matrices) continue;
    stack.offset = round_up(offset, alignment_for(stack.size));
    offset = stack.offset + round_up(stack.size, stack_alignment);
  }
  return offset;
}

void Weights::lay_out_block(int64_t block) {
  BlockBuffers& buffers = blocks_[block];
  int64_t largest = 0;
  for (const Stack& stack : stacks_) largest = std::max(largest, stack.block == block ? stack.size : 0);
  const auto padded = [&](int64_t size) {
    return round_up(size, partition_.shards * alignment_for(largest));
  };
  const int64_t frozen_matrices = place(block, /*trainable=*/false, /*matrices=*/true, 0);
  buffers.frozen_size = padded(place(block, /*trainable=*/false, /*matrices=*/false, frozen_matrices));
  // transformers decays every matrix, and no bias or norm.
  const int64_t decayed = place(block, /*trainable=*/true, /*matrices=*/true, 0);
  buffers.trained_size = padded(place(block, /*trainable=*/true, /*matrices=*/false, decayed));
  const int64_t own = buffers.trained_size / partition_.shards;
  buffers.decayed = std::clamp<int64_t>(decayed - partition_.shard * own, 0, own);
}

void Weights::make_buffers(BlockBuffers& block) const {
  const auto zeros = [&](int64_t whole_size, at::ScalarType dtype, bool is_gathered) {
    const bool is_pinned = is_gathered && partition_.offload && device_.is_cuda();
    return persistent_zeros(whole_size / partition_.shards,
                            at::device(storage_device()).dtype(dtype).pinned_memory(is_pinned));
  };
  block.frozen = zeros(block.frozen_size, dtype_, /*is_gathered=*/true);
  if (block.trained_size > 0) {
    block.compute = zeros(block.trained_size, dtype_, /*is_gathered=*/true);
    block.master = dtype_ == master_dtype_ ? block.compute
                                           : zeros(block.trained_size, at::kFloat, /*is_gathered=*/false);
    block.gradient = zeros(block.trained_size, at::kFloat, /*is_gathered=*/false);
  }
  if (!partition_.needs_gather()) block.unsharded = {block.frozen, block.compute, block.gradient};
}

void Weights::lay_out(const std::vector<Range>& stages, bool has_tied_head) {
  const auto is_own = [&](int64_t stage) {
    return partition_.stages.rank_of(stage) == partition_.pipeline_rank;
  };
  const int64_t last = std::ssize(stages) - 1;
  for (int64_t stage = 0; stage <= last; ++stage) {
    for (int64_t block = stages[stage].first; block < stages[stage].end; ++block) {
      lay_out_block(block);
      blocks_[block].ownership = is_own(stage) ? Ownership::owner : Ownership::none;
    }
  }
  has_tied_copy_ = has_tied_head && partition_.stages.rank_of(last) != 0;
  if (has_tied_copy_ && is_own(last)) blocks_.front().ownership = Ownership::tied_copy;
}

void Weights::allocate() {
  for (BlockBuffers& block : blocks_) {
    if (block.ownership != Ownership::none) make_buffers(block);
  }
}

Tensor Weights::compute(Handle handle) const {
  if (!handle) return {};
  const Stack& stack = stacks_[handle.index];
  const UnshardedBuffers& full = blocks_[stack.block].unsharded;
  return stack.view(stack.trainable ? full.compute : full.frozen);
}

Matrix Weights::matrix(Handle handle) const {
  const Stack& stack = stacks_[handle.index];
  if (stack.quantized.format.type == ops::QuantType::none) return compute(handle);
  return ops::QuantizedMatrix{
      stack.quantized,
      blocks_[stack.block].unsharded.frozen.narrow(0, stack.offset, stack.size).view(at::kByte)};
}

Tensor Weights::gradient(Handle handle) const {
  if (!trains(handle)) return {};
  const Stack& stack = stacks_[handle.index];
  return stack.view(blocks_[stack.block].unsharded.gradient);
}

Slice Weights::slice(const Parameter& parameter) const {
  if (parameter.trainable) return slice(parameter, &BlockBuffers::master);
  return slice(parameter,
               stacks_[parameter.stack.index].trainable ? &BlockBuffers::compute : &BlockBuffers::frozen);
}

Slice Weights::slice(const Parameter& parameter, Tensor BlockBuffers::*buffer) const {
  return slice(parameter, blocks_[block_of(parameter)].*buffer);
}

int64_t Weights::offset_of(const Parameter& parameter) const {
  return stacks_[parameter.stack.index].offset +
         parameter.first_row * std::max<int64_t>(parameter.columns, 1);
}

Slice Weights::slice(const Parameter& parameter, const Tensor& shard) const {
  const Stack& stack = stacks_[parameter.stack.index];
  const BlockBuffers& block = blocks_[stack.block];
  const bool is_bytes = parameter.is_quantized();
  Slice slice{.shape = is_bytes ? std::vector{parameter.stored_size()} : parameter.shape(),
              .transposed = parameter.transposed && !is_bytes,
              .is_copy = block.ownership == Ownership::tied_copy};
  if (block.ownership == Ownership::none) {
    const at::ScalarType dtype = parameter.trainable ? master_dtype_ : dtype_;
    slice.values = at::empty({0}, at::device(storage_device()).dtype(is_bytes ? at::kByte : dtype));
    return slice;
  }
  const Tensor elements = is_bytes ? shard.view(at::kByte) : shard;
  const int64_t offset = is_bytes ? stack.offset * shard.element_size() +
                                        parameter.first_row / stack.quantized.rows * stack.quantized.bytes
                                  : offset_of(parameter);
  // Counted from the shard's first element.
  const int64_t start = offset - partition_.shard * elements.numel();
  const auto clamped = [&](int64_t place) { return std::clamp<int64_t>(place, 0, elements.numel()); };
  slice.values = elements.slice(0, clamped(start), clamped(start + parameter.stored_size()));
  slice.first = slice.values.numel() > 0 ? clamped(start) - start : 0;
  return slice;
}

Tensor Weights::value(const Parameter& parameter) const {
  require(!partition_.is_distributed(), "The model is sharded or pipelined, so no rank has all of {}.",
          parameter.name);
  const Slice all = slice(parameter);
  return all.shaped(all.values);
}

Tensor Weights::gradient(const Parameter& parameter) const {
  if (!parameter.trainable) return {};
  const Slice all = slice(parameter, &BlockBuffers::gradient);
  return all.shaped(all.values);
}

void Weights::refresh() const {
  for (const BlockBuffers& block : blocks_) {
    if (block.master.defined() && !block.compute.is_same(block.master)) block.compute.copy_(block.master);
  }
}

void Weights::zero_gradients() const {
  has_gradients = false;
  for (const BlockBuffers& block : blocks_) {
    if (block.gradient.defined()) block.gradient.zero_();
  }
}

Weights Weights::frozen_copy() const {
  refresh();
  Weights copy = *this;
  copy.is_frozen_copy_ = true;
  copy.dora_scales.clear();
  for (BlockBuffers& block : copy.blocks_) {
    const Tensor& own = block.compute;
    const bool is_pinned = partition_.offload && device_.is_cuda();
    block = {block.ownership,
             block.frozen_size,
             block.trained_size,
             block.frozen,
             /*master=*/{},
             own.defined() ? persistent_zeros(own.numel(), own.options().pinned_memory(is_pinned)).copy_(own)
                           : Tensor()};
    if (!partition_.needs_gather()) block.unsharded = {block.frozen, block.compute};
  }
  for (Parameter& parameter : copy.parameters_) parameter.trainable = false;
  return copy;
}

const Parameter* Weights::find(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &parameters_[found->second];
}

}  // namespace burnish
