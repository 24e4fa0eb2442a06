#pragma once

#include "burnish/model/model.h"

namespace burnish {

/// Runs a training micro-batch and two decode steps on made-up tokens, and reads no result. On the `meta`
/// device, whose tensors have no values, it fails if either reads the device, as it would inside a CUDA
/// graph.
void rehearse(const Model& model);

}  // namespace burnish
