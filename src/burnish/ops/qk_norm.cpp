#include "burnish/ops/qk_norm.h"

#include <array>

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

/// The queries and the keys of a matrix that starts with them, each as a view [tokens, heads, head_dim].
std::array<Tensor, 2> query_and_key_heads(const Tensor& matrix, AttentionShape heads) {
  return {matrix.narrow(1, 0, heads.query_width()).unflatten(1, {heads.num_heads, heads.head_dim}),
          matrix.narrow(1, heads.query_width(), heads.key_width())
              .unflatten(1, {heads.num_kv_heads, heads.head_dim})};
}

/// Returns a contiguous matrix with one row for each head of each token.
Tensor head_rows(const Tensor& heads, at::ScalarType dtype) {
  return heads.flatten(0, 1).to(dtype).contiguous();
}

}  // namespace

Tensor qk_norm_rope_and_store(const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache, const Tensor& slots) {
  Tensor unnormed =
      qkv.narrow(1, 0, heads.query_width() + heads.key_width()).clone(at::MemoryFormat::Contiguous);
  const auto normalise = [](const Tensor& part, const Norm& its_norm) {
    part.copy_(ops::add_norm(Backend::plain, head_rows(part, at::kFloat), {}, its_norm).normed.view_as(part));
  };
  const auto [queries, keys] = query_and_key_heads(qkv, heads);
  normalise(queries, norm.query);
  normalise(keys, norm.key);
  ops::rope_and_store(Backend::plain, qkv, heads, rotation, cache, slots);
  return unnormed;
}

void qk_norm_rope_backward(const Tensor& qkv_gradient, const Tensor& unnormed, AttentionShape heads,
                           const QkNorm& norm, const Tensor& rotation, const QkNormGradients& gradients) {
  ops::rope_backward(Backend::plain, qkv_gradient, heads, rotation);
  const auto propagate = [](const Tensor& part, const Tensor& input, const Norm& its_norm,
                            const Tensor& sum) {
    part.copy_(ops::add_norm_backward(Backend::plain, head_rows(part, part.scalar_type()), {},
                                      head_rows(input, at::kFloat), its_norm, {.weight = sum})
                   .view_as(part));
  };
  const auto [query_gradient, key_gradient] = query_and_key_heads(qkv_gradient, heads);
  const auto [queries, keys] = query_and_key_heads(unnormed, heads);
  propagate(query_gradient, queries, norm.query, gradients.query);
  propagate(key_gradient, keys, norm.key, gradients.key);
}

}  // namespace plain

namespace {

void check_qk_norm(const Tensor& qkv, AttentionShape heads, const QkNorm& norm, const Tensor& rotation) {
  check_qkv(qkv, heads);
  check_tensor("The query norm's weight", norm.query.weight, {heads.head_dim}, qkv.scalar_type());
  check_tensor("The key norm's weight", norm.key.weight, {heads.head_dim}, qkv.scalar_type());
  require(!norm.query.bias.defined() && !norm.key.bias.defined(),
          "The norms of queries and keys must be RMSNorm, but have a bias.");
  check_optional_tensor("The rotation", rotation, {qkv.size(0), heads.head_dim}, at::kFloat);
}

}  // namespace

Tensor qk_norm_rope_and_store(Backend backend, const Tensor& qkv, AttentionShape heads, const QkNorm& norm,
                              const Tensor& rotation, const LayerCache& cache, const Tensor& slots) {
  check_qk_norm(qkv, heads, norm, rotation);
  check_optional_tensor("The cache slots", slots, {qkv.size(0)}, at::kLong);
  if (slots.defined()) check_cache(cache, heads, qkv.scalar_type());
  return dispatch(backend, plain::qk_norm_rope_and_store, cpu::qk_norm_rope_and_store,
                  cuda::qk_norm_rope_and_store)(qkv, heads, norm, rotation, cache, slots);
}

void qk_norm_rope_backward(Backend backend, const Tensor& qkv_gradient, const Tensor& unnormed,
                           AttentionShape heads, const QkNorm& norm, const Tensor& rotation,
                           const QkNormGradients& gradients) {
  check_qk_norm(qkv_gradient, heads, norm, rotation);
  check_tensor("The input of the query and key norms", unnormed,
               {qkv_gradient.size(0), heads.query_width() + heads.key_width()}, qkv_gradient.scalar_type());
  check_optional_tensor("The query norm's weight gradient", gradients.query, {heads.head_dim}, at::kFloat);
  check_optional_tensor("The key norm's weight gradient", gradients.key, {heads.head_dim}, at::kFloat);
  dispatch(backend, plain::qk_norm_rope_backward, cpu::qk_norm_rope_backward, cuda::qk_norm_rope_backward)(
      qkv_gradient, unnormed, heads, norm, rotation, gradients);
}

}  // namespace burnish::ops
