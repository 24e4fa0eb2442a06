#include "burnish/ops/delta_rule.h"

#include <bit>
#include <cmath>

#include "burnish/core/numbers.h"
#include "burnish/ops/delta_passes.h"
#include "burnish/ops/dispatch.h"

namespace burnish::ops {
namespace plain {
namespace {

/// The recurrence, one token at a time. Its vectors are [tokens, value_heads, 1, width] in float32, and its
/// states are [rows, value_heads, key_dim, value_dim].
class Recurrence {
 public:
  Recurrence(const DeltaInputs& inputs, DeltaShape shape)
      : shape_(shape), query_scale_(1 / std::sqrt(shape.key_dim)) {
    const auto parts = inputs.qkv.to(at::kFloat)
                           .split_with_sizes({shape.key_width(), shape.key_width(), shape.value_width()}, 1);
    const auto for_value_heads = [&](const Tensor& part) {
      return part.unflatten(1, {shape.key_heads, 1, 1, shape.key_dim})
          .expand({-1, -1, shape.value_heads / shape.key_heads, -1, -1})
          .flatten(1, 2);
    };
    raw_queries_ = for_value_heads(parts[0]);
    raw_keys_ = for_value_heads(parts[1]);
    queries_ = raw_queries_ * inverse_norm(raw_queries_) * query_scale_;
    keys_ = raw_keys_ * inverse_norm(raw_keys_);
    values_ = parts[2].unflatten(1, {shape.value_heads, 1, shape.value_dim});
    decay_ = inputs.log_decay.exp().unsqueeze(2).unsqueeze(3);
    beta_ = inputs.beta.unsqueeze(2).unsqueeze(3);
  }

  Tensor zero_states(int64_t rows) const {
    return values_.new_zeros({rows, shape_.value_heads, shape_.key_dim, shape_.value_dim});
  }

  Tensor advance(const Tensor& states, Range rows) const {
    const Tensor decayed = states * rows.of(decay_);
    return decayed +
           rows.of(keys_).mT() * rows.of(beta_) * (rows.of(values_) - rows.of(keys_).matmul(decayed));
  }

  Tensor output(const Tensor& states, Range rows) const {
    return rows.of(queries_).matmul(states).flatten(1);
  }

  /// Fills a token's row of `gradients`, and returns the gradient of the state before it.
  Tensor backward(const Tensor& before, const Tensor& after, Tensor state_gradient,
                  const Tensor& output_gradient, Range row, const DeltaInputs& gradients) const {
    const Tensor key = row.of(keys_);
    const Tensor from_output = row.of(output_gradient).view_as(row.of(values_)).to(at::kFloat);
    state_gradient = state_gradient + row.of(queries_).mT() * from_output;
    const Tensor decayed = before * row.of(decay_);
    const Tensor error = row.of(values_) - key.matmul(decayed);
    const Tensor update_gradient = key.matmul(state_gradient);
    const Tensor value_gradient = row.of(beta_) * update_gradient;
    const Tensor key_gradient =
        (row.of(beta_) * error).matmul(state_gradient.mT()) - value_gradient.matmul(decayed.mT());
    state_gradient = state_gradient - key.mT() * value_gradient;

    const Tensor query_gradient = from_output.matmul(after.mT()) * query_scale_;
    row.of(gradients.qkv)
        .copy_(at::cat({norm_backward(query_gradient, row.of(raw_queries_)),
                        norm_backward(key_gradient, row.of(raw_keys_)), value_gradient.flatten(1)},
                       1));
    row.of(gradients.beta).copy_((update_gradient * error).sum({2, 3}));
    row.of(gradients.log_decay).copy_((state_gradient * decayed).sum({2, 3}));
    return state_gradient * row.of(decay_);
  }

 private:
  static Tensor inverse_norm(const Tensor& raw) {
    return (raw.square().sum(3, true) + l2_norm_epsilon).rsqrt();
  }

  Tensor norm_backward(const Tensor& gradient, const Tensor& raw) const {
    const Tensor unit = raw * inverse_norm(raw);
    const Tensor each = (gradient - unit * (gradient * unit).sum(3, true)) * inverse_norm(raw);
    return each.unflatten(1, {shape_.key_heads, -1}).sum(2).flatten(1);
  }

