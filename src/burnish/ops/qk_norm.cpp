#include "burnish/ops/qk_norm.h"

#include <array>

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace {

/// The queries and the keys of a matrix that starts with them, each as a view [tokens, parts, norm's width].
std::array<Tensor, 2> normed_parts(const Tensor& matrix, AttentionShape heads, const QkNorm& norm) {
  const auto split = [&](int64_t first, int64_t columns, const Tensor& weight) {
    return matrix.narrow(1, first, columns).unflatten(1, {columns / weight.numel(), weight.numel()});
  };
  return {split(0, heads.query_width(), norm.query.weight),
          split(heads.query_width(), heads.key_width(), norm.key.weight)};
}

/// Returns a contiguous matrix with one row for each part of each token.
Tensor as_rows(const Tensor& parts, at::ScalarType dtype) {
  return parts.flatten(0, 1).to(dtype).contiguous();
}

/// Runs the norms and RoPE as separate operators. With the plain back end, this is the plain definition.
Tensor unfused_forward(Backend backend, const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                       const Tensor& rotation, const LayerCache& cache, const Tensor& slots) {
  Tensor unnormed =
      qkv.narrow(1, 0, heads.query_width() + heads.key_width()).clone(at::MemoryFormat::Contiguous);
  const auto normalise = [&](const Tensor& part, const Norm& its_norm) {
    part.copy_(add_norm(backend, as_rows(part, at::kFloat), {}, its_norm).normed.view_as(part));
  };
  const auto [queries, keys] = normed_parts(qkv, heads, norm);
  normalise(queries, norm.query);
  normalise(keys, norm.key);
  rope_and_store(backend, qkv, heads, rotation, cache, slots);
  return unnormed;
}

void unfused_backward(Backend backend, const Tensor& qkv_gradient, const Tensor& unnormed,
                      AttentionShape heads, const QkNorm& norm, const Tensor& rotation,
                      const QkNormGradients& gradients) {
  rope_backward(backend, qkv_gradient, heads, rotation);
  const auto propagate = [&](const Tensor& part, const Tensor& input, const Norm& its_norm,
                             const Tensor& sum) {
    part.copy_(add_norm_backward(backend, as_rows(part, part.scalar_type()), {}, as_rows(input, at::kFloat),
                                 its_norm, {.weight = sum})
                   .view_as(part));
  };
  const auto [query_gradient, key_gradient] = normed_parts(qkv_gradient, heads, norm);
  const auto [queries, keys] = normed_parts(unnormed, heads, norm);
  propagate(query_gradient, queries, norm.query, gradients.query);
  propagate(key_gradient, keys, norm.key, gradients.key);
}

/// Checks the arguments, and returns whether the back end has a fused kernel for them.
bool check_qk_norm(Backend backend, const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                   const Tensor& rotation) {
  check_qkv(qkv, heads);
  const bool spans_heads = norm.query.weight.numel() > heads.head_dim;
  check_tensor("The query norm's weight", norm.query.weight,
               {spans_heads ? heads.query_width() : heads.head_dim}, qkv.scalar_type());
  check_tensor("The key norm's weight", norm.key.weight, {spans_heads ? heads.key_width() : heads.head_dim},
               qkv.scalar_type());
  require(!norm.query.bias.defined() && !norm.key.bias.defined(),
          "The norms of queries and keys must be RMSNorm, but have a bias.");
  check_rotation(rotation, qkv.size(0), heads);
  return backend != Backend::plain && !spans_heads;
}

}  // namespace

Tensor qk_norm_rope_and_store(Backend backend, const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache, const Tensor& slots) {
  const bool is_fused = check_qk_norm(backend, qkv, heads, norm, rotation);
  check_optional_tensor("The cache slots", slots, {qkv.size(0)}, at::kLong);
  if (slots.defined()) check_cache(cache, heads, qkv.scalar_type());
  if (!is_fused) return unfused_forward(backend, qkv, heads, norm, rotation, cache, slots);
  const auto kernel = backend == Backend::cuda ? cuda::qk_norm_rope_and_store : cpu::qk_norm_rope_and_store;
  return kernel(qkv, heads, norm, rotation, cache, slots);
}

void qk_norm_rope_backward(Backend backend, const Tensor& qkv_gradient, const Tensor& unnormed,
                           AttentionShape heads, const QkNorm& norm, const Tensor& rotation,
                           const QkNormGradients& gradients) {
  const bool is_fused = check_qk_norm(backend, qkv_gradient, heads, norm, rotation);
  check_tensor("The input of the query and key norms", unnormed,
               {qkv_gradient.size(0), heads.query_width() + heads.key_width()}, qkv_gradient.scalar_type());
  check_optional_tensor("The query norm's weight gradient", gradients.query, norm.query.weight.sizes(),
                        at::kFloat);
  check_optional_tensor("The key norm's weight gradient", gradients.key, norm.key.weight.sizes(), at::kFloat);
  if (!is_fused) return unfused_backward(backend, qkv_gradient, unnormed, heads, norm, rotation, gradients);
  const auto kernel = backend == Backend::cuda ? cuda::qk_norm_rope_backward : cpu::qk_norm_rope_backward;
  kernel(qkv_gradient, unnormed, heads, norm, rotation, gradients);
}

}  // namespace burnish::ops
