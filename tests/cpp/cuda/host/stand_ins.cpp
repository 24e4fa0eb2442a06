// CPU stand-ins for the ATen operators that only CUDA has. They reject the inputs that the real ones reject,
// and also those that the real ones do not check or compute wrongly.

#include <ATen/ATen.h>
#include <torch/library.h>

#include <cmath>
#include <optional>
#include <tuple>

#include "burnish/core/numbers.h"
#include "burnish/core/tensor.h"

namespace burnish::on_host {
namespace {

using c10::SymInt;
using Optional = const std::optional<Tensor>&;

Tensor& addmm_dtype_out(const Tensor& self, const Tensor& left, const Tensor& right, at::ScalarType dtype,
                        const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  TORCH_CHECK(at::isReducedFloatingType(left.scalar_type()) && right.scalar_type() == left.scalar_type());
  TORCH_CHECK(dtype == at::kFloat && out.scalar_type() == dtype);
  TORCH_CHECK(self.is_same(out), "Only accumulation in place is known to work");
  return out.addmm_(left.to(dtype), right.to(dtype), beta, alpha);
}

/// Causal attention over sequences that lie end to end, with the mask at the bottom right, in float64.
struct Sequences {
  Tensor queries;  ///< These three are [rows, heads, width].
  Tensor keys;
  Tensor values;
  Tensor query_starts;
  Tensor key_starts;
  int64_t window;
  double scale;

  int64_t count() const { return query_starts.numel() - 1; }
  int64_t group() const { return queries.size(1) / keys.size(1); }

  /// Both kernels take float16, and `other_dtype`.
  void check(at::ScalarType other_dtype, const SymInt& most_queries, const SymInt& most_keys) const {
    const at::ScalarType dtype = queries.scalar_type() == at::kHalf ? at::kHalf : other_dtype;
    for (const Tensor& heads : {queries, keys, values}) {
      TORCH_CHECK(heads.dim() == 3 && heads.scalar_type() == dtype && heads.stride(2) == 1);
      TORCH_CHECK(heads.size(2) == queries.size(2) && heads.size(2) <= 256);
      const int64_t vector = 16 / heads.element_size();
      TORCH_CHECK(heads.size(2) % vector == 0 && heads.stride(0) % vector == 0 &&
                  heads.stride(1) % vector == 0);
      TORCH_CHECK(reinterpret_cast<uintptr_t>(heads.const_data_ptr()) % 16 == 0);
    }
    TORCH_CHECK(keys.sizes() == values.sizes() && queries.size(1) % keys.size(1) == 0);
    for (const auto& [starts, rows, most] :
         {std::tuple(query_starts, queries.size(0), most_queries), {key_starts, keys.size(0), most_keys}}) {
      TORCH_CHECK(starts.scalar_type() == at::kInt && starts.dim() == 1 && starts.is_contiguous());
      TORCH_CHECK(count() > 0 && starts.numel() == count() + 1);
      TORCH_CHECK(starts[0].item<int>() == 0 && starts[-1].item<int>() == rows);
      TORCH_CHECK(starts.diff().max().item<int>() <= most.expect_int());
    }
  }

  /// [heads, queries, keys], and minus infinity where a query does not see a key.
  Tensor scores() const {
    const auto sequence_of = [](const Tensor& starts) {
      return at::repeat_interleave(starts.diff().to(at::kLong));
    };
    const auto rows_to_end = [&](const Tensor& starts) {
      const Tensor ends = starts.index_select(0, sequence_of(starts) + 1);
      return ends - at::arange(ends.numel());
    };
    const Tensor distance = rows_to_end(key_starts) - rows_to_end(query_starts).unsqueeze(1);
    Tensor hidden = (sequence_of(key_starts) != sequence_of(query_starts).unsqueeze(1)) | (distance < 0);
    if (window > 0) hidden |= distance >= window;
    return (by_head(queries).bmm(by_head(keys).mT()) * scale).masked_fill(hidden, -INFINITY);
  }

  /// [query heads, rows, width]
  Tensor by_head(const Tensor& rows) const {
    return rows.to(at::kDouble).transpose(0, 1).repeat_interleave(queries.size(1) / rows.size(1), 0);
  }

