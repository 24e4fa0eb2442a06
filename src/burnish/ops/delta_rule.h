#pragma once

// The gated delta rule. Each value head has a state S [key_dim, value_dim] in float32, which starts at zero:
//
//   S ← exp(log_decay) · S      S ← S + beta · k (v − Sᵀk)ᵀ      output = Sᵀq
//
// Queries and keys are first scaled to length 1, and queries are then divided by the root of key_dim.

#include "burnish/core/range.h"
#include "burnish/ops/attention.h"
#include "burnish/ops/recurrent_arguments.h"

namespace burnish::ops {

/// The segments of a packed batch. One that has a prefix starts from that prefix's final state, and one
/// with cached tokens from a state that is given.
struct DeltaLayout {
  std::vector<Segment> segments;
  Tensor table;               ///< A `DeltaSegment` for each, in int64.
  Tensor by_depth;            ///< [segments] int64: their indices, sorted by their number of prefixes.
  std::vector<Range> depths;  ///< Parts of `by_depth`.
  int64_t later_chunks = 0;   ///< The number of chunks that do not start a segment.
};

DeltaLayout make_delta_layout(const std::vector<Segment>& segments, at::Device device);

/// The inputs, or their gradients.
struct DeltaInputs {
  Tensor qkv;        ///< [tokens, qkv_width()] in the compute dtype.
  Tensor log_decay;  ///< [tokens, value_heads] float32, like the next.
  Tensor beta;
};

struct DeltaOutput {
  Tensor output;        ///< [tokens, value_width()] in the compute dtype.
  Tensor final_states;  ///< [segments, state_size()] float32, if they were asked for.
};

/// `initial_states` [segments, state_size()] float32 is needed if any segment has cached tokens.
DeltaOutput delta_rule(Backend backend, const DeltaInputs& inputs, DeltaShape shape,
                       const DeltaLayout& layout, bool returns_states, const Tensor& initial_states = {});

/// Recomputes the states, so it needs nothing from the forward pass.
DeltaInputs delta_rule_backward(Backend backend, const Tensor& output_gradient, const DeltaInputs& inputs,
                                DeltaShape shape, const DeltaLayout& layout);

/// Advances one token for each row. Row i updates states[slots[i]] in place, where `states` is [any,
/// state_size()] float32 and `slots` is int64. Rows that share a slot get no defined result.
Tensor delta_rule_step(Backend backend, const DeltaInputs& inputs, DeltaShape shape, const Tensor& states,
                       const Tensor& slots);

}  // namespace burnish::ops
