#pragma once

#include "burnish/ops/delta_rule.h"

namespace burnish::ops {

/// The tensors behind a `DeltaChunks`, for the back ends of the delta rule.
struct DeltaPasses {
  const DeltaInputs& inputs;
  DeltaShape shape;
  const DeltaLayout& layout;
  Tensor output;
  Tensor final_states;
  Tensor chunk_states;
  DeltaInputs gradients;
  Tensor initial_state_gradients;

  /// `address(tensor)` converts to a pointer of the kernel's type.
  template <typename T, typename Address>
  DeltaChunks<T> arguments(DeltaPass pass, Range depth, const Address& address) const {
    const int64_t* table = address(layout.table);
    const int64_t* by_depth = address(layout.by_depth);
    return {.pass = pass,
            .shape = shape,
            .segments = reinterpret_cast<const DeltaSegment*>(table),
            .indices = by_depth + depth.first,
            .tasks = depth.size() * shape.value_heads,
            .qkv = address(inputs.qkv),
            .log_decay = address(inputs.log_decay),
            .beta = address(inputs.beta),
            .output = address(output),
            .final_states = address(final_states),
            .chunk_states = address(chunk_states),
            .qkv_gradient = address(gradients.qkv),
            .log_decay_gradient = address(gradients.log_decay),
            .beta_gradient = address(gradients.beta),
            .initial_state_gradients = address(initial_state_gradients)};
  }
};

}  // namespace burnish::ops
