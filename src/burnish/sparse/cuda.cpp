// The host side of the CUDA operators. It compiles with or without CUDA.

#include <bit>

#include "burnish/core/numbers.h"
#include "burnish/ops/cuda/launcher.h"
#include "burnish/sparse/cuda/launch.h"
#include "burnish/sparse/operators.h"

namespace burnish::sparse {
namespace cuda {
namespace {

/// Converts a tensor to a kernel's pointer, after checking its dtype, device and layout.
using Pointers = ops::cuda::Launcher;

void launch_threads(const Tensor& like, const Kernel& kernel, int64_t threads) {
  if (threads > 0) launch(like.device(), kernel, divide_up(threads, block_threads));
}

/// Returns [values] int32: for each value, the index of the range of the ascending `bounds` that contains it.
Tensor range_indices(const Tensor& bounds, const Tensor& values) {
  return at::searchsorted(bounds, values, /*out_int32=*/true, /*right=*/true) - 1;
}

UniqueKeys deduplicate(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots) {
  const Pointers on(keys);
  const int64_t count = keys.numel();
  const Tensor positions = at::arange(count, keys.options());
  const Tensor slot_of = range_indices(to_tensor(bounds, keys.device()), positions) % slots;
  const uint64_t size = std::bit_ceil<uint64_t>(2 * count);
  const Tensor entries = at::full({static_cast<int64_t>(size)}, -1, slot_of.options());
  const Tensor key_entries = at::empty_like(keys);
  launch_threads(keys, InsertKeys{on(keys), on(slot_of), on(entries), on(key_entries), count, size - 1},
                 count);

  const Tensor earliest = entries.index_select(0, key_entries);
  const Tensor unsorted = (earliest == positions).nonzero().squeeze(1);
  const auto [sorted_slots, order] = slot_of.index_select(0, unsorted).sort(/*stable=*/true, 0, false);
  const Tensor firsts = unsorted.index_select(0, order);
  const Tensor numbers =
      at::empty_like(slot_of).index_copy_(0, firsts, at::arange(firsts.numel(), slot_of.options()));
  return {keys.index_select(0, firsts),
          to_vector<int64_t>(at::searchsorted(sorted_slots, at::arange(slots + 1, slot_of.options()))),
          numbers.index_select(0, earliest)};
}

BagShape shape_of(const Bags& bags, const Tensor& output) {
  const Pointers on(output);
  return {on(bags.columns), on(bags.offsets), bags.slots(),     bags.examples,
          bags.values,      output.size(1),   bags.mean_pooling};
}

void pool(const Bags& bags, const Tensor& source, const Tensor& row_indices, const Tensor& output) {
  const Pointers on(output);
  TORCH_CHECK(source.device() == output.device(), "The rows are not on the output's device");
  launch_threads(output,
                 Pool{shape_of(bags, output), on(bags.index), on(row_indices), data_of<float>(source),
                      source.stride(0), on(output)},
                 bags.examples * bags.slots() * bags.values);
}

Update update_of(const UpdateTarget& target, const Tensor& sums) {
  const Pointers on(sums);
  int32_t* rows = on(target.rows);
  return {target.args, target.layout, reinterpret_cast<float*>(rows), on(target.row_indices),
          on(sums),    sums.size(0)};
}

/// If the target has no rows, this only merges the gradients.
Tensor merge_into(const UpdateTarget& target, const Bags& bags, const PooledGradient& grad_output) {
  const Tensor& gradient = grad_output.gradient;
  const Pointers on(gradient);
  const int64_t count = bags.index.numel();
  const auto [index, order] = bags.index.sort(/*stable=*/true, 0, false);
  const Tensor bag =
      bags.offsets.defined() ? range_indices(bags.offsets, order.to(at::kInt)) : order.to(at::kInt);
  const Tensor starts =
      at::searchsorted(index, at::arange(bags.num_unique() + 1, index.options()), /*out_int32=*/true);
  const Tensor chunk_sums = gradient.new_empty({count / chunk_keys + 1, bags.values + num_counts});
  Tensor sums = gradient.new_empty({bags.num_unique(), bags.values + num_counts});
  const Occurrences occurrences{
      shape_of(bags, gradient), on(index),         on(bag), on(starts),    on(gradient),
      on(grad_output.clicks),   grad_output.scale, count,   on(chunk_sums)};
  launch_threads(gradient, SumChunks{occurrences}, divide_up(count, chunk_keys) * warp_threads);
  launch_threads(gradient, MergeGradients{occurrences, update_of(target, sums)},
                 bags.num_unique() * warp_threads);
  return sums;
}

Tensor merge_gradients(const Bags& bags, const PooledGradient& grad_output) {
  return merge_into({}, bags, grad_output);
}

void update(const UpdateTarget& target, const Tensor& sums) {
  launch_threads(sums, update_of(target, sums), sums.size(0) * warp_threads);
}

void backward_and_update(const UpdateTarget& target, const Bags& bags, const PooledGradient& grad_output) {
  merge_into(target, bags, grad_output);
}

}  // namespace
}  // namespace cuda

const Operators cuda_operators{cuda::deduplicate, cuda::pool, cuda::merge_gradients, cuda::update,
                               cuda::backward_and_update};

}  // namespace burnish::sparse
