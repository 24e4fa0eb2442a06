#pragma once

#include <functional>

#include "burnish/ops/backend.h"

namespace burnish::ops {

/// A function that does what `work` does, once a call. On CUDA the first call runs it, the second captures it
/// as a graph, and later ones replay that. So `work` must not read the device from the host, and must take
/// its inputs from, and leave its results in, tensors that outlive the returned function.
std::function<void()> replayable(c10::Device device, std::function<void()> work);

}  // namespace burnish::ops
