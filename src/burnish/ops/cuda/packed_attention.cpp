#include "burnish/ops/cuda/packed_attention.h"

#include <limits>

#include "burnish/core/device.h"
#include "burnish/core/numbers.h"

namespace burnish::ops::cuda {
namespace {

/// If max_seqlen_q is 1, flash attention rearranges the heads and the log-sum-exp, so pass at least 2.
int64_t flash_max_seqlen(const SequenceBounds& queries) {
  return std::max<int64_t>(queries.longest, 2);
}

/// Returns flash attention's window_size_left, where -1 means no limit.
int64_t flash_window_left(const PackedAttention& packed) {
  return packed.window - 1;
}

AttentionOutput flash_forward(const PackedAttention& packed) {
  const auto result = at::_flash_attention_forward(
      packed.qkv.queries, packed.qkv.keys, packed.qkv.values, packed.queries.starts, packed.keys.starts,
      flash_max_seqlen(packed.queries), packed.keys.longest, /*dropout_p=*/0, /*is_causal=*/true,
      /*return_debug_mask=*/false, packed.scale, flash_window_left(packed), /*window_size_right=*/0);
  return {std::get<0>(result), std::get<1>(result).t().contiguous()};
}

Qkv flash_backward(const PackedAttention& packed, const AttentionOutput& attended,
                   const Tensor& output_gradient) {
  const Tensor no_dropout = at::empty({2}, output_gradient.options().dtype(at::kUInt64));
  const auto [queries, keys, values] = at::_flash_attention_backward(
      output_gradient, packed.qkv.queries, packed.qkv.keys, packed.qkv.values, attended.output,
      attended.log_sum_exp.t().contiguous(), packed.queries.starts, packed.keys.starts,
      flash_max_seqlen(packed.queries), packed.keys.longest, /*dropout_p=*/0, /*is_causal=*/true, no_dropout,
      no_dropout, packed.scale, flash_window_left(packed), /*window_size_right=*/0);
  return {queries, keys, values};
}

constexpr int64_t causal_from_bottom_right = 2;

/// The efficient kernel takes a batch of one, with a key head for every query head.
Qkv efficient_inputs(const Qkv& qkv) {
  const int64_t group = qkv.queries.size(1) / qkv.keys.size(1);
  const auto repeated = [&](const Tensor& heads) {
    return heads.unsqueeze(2).expand({-1, -1, group, -1}).flatten(1, 2).contiguous().unsqueeze(0);
  };
  return {qkv.queries.unsqueeze(0), repeated(qkv.keys), repeated(qkv.values)};
}

std::optional<int64_t> efficient_window(const PackedAttention& packed) {
  return packed.window > 0 ? std::optional(packed.window) : std::nullopt;
}

/// The efficient kernel's log-sum-exp is [sequences, heads, padded length]. Returns each query's sequence and
/// offset, as indices into it.
c10::List<std::optional<Tensor>> log_sum_exp_indices(const PackedAttention& packed) {
  const Tensor starts = packed.queries.starts.to(at::kLong);
  const Tensor rows = at::arange(packed.qkv.queries.size(0), starts.options());
  const Tensor sequences = at::searchsorted(starts, rows, /*out_int32=*/false, /*right=*/true) - 1;
  return c10::List<std::optional<Tensor>>({sequences, rows - starts.index_select(0, sequences)});
}

AttentionOutput efficient_forward(const PackedAttention& packed) {
  const Qkv qkv = efficient_inputs(packed.qkv);
  const auto result = at::_efficient_attention_forward(
      qkv.queries, qkv.keys, qkv.values, /*bias=*/{}, packed.queries.starts, packed.keys.starts,
      packed.queries.longest, packed.keys.longest, /*dropout_p=*/0, causal_from_bottom_right,
      /*compute_log_sumexp=*/true, packed.scale, /*seqlen_k=*/{}, efficient_window(packed));
  return {std::get<0>(result).squeeze(0),
          std::get<1>(result).transpose(1, 2).index(log_sum_exp_indices(packed)).contiguous()};
}

Qkv efficient_backward(const PackedAttention& packed, const AttentionOutput& attended,
                       const Tensor& output_gradient) {
  // The padding matches what the forward kernel writes, and gives an attention weight of zero.
  const Tensor log_sum_exp = at::full(
      {packed.queries.starts.size(0) - 1, packed.qkv.queries.size(1), round_up(packed.queries.longest, 32)},
      std::numeric_limits<float>::infinity(), attended.log_sum_exp.options());
  log_sum_exp.transpose(1, 2).index_put_(log_sum_exp_indices(packed), attended.log_sum_exp);

  const Qkv qkv = efficient_inputs(packed.qkv);
  const Tensor no_dropout = at::empty({}, output_gradient.options().dtype(at::kLong));
  // Setting num_splits_key to 1 makes the result deterministic.
  const auto result = at::_efficient_attention_backward(
      output_gradient.unsqueeze(0), qkv.queries, qkv.keys, qkv.values, /*bias=*/{},
      attended.output.unsqueeze(0), packed.queries.starts, packed.keys.starts, packed.queries.longest,
      packed.keys.longest, log_sum_exp,
      /*dropout_p=*/0, no_dropout, no_dropout, causal_from_bottom_right, /*bias_requires_grad=*/false,
      packed.scale, /*num_splits_key=*/1, efficient_window(packed));
  const auto summed = [&](const Tensor& repeated) {
    return repeated.squeeze(0).unflatten(1, {packed.qkv.keys.size(1), -1}).sum(2);
  };
  return {std::get<0>(result).squeeze(0), summed(std::get<1>(result)), summed(std::get<2>(result))};
}

}  // namespace

bool uses_flash_attention(const Tensor& queries) {
  // Like bfloat16, it came with Ampere.
  return queries.scalar_type() != at::kFloat && (!queries.is_cuda() || has_bfloat16(queries.device()));
}

AttentionOutput packed_attention_forward(const PackedAttention& packed) {
  return uses_flash_attention(packed.qkv.queries) ? flash_forward(packed) : efficient_forward(packed);
}

Qkv packed_attention_backward(const PackedAttention& packed, const AttentionOutput& attended,
                              const Tensor& output_gradient) {
  return uses_flash_attention(packed.qkv.queries) ? flash_backward(packed, attended, output_gradient)
                                                  : efficient_backward(packed, attended, output_gradient);
}

}  // namespace burnish::ops::cuda
