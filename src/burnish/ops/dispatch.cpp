#include "burnish/ops/dispatch.h"

namespace burnish::ops {

at::ScalarType compute_dtype(std::string_view name, const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  require(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
          "{} must be float32, bfloat16 or float16, but is {}.", name, c10::toString(dtype));
  return dtype;
}

void check_tensor(std::string_view name, const Tensor& tensor, at::IntArrayRef shape, at::ScalarType dtype) {
  require(tensor.defined(), "{} is missing.", name);
  require(tensor.sizes() == shape && tensor.scalar_type() == dtype, "{} must be {} {}, but is {} {}.", name,
          c10::toString(dtype), shape, c10::toString(tensor.scalar_type()), tensor.sizes());
  require(tensor.is_contiguous(), "{} must be contiguous, but has strides {}.", name, tensor.strides());
}

void check_optional_tensor(std::string_view name, const Tensor& tensor, at::IntArrayRef shape,
                           at::ScalarType dtype) {
  if (tensor.defined()) check_tensor(name, tensor, shape, dtype);
}

void check_qkv(const Tensor& qkv, AttentionShape heads) {
  require(heads.num_kv_heads > 0 && heads.num_heads % heads.num_kv_heads == 0 && heads.head_dim % 2 == 0,
          "Attention needs an even head width and key heads that divide the query heads, but has {} query "
          "heads and {} key heads of width {}.",
          heads.num_heads, heads.num_kv_heads, heads.head_dim);
  check_tensor("qkv", qkv, {qkv.size(0), heads.qkv_width()}, compute_dtype("qkv", qkv));
}

void check_rotation(const Tensor& rotation, int64_t tokens, AttentionShape heads) {
  if (!rotation.defined()) return;
  const int64_t width = std::min(rotation.size(-1) / 2 * 2, heads.head_dim);
  check_tensor("The rotation", rotation, {tokens, width}, at::kFloat);
}

void check_cache(const LayerCache& cache, AttentionShape heads, at::ScalarType dtype) {
  check_tensor("The key cache", cache.keys,
               {cache.keys.size(0), heads.num_kv_heads, page_tokens, heads.head_dim}, dtype);
  check_tensor("The value cache", cache.values, cache.keys.sizes(), dtype);
}

}  // namespace burnish::ops