  DeltaShape shape_;
  double query_scale_;
  Tensor raw_queries_, raw_keys_, queries_, keys_, values_, decay_, beta_;
};

/// Calls `visit(row, before, after)` with the states around each token, and returns the final ones of the
/// segments. `before` is absent unless the token starts a chunk.
template <typename Visit>
Tensor scan(const Recurrence& recurrence, const DeltaLayout& layout, Visit visit,
            const Tensor& initial_states = {}) {
  Tensor final_states = recurrence.zero_states(std::ssize(layout.segments));
  for (int64_t index = 0; index < std::ssize(layout.segments); ++index) {
    const Segment& segment = layout.segments[index];
    Tensor state = segment.prefix < 0 ? recurrence.zero_states(1) : final_states.narrow(0, segment.prefix, 1);
    if (segment.cached() > 0) state = initial_states[index].view_as(state);
    for (int64_t row = segment.start; row < segment.start + segment.length; ++row) {
      const Tensor before = std::exchange(state, recurrence.advance(state, {row, row + 1}));
      visit(row, (row - segment.start) % delta_chunk_tokens == 0 ? before : Tensor(), state);
    }
    final_states[index].copy_(state[0]);
  }
  return final_states;
}

}  // namespace

DeltaOutput delta_rule(const DeltaInputs& inputs, DeltaShape shape, const DeltaLayout& layout,
                       const Tensor& initial_states) {
  const Recurrence recurrence(inputs, shape);
  const Tensor output = inputs.qkv.new_empty({inputs.qkv.size(0), shape.value_width()});
  const Tensor states = scan(
      recurrence, layout,
      [&](int64_t row, const Tensor& /*before*/, const Tensor& after) {
        output[row].copy_(recurrence.output(after, {row, row + 1})[0]);
      },
      initial_states);
  return {output, states.flatten(1)};
}

DeltaInputs delta_rule_backward(const Tensor& output_gradient, const DeltaInputs& inputs, DeltaShape shape,
                                const DeltaLayout& layout) {
  // Only the state at the start of each chunk is kept, and a chunk's other states are recomputed from that.
  const Recurrence recurrence(inputs, shape);
  std::vector<Tensor> starts;
  scan(recurrence, layout,
       [&](int64_t /*row*/, const Tensor& before, const Tensor& /*after*/) { starts.push_back(before); });
  DeltaInputs gradients{at::empty_like(inputs.qkv), at::empty_like(inputs.beta), at::empty_like(inputs.beta)};
  const Tensor final_gradients = recurrence.zero_states(std::ssize(layout.segments));
  for (int64_t index = std::ssize(layout.segments) - 1; index >= 0; --index) {
    const Segment& segment = layout.segments[index];
    Tensor gradient = final_gradients.narrow(0, index, 1);
    for (int64_t end = segment.start + segment.length; end > segment.start;) {
      const int64_t first = end - 1 - (end - 1 - segment.start) % delta_chunk_tokens;
      std::vector<Tensor> states{starts[first]};
      for (int64_t row = first; row < end; ++row)
        states.push_back(recurrence.advance(states.back(), {row, row + 1}));
      for (; end > first; --end) {
        gradient = recurrence.backward(states[end - first - 1], states[end - first], gradient,
                                       output_gradient, {end - 1, end}, gradients);
      }
    }
    if (segment.prefix >= 0) final_gradients[segment.prefix].add_(gradient[0]);
  }
  return gradients;
}

Tensor delta_rule_step(const DeltaInputs& inputs, DeltaShape shape, const Tensor& states,
                       const Tensor& slots) {
  const Recurrence recurrence(inputs, shape);
  const Range rows{0, slots.numel()};
  const Tensor after = recurrence.advance(
      states.index_select(0, slots).unflatten(1, {shape.value_heads, shape.key_dim, shape.value_dim}), rows);
  states.index_copy_(0, slots, after.flatten(1));
  return recurrence.output(after, rows).to(inputs.qkv.scalar_type());
}

}  // namespace plain

namespace {

void check_inputs(const DeltaInputs& inputs, DeltaShape shape, int64_t tokens) {
  require(shape.key_heads > 0 && shape.value_heads % shape.key_heads == 0 &&
              std::max(shape.key_dim, shape.value_dim) <= max_delta_dim,
          "The delta rule needs key heads that divide the value heads, and widths of at most {}.",
          max_delta_dim);
  check_tensor("The delta rule's qkv", inputs.qkv, {tokens, shape.qkv_width()},
               compute_dtype("qkv", inputs.qkv));
  check_tensor("The delta rule's decay", inputs.log_decay, {tokens, shape.value_heads}, at::kFloat);
  check_tensor("The delta rule's beta", inputs.beta, {tokens, shape.value_heads}, at::kFloat);
}

int64_t tokens_of(const DeltaLayout& layout) {
  return layout.segments.empty() ? 0 : layout.segments.back().start + layout.segments.back().length;
}

Tensor empty_states(const DeltaPasses& passes, int64_t count) {
  return passes.inputs.beta.new_empty({count, passes.shape.state_size()});
}

/// The segments of one depth are independent. The backward pass takes the deepest first.
void run_pass(Backend backend, DeltaPass pass, const DeltaPasses& passes) {
  std::vector<Range> depths = passes.layout.depths;
  if (pass == DeltaPass::backward) std::ranges::reverse(depths);
  for (const Range depth : depths)
    (backend == Backend::cuda ? cuda::delta_chunks : cpu::delta_chunks)(pass, passes, depth);
}

/// Sums the gradients of each query and key over the value heads that read it.
Tensor by_key_head(const Tensor& gradient, DeltaShape shape) {
  if (shape.value_heads == shape.key_heads) return gradient;
  const int64_t width = 2 * shape.value_heads * shape.key_dim;
  const Tensor each = gradient.narrow(1, 0, width).unflatten(1, {2 * shape.key_heads, -1, shape.key_dim});
  return at::cat({each.sum(2).flatten(1), gradient.slice(1, width)}, 1);
}

}  // namespace

DeltaLayout make_delta_layout(const std::vector<Segment>& segments, at::Device device) {
  constexpr int64_t fields = sizeof(DeltaSegment) / sizeof(int64_t);
  DeltaLayout layout{.segments = segments};
  std::vector<DeltaSegment> table;
  std::vector<std::vector<int64_t>> by_depth;
  for (const Segment& segment : segments) {
    const int64_t index = std::ssize(table);
    // The kernels find a given state after the final states, as if it were a prefix's.
    const int64_t prefix = segment.cached() > 0 ? std::ssize(segments) + index : segment.prefix;
    table.push_back({segment.start, segment.length, prefix, index + 1, layout.later_chunks});
    layout.later_chunks += divide_up(segment.length, delta_chunk_tokens) - 1;
    size_t depth = 0;
    for (int64_t above = segment.prefix; above >= 0; above = segments[above].prefix, ++depth)
      table[above].descendants_end = index + 1;
    by_depth.resize(std::max(by_depth.size(), depth + 1));
    by_depth[depth].push_back(index);
  }
  std::vector<int64_t> numbers;
  for (const DeltaSegment& segment : table)
    std::ranges::copy(std::bit_cast<std::array<int64_t, fields>>(segment), std::back_inserter(numbers));
  std::vector<int64_t> indices;
  for (const std::vector<int64_t>& members : by_depth) {
    layout.depths.push_back(Range{0, std::ssize(members)}.shifted(std::ssize(indices)));
    indices.insert(indices.end(), members.begin(), members.end());
  }
  layout.table = to_tensor(numbers, device);
  layout.by_depth = to_tensor(indices, device);
  return layout;
}

DeltaOutput delta_rule(Backend backend, const DeltaInputs& inputs, DeltaShape shape,
                       const DeltaLayout& layout, bool returns_states, const Tensor& initial_states) {
  check_inputs(inputs, shape, tokens_of(layout));
  const int64_t count = std::ssize(layout.segments);
  const bool continues = past_starts(layout.segments).back() > 0;
  if (continues) check_tensor("The initial states", initial_states, {count, shape.state_size()}, at::kFloat);
  if (backend == Backend::plain) return plain::delta_rule(inputs, shape, layout, initial_states);
  DeltaPasses passes{inputs, shape, layout, inputs.qkv.new_empty({inputs.qkv.size(0), shape.value_width()})};
  if (continues) {
    passes.final_states = initial_states.repeat({2, 1});
  } else if (returns_states || layout.depths.size() > 1) {
    passes.final_states = empty_states(passes, count);
  }
  run_pass(backend, DeltaPass::forward, passes);
  return {passes.output, Range{0, count}.of(passes.final_states)};
}

DeltaInputs delta_rule_backward(Backend backend, const Tensor& output_gradient, const DeltaInputs& inputs,
                                DeltaShape shape, const DeltaLayout& layout) {
  const int64_t tokens = tokens_of(layout);
  check_inputs(inputs, shape, tokens);
  check_tensor("The delta rule's output gradient", output_gradient, {tokens, shape.value_width()},
               inputs.qkv.scalar_type());
  if (backend == Backend::plain) return plain::delta_rule_backward(output_gradient, inputs, shape, layout);
  DeltaPasses passes{inputs, shape, layout, output_gradient};
  passes.chunk_states = empty_states(passes, layout.later_chunks);
  passes.gradients = {
      inputs.qkv.new_empty({tokens, shape.value_heads * (2 * shape.key_dim + shape.value_dim)}),
      at::empty_like(inputs.beta), at::empty_like(inputs.beta)};
  if (layout.depths.size() > 1) {
    passes.final_states = empty_states(passes, std::ssize(layout.segments));
    passes.initial_state_gradients = at::empty_like(passes.final_states);
  }
  run_pass(backend, DeltaPass::states, passes);
  run_pass(backend, DeltaPass::backward, passes);
  return {by_key_head(passes.gradients.qkv, shape), passes.gradients.log_decay, passes.gradients.beta};
}

Tensor delta_rule_step(Backend backend, const DeltaInputs& inputs, DeltaShape shape, const Tensor& states,
                       const Tensor& slots) {
  check_inputs(inputs, shape, slots.numel());
  check_tensor("The delta rule's states", states, {states.size(0), shape.state_size()}, at::kFloat);
  check_tensor("The delta rule's slots", slots, {slots.numel()}, at::kLong);
  return dispatch(backend, plain::delta_rule_step, cpu::delta_rule_step, cuda::delta_rule_step)(
      inputs, shape, states, slots);
}

}  // namespace burnish::ops
