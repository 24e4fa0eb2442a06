// Each segment becomes one sequence for varlen attention. Its queries are the segment's own, and its keys are
// a copy of the prefixes' keys followed by its own.

#include <numeric>

#include "burnish/ops/cuda/launcher.h"
#include "burnish/ops/cuda/operators.h"
#include "burnish/ops/cuda/packed_attention.h"

namespace burnish::ops {

struct LayoutIndex {
  cuda::SequenceBounds queries;
  cuda::SequenceBounds keys;
  /// [all sequences' keys] int64: the token that each key is copied from, where the cached tokens follow the
  /// batch's. Undefined if all segments start at position 0.
  Tensor key_tokens;
  Tensor copies;  ///< [tokens, 3] int32, as CollectQkvGradient takes it.
};

namespace cuda {
namespace {

template <typename Length>
SequenceBounds bounds_of(const std::vector<Segment>& segments, at::Device device, Length length_of) {
  std::vector<int32_t> starts = {0};
  int64_t longest = 0;
  for (const Segment& segment : segments) {
    starts.push_back(c10::checked_convert<int32_t>(starts.back() + length_of(segment), "a count of keys"));
    longest = std::max(longest, length_of(segment));
  }
  return {to_tensor(starts, device), longest};
}

std::vector<int64_t> list_key_tokens(const std::vector<Segment>& segments) {
  std::vector<int64_t> tokens;
  int64_t next_cached = segments.back().start + segments.back().length;
  for (const Segment& segment : segments) {
    const auto start = std::ssize(tokens);
    tokens.resize(start + segment.position + segment.length);
    std::generate_n(tokens.begin() + start, segment.cached(), [&] { return next_cached++; });
    for (const Segment* part = &segment;; part = &segments[part->prefix]) {
      const auto first = tokens.begin() + start + part->position;
      std::iota(first, first + part->length, part->start);
      if (part->prefix < 0) break;
    }
  }
  return tokens;
}

std::vector<int32_t> list_copies(const std::vector<Segment>& segments) {
  // In depth-first order, the sequences that contain a segment form a contiguous range, starting with its
  // own.
  std::vector<int32_t> ends(segments.size());
  for (auto index = static_cast<int32_t>(segments.size()) - 1; index >= 0; --index) {
    ends[index] = std::max(ends[index], index + 1);
    const int64_t prefix = segments[index].prefix;
    if (prefix >= 0) ends[prefix] = std::max(ends[prefix], ends[index]);
  }
  std::vector<int32_t> copies;
  for (int32_t index = 0; index < std::ssize(segments); ++index) {
    for (int64_t offset = 0; offset < segments[index].length; ++offset) {
      copies.insert(copies.end(),
                    {index, ends[index], static_cast<int32_t>(segments[index].position + offset)});
    }
  }
  return copies;
}

/// Reshapes [rows, heads * width] to [rows, heads, width], and pads the width with zeros to a multiple of 8.
Tensor split_heads(const Tensor& rows, int64_t width) {
  const Tensor heads = rows.unflatten(1, {-1, width});
  return width % 8 == 0 ? heads : at::constant_pad_nd(heads, {0, round_up(width, 8) - width});
}

Tensor join_heads(const Tensor& heads, int64_t width) {
  return heads.narrow(2, 0, width).flatten(1).contiguous();
}

PackedAttention pack_sequences(const Tensor& qkv, AttentionShape heads, const LayoutIndex& index,
                               int64_t window, const Tensor& past = {}) {
  Tensor keys_and_values = qkv.narrow(1, heads.query_width(), 2 * heads.key_width());
  if (past.defined()) keys_and_values = at::cat({keys_and_values, past});
  if (index.key_tokens.defined()) keys_and_values = keys_and_values.index_select(0, index.key_tokens);
  const std::vector<Tensor> halves = split_heads(keys_and_values, heads.head_dim).chunk(2, 1);
  return {.qkv = {split_heads(qkv.narrow(1, 0, heads.query_width()), heads.head_dim), halves[0], halves[1]},
          .queries = index.queries,
          .keys = index.keys,
          .window = window < index.keys.longest ? window : 0,
          .scale = heads.score_scale()};
}

/// Adds the prefixes' queries to each sequence, so that it has as many queries as keys. The added queries get
/// a zero output gradient, so they do not change the result.
Qkv backward_with_all_queries(PackedAttention packed, const AttentionOutput& attended,
                              const Tensor& output_gradient, const LayoutIndex& index) {
  const auto copied = [&](const Tensor& rows) { return rows.index_select(0, index.key_tokens); };
  const Tensor own_rows =
      (index.keys.starts.index_select(0, index.copies.select(1, 0)) + index.copies.select(1, 2))
          .to(at::kLong);
  packed.qkv.queries = copied(packed.qkv.queries);
  packed.queries = packed.keys;
  Qkv gradients =
      packed_attention_backward(packed, {copied(attended.output), copied(attended.log_sum_exp)},
                                at::zeros_like(packed.qkv.queries).index_copy_(0, own_rows, output_gradient));
  gradients.queries = gradients.queries.index_select(0, own_rows);
  return gradients;
}

}  // namespace

std::shared_ptr<const LayoutIndex> index_layout(const std::vector<Segment>& segments, at::Device device) {
  const bool has_prefix = std::any_of(segments.begin(), segments.end(),
                                      [](const Segment& segment) { return segment.position > 0; });
  return std::make_shared<const LayoutIndex>(LayoutIndex{
      .queries = bounds_of(segments, device, [](const Segment& segment) { return segment.length; }),
      .keys = bounds_of(segments, device,
                        [](const Segment& segment) { return segment.position + segment.length; }),
      .key_tokens = has_prefix ? to_tensor(list_key_tokens(segments), device) : Tensor(),
      .copies = to_tensor(list_copies(segments), device).view({-1, 3})});
}

AttentionOutput attention(const Tensor& qkv, AttentionShape heads, const Layout& layout, int64_t window,
                          const Tensor& past) {
  if (qkv.size(0) == 0) {
    return {at::empty({0, heads.query_width()}, qkv.options()), empty_floats({0, heads.num_heads}, qkv)};
  }
  const AttentionOutput attended =
      packed_attention_forward(pack_sequences(qkv, heads, *layout.index, window, past));
  return {join_heads(attended.output, heads.head_dim), attended.log_sum_exp};
}

Tensor attention_backward(const Tensor& output_gradient, const Tensor& qkv, const AttentionOutput& attended,
                          AttentionShape heads, const Layout& layout, int64_t window) {
  Tensor result = at::empty_like(qkv);
  if (qkv.size(0) == 0) return result;
  const LayoutIndex& index = *layout.index;
  const PackedAttention packed = pack_sequences(qkv, heads, index, window);
  const AttentionOutput by_head = {split_heads(attended.output, heads.head_dim), attended.log_sum_exp};
  const Tensor gradient_by_head = split_heads(output_gradient, heads.head_dim);
  const bool needs_all_queries =
      !uses_flash_attention(qkv) && packed.window > 0 && index.key_tokens.defined();
  const Qkv gradients = needs_all_queries
                            ? backward_with_all_queries(packed, by_head, gradient_by_head, index)
                            : packed_attention_backward(packed, by_head, gradient_by_head);

  const Launcher on(qkv);
  const Qkv joined = {join_heads(gradients.queries, heads.head_dim),
                      join_heads(gradients.keys, heads.head_dim),
                      join_heads(gradients.values, heads.head_dim)};
  dispatch_dtype(qkv, [&]<typename T>(T) {
    on.launch(CollectQkvGradient<T>{.queries = on(joined.queries),
                                    .keys = on(joined.keys),
                                    .values = on(joined.values),
                                    .key_starts = on(index.keys.starts),
                                    .copies = on(index.copies),
                                    .qkv = on(result),
                                    .query_width = heads.query_width(),
                                    .key_width = heads.key_width()},
              {qkv.size(0)});
  });
  return result;
}

}  // namespace cuda
}  // namespace burnish::ops
