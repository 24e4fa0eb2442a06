#include "burnish/model/weights.h"

#include "burnish/core/error.h"
#include "burnish/core/numbers.h"

namespace burnish {
namespace {

// In elements. GEMM libraries take their fastest kernels only for aligned operands.
constexpr int64_t stack_alignment = 64;

}  // namespace

std::vector<int64_t> Parameter::shape() const {
  if (module_shape) return *module_shape;
  if (columns == 0) return {rows};
  return transposed ? std::vector{columns, rows} : std::vector{rows, columns};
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
  Stack stack{.block = block, .trainable = stacked.front().trainable, .columns = stacked.front().columns};
  for (Parameter& parameter : stacked) {
    parameter.stack = handle;
    parameter.first_row = stack.rows;
    stack.rows += parameter.rows;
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
    stack.offset = offset;
    offset += round_up(stack.rows * std::max<int64_t>(stack.columns, 1), stack_alignment);
  }
  return offset;
}

void Weights::lay_out(int64_t block) {
  BlockBuffers& buffers = blocks_[block];
  const auto padded = [&](int64_t size) { return round_up(size, partition_.shards * stack_alignment); };
  const int64_t frozen_matrices = place(block, /*trainable=*/false, /*matrices=*/true, 0);
  buffers.frozen_size = padded(place(block, /*trainable=*/false, /*matrices=*/false, frozen_matrices));
  // transformers decays every matrix, and no bias or norm.
  const int64_t decayed = place(block, /*trainable=*/true, /*matrices=*/true, 0);
  buffers.trained_size = padded(place(block, /*trainable=*/true, /*matrices=*/false, decayed));
  const int64_t own = buffers.trained_size / partition_.shards;
  buffers.decayed = std::clamp<int64_t>(decayed - partition_.shard * own, 0, own);
}

void Weights::require_memory(int64_t frozen, int64_t trained, int64_t optimizer_bytes_per_parameter) const {
  const auto compute_bytes = static_cast<int64_t>(c10::elementSize(dtype_));
  const int64_t master_bytes = trained / partition_.shards * float_bytes;
  const StateBytes bytes{.weights = (frozen + trained) / partition_.shards * compute_bytes +
                                    (dtype_ == at::kFloat ? 0 : master_bytes),
                         .gradients = master_bytes,
                         .optimizer = trained / partition_.shards * optimizer_bytes_per_parameter};
  if (const int64_t capacity = memory_capacity(storage_device()); bytes.total() > capacity)
    bytes.refuse(capacity);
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
    block.master =
        dtype_ == at::kFloat ? block.compute : zeros(block.trained_size, at::kFloat, /*is_gathered=*/false);
    block.gradient = zeros(block.trained_size, at::kFloat, /*is_gathered=*/false);
  }
  if (!partition_.needs_gather()) block.unsharded = {block.frozen, block.compute, block.gradient};
}

void Weights::allocate(const std::vector<Range>& stages, bool has_tied_head,
                       int64_t optimizer_bytes_per_parameter) {
  const auto is_own = [&](int64_t stage) {
    return partition_.stages.rank_of(stage) == partition_.pipeline_rank;
  };
  const int64_t last = std::ssize(stages) - 1;
  for (int64_t stage = 0; stage <= last; ++stage) {
    for (int64_t block = stages[stage].first; block < stages[stage].end; ++block) {
      lay_out(block);
      blocks_[block].ownership = is_own(stage) ? Ownership::owner : Ownership::none;
    }
  }
  has_tied_copy_ = has_tied_head && partition_.stages.rank_of(last) != 0;
  if (has_tied_copy_ && is_own(last)) blocks_.front().ownership = Ownership::tied_copy;
  int64_t frozen = 0;
  int64_t trained = 0;
  for (const BlockBuffers& block : blocks_) {
    if (block.ownership == Ownership::none) continue;
    frozen += block.frozen_size;
    trained += block.trained_size;
  }
  if (!device_.is_meta()) require_memory(frozen, trained, optimizer_bytes_per_parameter);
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

Slice Weights::slice(const Parameter& parameter, const Tensor& shard) const {
  const Stack& stack = stacks_[parameter.stack.index];
  const BlockBuffers& block = blocks_[stack.block];
  Slice slice{.shape = parameter.shape(),
              .transposed = parameter.transposed,
              .is_copy = block.ownership == Ownership::tied_copy};
  if (block.ownership == Ownership::none) {
    slice.values =
        at::empty({0}, at::device(storage_device()).dtype(parameter.trainable ? at::kFloat : dtype_));
    return slice;
  }
  const int64_t width = std::max<int64_t>(parameter.columns, 1);
  // Counted from the shard's first element.
  const int64_t start = stack.offset + parameter.first_row * width - partition_.shard * shard.numel();
  const auto within = [&](int64_t place) { return std::clamp<int64_t>(place, 0, shard.numel()); };
  slice.values = shard.slice(0, within(start), within(start + parameter.rows * width));
  slice.first = slice.values.numel() > 0 ? within(start) - start : 0;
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
