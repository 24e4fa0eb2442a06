#include "burnish/ops/rope.h"

#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

/// Rotates the queries and keys. `direction` is 1 for the forward pass and -1 for the inverse rotation.
void apply_rope(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, float direction) {
  const Tensor rotated = qkv.narrow(1, 0, heads.query_width() + heads.key_width())
                             .view({qkv.size(0), heads.num_heads + heads.num_kv_heads, heads.head_dim})
                             .narrow(2, 0, rotation.size(1));
  const auto halves = rotated.to(at::kFloat).chunk(2, 2);
  const auto angles = rotation.unsqueeze(1).chunk(2, 2);
  const Tensor& cosines = angles[0];
  const Tensor sines = angles[1] * direction;
  rotated.copy_(
      at::cat({halves[0] * cosines - halves[1] * sines, halves[1] * cosines + halves[0] * sines}, 2));
}

void store_in_pages(const Tensor& pages, const Tensor& slots, const Tensor& rows) {
  pages.transpose(1, 2).index_put_({at::floor_divide(slots, page_tokens), slots % page_tokens},
                                   rows.view({rows.size(0), pages.size(1), pages.size(3)}));
}

}  // namespace

void rope_and_store(const Tensor& qkv, AttentionShape heads, const Tensor& rotation, const LayerCache& cache,
                    const Tensor& slots) {
  if (rotation.defined()) apply_rope(qkv, heads, rotation, 1);
  if (!slots.defined()) return;
  const auto keys_and_values = qkv.slice(1, heads.query_width()).chunk(2, 1);
  store_in_pages(cache.keys, slots, keys_and_values[0]);
  store_in_pages(cache.values, slots, keys_and_values[1]);
}

void rope_backward(const Tensor& qkv_gradient, AttentionShape heads, const Tensor& rotation) {
  apply_rope(qkv_gradient, heads, rotation, -1);
}

}  // namespace plain

void rope_and_store(Backend backend, const Tensor& qkv, AttentionShape heads, const Tensor& rotation,
                    const LayerCache& cache, const Tensor& slots) {
  check_qkv(qkv, heads);
  check_rotation(rotation, qkv.size(0), heads);
  check_optional_tensor("The cache slots", slots, {qkv.size(0)}, at::kLong);
  if (slots.defined()) check_cache(cache, heads, qkv.scalar_type());
  if (!rotation.defined() && !slots.defined()) return;
  dispatch(backend, plain::rope_and_store, cpu::rope_and_store, cuda::rope_and_store)(qkv, heads, rotation,
                                                                                      cache, slots);
}

Tensor read_cache(const LayerCache& cache, const Tensor& slots) {
  const int64_t heads = cache.keys.size(1);
  const Tensor in_first_head = slots.add(slots.div(page_tokens, "floor"), (heads - 1) * page_tokens);
  const Tensor rows =
      in_first_head.unsqueeze(1).add(at::arange(heads, slots.options()), page_tokens).flatten();
  const auto read = [&](const Tensor& pages) {
    return pages.flatten(0, 2).index_select(0, rows).view({slots.numel(), -1});
  };
  return at::cat({read(cache.keys), read(cache.values)}, 1);
}

void rope_backward(Backend backend, const Tensor& qkv_gradient, AttentionShape heads,
                   const Tensor& rotation) {
  if (!rotation.defined()) return;
  check_qkv(qkv_gradient, heads);
  check_rotation(rotation, qkv_gradient.size(0), heads);
  dispatch(backend, plain::rope_backward, cpu::rope_backward, cuda::rope_backward)(qkv_gradient, heads,
                                                                                   rotation);
}

}  // namespace burnish::ops
