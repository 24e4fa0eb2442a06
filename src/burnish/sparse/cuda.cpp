// The operators on CUDA: host code that is the same with or without it.

#include <bit>

#include "burnish/core/numbers.h"
#include "burnish/ops/cuda/launcher.h"
#include "burnish/sparse/cuda/launch.h"
#include "burnish/sparse/operators.h"

namespace burnish::sparse {
namespace cuda {
namespace {

/// Turns a tensor into a kernel's pointer, once it has checked the dtype, device and layout.
using Pointers = ops::cuda::Launcher;

void launch_threads(const Tensor& beside, const Kernel& kernel, int64_t threads) {
  if (threads > 0) launch(beside.device(), kernel, divide_up(threads, block_threads));
}

/// [values] int32: how many of the ascending `bounds` each value has reached, less one.
Tensor run_of(const Tensor& bounds, const Tensor& values) {
  return at::searchsorted(bounds, values, /*out_int32=*/true, /*right=*/true) - 1;
}

Distinct deduplicate(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots) {
  const Pointers on(keys);
  const int64_t count = keys.numel();
  const Tensor positions = at::arange(count, keys.options());
  const Tensor slot_of = run_of(to_tensor(bounds, keys.device()), positions) % slots;
  const uint64_t size = std::bit_ceil<uint64_t>(2 * count);
  const Tensor entries = at::full({static_cast<int64_t>(size)}, -1, slot_of.options());
  const Tensor claimed = at::empty_like(keys);
  launch_threads(keys, Claim{on(keys), on(slot_of), on(entries), on(claimed), count, size - 1}, count);

  const Tensor earliest = entries.index_select(0, claimed);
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
  return {on(bags.columns), on(bags.offsets), bags.slots(),   bags.examples,
          bags.values,      output.size(1),   bags.takes_mean};
}

void pool(const Bags& bags, const Tensor& source, const Tensor& places, const Tensor& output) {
  const Pointers on(output);
  TORCH_CHECK(source.device() == output.device(), "The rows are not on the output's device");
  launch_threads(output,
                 Pool{shape_of(bags, output), on(bags.index), on(places), data_of<float>(source),
                      source.stride(0), on(output)},
                 bags.examples * bags.slots() * bags.values);
}

Update update_of(const Target& target, const Tensor& sums) {
  const Pointers on(sums);
  int32_t* rows = on(target.rows);
  return {target.rule,       target.layout, reinterpret_cast<float*>(rows),
          on(target.places), on(sums),      sums.size(0)};
}

/// With a target that has no rows, it only merges.
Tensor merge_into(const Target& target, const Bags& bags, const Feedback& feedback) {
  const Tensor& gradient = feedback.gradient;
  const Pointers on(gradient);
  const int64_t count = bags.index.numel();
  const auto [index, order] = bags.index.sort(/*stable=*/true, 0, false);
  const Tensor bag = bags.offsets.defined() ? run_of(bags.offsets, order.to(at::kInt)) : order.to(at::kInt);
  const Tensor starts =
      at::searchsorted(index, at::arange(bags.distinct() + 1, index.options()), /*out_int32=*/true);
  const Tensor pieces = gradient.new_empty({count / piece_keys + 1, bags.values + counts});
  Tensor sums = gradient.new_empty({bags.distinct(), bags.values + counts});
  const Occurrences occurrences{shape_of(bags, gradient), on(index),      on(bag), on(starts), on(gradient),
                                on(feedback.clicks),      feedback.scale, count,   on(pieces)};
  launch_threads(gradient, SumPieces{occurrences}, divide_up(count, piece_keys) * warp_threads);
  launch_threads(gradient, Merge{occurrences, update_of(target, sums)}, bags.distinct() * warp_threads);
  return sums;
}

Tensor merge(const Bags& bags, const Feedback& feedback) {
  return merge_into({}, bags, feedback);
}

void update(const Target& target, const Tensor& sums) {
  launch_threads(sums, update_of(target, sums), sums.size(0) * warp_threads);
}

void learn(const Target& target, const Bags& bags, const Feedback& feedback) {
  merge_into(target, bags, feedback);
}

}  // namespace
}  // namespace cuda

const Operators cuda_operators{cuda::deduplicate, cuda::pool, cuda::merge, cuda::update, cuda::learn};

}  // namespace burnish::sparse