  Tensor shaped_like(const Tensor& rows, const Tensor& heads) const {
    return heads.unflatten(0, {rows.size(1), -1}).sum(1).transpose(0, 1).to(rows.dtype()).contiguous();
  }

  /// The output, and the log-sum-exp [heads, queries].
  std::tuple<Tensor, Tensor> forward() const {
    const Tensor all = scores();
    return {shaped_like(queries, all.softmax(2).bmm(by_head(values))), all.logsumexp(2).to(at::kFloat)};
  }

  /// Like the real ones, it trusts the output and the log-sum-exp that it is given.
  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& gradient, const Tensor& output,
                                              const Tensor& log_sum_exp) const {
    for (const Tensor& rows : {gradient, output}) {
      TORCH_CHECK(rows.sizes() == queries.sizes() && rows.dtype() == queries.dtype() && rows.is_contiguous());
    }
    const Tensor weights = (scores() - log_sum_exp.unsqueeze(2)).exp();
    const Tensor incoming = by_head(gradient);
    const Tensor by_score =
        weights * (incoming.bmm(by_head(values).mT()) - (incoming * by_head(output)).sum(2, true)) * scale;
    return {shaped_like(queries, by_score.bmm(by_head(keys))),
            shaped_like(keys, by_score.mT().bmm(by_head(queries))),
            shaped_like(values, weights.mT().bmm(incoming))};
  }
};

int64_t flash_window(bool is_causal, const SymInt& most_queries, const std::optional<SymInt>& left,
                     const std::optional<SymInt>& right) {
  TORCH_CHECK(is_causal && right.value_or(0) == 0);
  TORCH_CHECK(most_queries > 1, "With one query a sequence, grouped heads change the log-sum-exp's layout");
  return left.value_or(-1).expect_int() + 1;
}

// The dispatcher fixes these signatures. `Later` stands for the optional parameters that releases of torch
// after 2.11 have added, none of which Burnish passes.
// NOLINTBEGIN(performance-unnecessary-value-param)

template <typename... Later>
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> flash_forward(
    const Tensor& queries, const Tensor& keys, const Tensor& values, Optional query_starts,
    Optional key_starts, SymInt most_queries, SymInt most_keys, double dropout, bool is_causal,
    bool returns_mask, std::optional<double> scale, std::optional<SymInt> left, std::optional<SymInt> right,
    Optional used_keys, Optional slopes, Later... later) {
  TORCH_CHECK(dropout == 0 && !returns_mask && !used_keys && !slopes && (!later && ...));
  const Sequences sequences = {queries,
                               keys,
                               values,
                               query_starts.value(),
                               key_starts.value(),
                               flash_window(is_causal, most_queries, left, right),
                               scale.value()};
  sequences.check(at::kBFloat16, most_queries, most_keys);
  return std::tuple_cat(sequences.forward(), std::tuple<Tensor, Tensor, Tensor>());
}

template <typename... Later>
std::tuple<Tensor, Tensor, Tensor> flash_backward(
    const Tensor& gradient, const Tensor& queries, const Tensor& keys, const Tensor& values,
    const Tensor& output, const Tensor& log_sum_exp, const Tensor& query_starts, const Tensor& key_starts,
    SymInt most_queries, SymInt most_keys, double dropout, bool is_causal, const Tensor& random_state,
    const Tensor& /*unused*/, std::optional<double> scale, std::optional<SymInt> left,
    std::optional<SymInt> right, Later... later) {
  TORCH_CHECK(dropout == 0 && random_state.scalar_type() == at::kUInt64 && (!later && ...));
  TORCH_CHECK(log_sum_exp.scalar_type() == at::kFloat && log_sum_exp.is_contiguous());
  TORCH_CHECK(log_sum_exp.sizes().equals({queries.size(1), queries.size(0)}));
  const Sequences sequences = {queries,      keys,       values,
                               query_starts, key_starts, flash_window(is_causal, most_queries, left, right),
                               scale.value()};
  sequences.check(at::kBFloat16, most_queries, most_keys);
  return sequences.backward(gradient, output, log_sum_exp);
}

void check_efficient(const Sequences& sequences, const SymInt& most_queries, const SymInt& most_keys,
                     int64_t mask_type) {
  sequences.check(at::kFloat, most_queries, most_keys);
  TORCH_CHECK(mask_type == 2 && sequences.group() == 1);
  TORCH_CHECK(most_queries <= sequences.queries.size(0) && most_keys <= sequences.keys.size(0));
}

/// [sequences, padded length] bool: where the efficient kernel's log-sum-exp has a query.
Tensor efficient_queries(const Sequences& sequences, const SymInt& most_queries) {
  return at::arange(round_up(most_queries.expect_int(), 32)) < sequences.query_starts.diff().unsqueeze(1);
}

Tensor only_batch(const Tensor& batches) {
  TORCH_CHECK(batches.dim() == 4 && batches.size(0) == 1);
  return batches[0];
}

std::tuple<Tensor, Tensor, Tensor, Tensor, SymInt, SymInt> efficient_forward(
    const Tensor& queries, const Tensor& keys, const Tensor& values, Optional bias, Optional query_starts,
    Optional key_starts, std::optional<SymInt> most_queries, std::optional<SymInt> most_keys, double dropout,
    int64_t mask_type, bool computes_log_sum_exp, std::optional<double> scale, Optional used_keys,
    std::optional<int64_t> window) {
  TORCH_CHECK(dropout == 0 && computes_log_sum_exp && !bias && !used_keys);
  const Sequences sequences = {only_batch(queries),  only_batch(keys),   only_batch(values),
                               query_starts.value(), key_starts.value(), window.value_or(0),
                               scale.value()};
  check_efficient(sequences, most_queries.value(), most_keys.value(), mask_type);
  const auto [output, log_sum_exp] = sequences.forward();
  const Tensor is_query = efficient_queries(sequences, *most_queries);
  const Tensor padded = at::full({sequences.count(), queries.size(2), is_query.size(1)}, NAN);
  padded.transpose(1, 2).index_put_({is_query}, log_sum_exp.t());
  return {output.unsqueeze(0), padded, {}, {}, *most_queries, *most_keys};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(
    const Tensor& gradient, const Tensor& queries, const Tensor& keys, const Tensor& values, Optional bias,
    const Tensor& output, Optional query_starts, Optional key_starts, SymInt most_queries, SymInt most_keys,
    const Tensor& padded, double dropout, const Tensor& /*seed*/, const Tensor& /*offset*/, int64_t mask_type,
    bool bias_needs_gradient, std::optional<double> scale, std::optional<int64_t> /*key_splits*/,
    std::optional<int64_t> window, bool shares_storage) {
  TORCH_CHECK(dropout == 0 && !bias && !bias_needs_gradient && !shares_storage);
  const Sequences sequences = {only_batch(queries),  only_batch(keys),   only_batch(values),
                               query_starts.value(), key_starts.value(), window.value_or(0),
                               scale.value()};
  check_efficient(sequences, most_queries, most_keys, mask_type);
  TORCH_CHECK(!window || query_starts->equal(*key_starts), "The real kernel misplaces this window");
  const Tensor is_query = efficient_queries(sequences, most_queries);
  TORCH_CHECK(padded.scalar_type() == at::kFloat && padded.is_contiguous());
  TORCH_CHECK(padded.sizes().equals({sequences.count(), queries.size(2), is_query.size(1)}));
  TORCH_CHECK(padded.transpose(1, 2).index({~is_query}).isposinf().all().item<bool>());
  const auto [by_query, by_key, by_value] = sequences.backward(only_batch(gradient), only_batch(output),
                                                               padded.transpose(1, 2).index({is_query}).t());
  return {by_query.unsqueeze(0), by_key.unsqueeze(0), by_value.unsqueeze(0), {}};
}

// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("addmm.dtype_out", addmm_dtype_out);
  library.impl("_flash_attention_forward",
               static_cast<at::_ops::_flash_attention_forward::schema*>(flash_forward));
  library.impl("_flash_attention_backward",
               static_cast<at::_ops::_flash_attention_backward::schema*>(flash_backward));
  library.impl("_efficient_attention_forward", efficient_forward);
  library.impl("_efficient_attention_backward", efficient_backward);
}

}  // namespace burnish::on_host
