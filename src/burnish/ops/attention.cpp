#include "burnish/ops/attention.h"

#include <cmath>

#include "burnish/ops/dispatch.h"
#include "burnish/ops/split_heads.h"

namespace burnish::ops {
namespace plain {
namespace {

/// Returns a segment's tokens from a tensor that has the heads first.
Tensor tokens_of(const Tensor& tensor, const Segment& segment) {
  return tensor.narrow(2, segment.start, segment.length);
}

/// Returns the tokens of a segment and of all its prefixes, in order of position.
Tensor sequence_of(const Tensor& tensor, const Layout& layout, const Segment& segment) {
  Tensor own = tokens_of(tensor, segment);
  if (segment.prefix < 0) return own;
  return at::cat({sequence_of(tensor, layout, layout.segments[segment.prefix]), own}, 2);
}

/// The backward pass of `sequence_of`.
void add_to_sequence(const Tensor& tensor, const Layout& layout, const Segment& segment,
                     const Tensor& addend) {
  tokens_of(tensor, segment).add_(addend.narrow(2, segment.position, segment.length));
  if (segment.prefix >= 0) add_to_sequence(tensor, layout, layout.segments[segment.prefix], addend);
}

/// Returns the scaled scores [heads.num_kv_heads, group, segment's tokens, sequence's tokens], with -inf for
/// masked keys.
Tensor masked_scores(const Tensor& queries, const Tensor& keys, AttentionShape heads, int64_t window) {
  const Tensor positions = at::arange(keys.size(2), keys.options().dtype(at::kLong));
  const Tensor distance = positions.slice(0, -queries.size(2)).unsqueeze(1) - positions;
  const Tensor masked = window > 0 ? (distance < 0) | (distance >= window) : distance < 0;
  return (queries.matmul(keys.mT()) * heads.score_scale()).masked_fill_(masked, -INFINITY);
}

}  // namespace

AttentionOutput attention(const Tensor& qkv, AttentionShape heads, const Layout& layout, int64_t window,
                          const Tensor& past) {
  const SplitHeads inputs = split_heads(qkv.to(at::kFloat), heads);
  AttentionOutput attended = empty_attention_output(qkv, heads);
  const Tensor output = by_head(attended.output, heads, heads.head_dim);
  const Tensor log_sum_exp = by_head(attended.log_sum_exp, heads, 1);
  const std::vector<int64_t> starts = past_starts(layout.segments);
  for (size_t index = 0; index < layout.segments.size(); ++index) {
    const Segment& segment = layout.segments[index];
    Tensor keys = sequence_of(inputs.keys, layout, segment);
    Tensor values = sequence_of(inputs.values, layout, segment);
    if (segment.cached() > 0) {
      const Tensor cached = past.narrow(0, starts[index], segment.cached())
                                .view({-1, 2, heads.num_kv_heads, 1, heads.head_dim})
                                .permute({1, 2, 3, 0, 4})
                                .to(at::kFloat);
      keys = at::cat({cached[0], keys}, 2);
      values = at::cat({cached[1], values}, 2);
    }
    const Tensor scores = masked_scores(tokens_of(inputs.queries, segment), keys, heads, window);
    tokens_of(output, segment).copy_(scores.softmax(3).matmul(values));
    tokens_of(log_sum_exp, segment).copy_(scores.logsumexp(3, true));
  }
  return attended;
}

Tensor attention_backward(const Tensor& output_gradient, const Tensor& qkv,
                          const AttentionOutput& /*attended*/, AttentionShape heads, const Layout& layout,
                          int64_t window) {
  const SplitHeads inputs = split_heads(qkv.to(at::kFloat), heads);
  const Tensor all_grad_output = by_head(output_gradient.to(at::kFloat), heads, heads.head_dim);
  const Tensor result = at::zeros_like(qkv, at::kFloat);
  const SplitHeads gradients = split_heads(result, heads);
  for (const Segment& segment : layout.segments) {
    const Tensor queries = tokens_of(inputs.queries, segment);
    const Tensor keys = sequence_of(inputs.keys, layout, segment);
    const Tensor grad_output = tokens_of(all_grad_output, segment);
    const Tensor probs = masked_scores(queries, keys, heads, window).softmax(3);
    const Tensor grad_probs = grad_output.matmul(sequence_of(inputs.values, layout, segment).mT());
    const Tensor grad_scores = probs * (grad_probs - (probs * grad_probs).sum(3, true)) * heads.score_scale();
    tokens_of(gradients.queries, segment).copy_(grad_scores.matmul(keys));
    add_to_sequence(gradients.keys, layout, segment, grad_scores.mT().matmul(queries).sum(1, true));
    add_to_sequence(gradients.values, layout, segment, probs.mT().matmul(grad_output).sum(1, true));
  }
  return result.to(qkv.scalar_type());
}

}  // namespace plain

namespace {

void check_depth_first(const std::vector<Segment>& segments) {
  // The previous segment and its prefixes, which are the only valid prefixes for the next segment.
  std::vector<int64_t> chain;
  int64_t start = 0;
  for (int64_t index = 0; index < std::ssize(segments); ++index) {
    const Segment& segment = segments[index];
    while (!chain.empty() && chain.back() != segment.prefix) chain.pop_back();
    require(segment.prefix < 0 || !chain.empty(),
            "Segment {} is not in depth-first order after its prefix {}.", index, segment.prefix);
    require(chain.empty() || segments[chain.back()].cached() == 0,
            "Segment {} continues one that has cached tokens.", index);
    const int64_t position = chain.empty() ? std::max<int64_t>(segment.position, 0)
                                           : segments[chain.back()].position + segments[chain.back()].length;
    require(
        segment.start == start && segment.length > 0 && segment.position == position,
        "Segment {} must start at token {} and position {} and not be empty, but has {} tokens from token "
        "{} and position {}.",
        index, start, position, segment.length, segment.start, segment.position);
    start += segment.length;
    chain.push_back(index);
  }
}

void check_packed(const Tensor& qkv, AttentionShape heads, const Layout& layout, const Tensor& past = {}) {
  check_qkv(qkv, heads);
  if (const int64_t cached = past_starts(layout.segments).back(); cached > 0 || past.defined())
    check_tensor("The cached keys and values", past, {cached, 2 * heads.key_width()}, qkv.scalar_type());
  const int64_t tokens =
      layout.segments.empty() ? 0 : layout.segments.back().start + layout.segments.back().length;
  require(qkv.size(0) == tokens, "The layout has {} tokens, but qkv has {}.", tokens, qkv.size(0));
}

}  // namespace

Layout make_layout(Backend backend, std::vector<Segment> segments, at::Device device) {
  check_depth_first(segments);
  auto index = backend == Backend::cuda ? cuda::index_layout(segments, device) : nullptr;
  return {std::move(segments), std::move(index)};
}

std::vector<int64_t> past_starts(const std::vector<Segment>& segments) {
  std::vector<int64_t> starts{0};
  for (const Segment& segment : segments) starts.push_back(starts.back() + segment.cached());
  return starts;
}

AttentionOutput attention(Backend backend, const Tensor& qkv, AttentionShape heads, const Layout& layout,
                          int64_t window, const Tensor& past) {
  check_packed(qkv, heads, layout, past);
  return dispatch(backend, plain::attention, cpu::attention, cuda::attention)(qkv, heads, layout, window,
                                                                              past);
}

Tensor attention_backward(Backend backend, const Tensor& output_gradient, const Tensor& qkv,
                          const AttentionOutput& attended, AttentionShape heads, const Layout& layout,
                          int64_t window) {
  check_packed(qkv, heads, layout);
  check_tensor("Attention's output", attended.output, {qkv.size(0), heads.query_width()}, qkv.scalar_type());
  check_tensor("Attention's output gradient", output_gradient, attended.output.sizes(), qkv.scalar_type());
  check_tensor("Attention's log-sum-exp", attended.log_sum_exp, {qkv.size(0), heads.num_heads}, at::kFloat);
  return dispatch(backend, plain::attention_backward, cpu::attention_backward, cuda::attention_backward)(
      output_gradient, qkv, attended, heads, layout, window);
}

}  // namespace burnish::ops
