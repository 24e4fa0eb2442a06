#pragma once

#include <functional>

#include "burnish/ops/backend.h"

namespace burnish::ops {

/// Wraps `work` in a CUDA graph. The first call of the result runs `work` as a warm-up, the second captures
/// it, and later calls replay the graph. So `work` must not synchronise with the host, and its input and
/// output tensors must outlive the returned function. On other devices the result is `work` itself.
std::function<void()> make_graphed_callable(c10::Device device, std::function<void()> work);

}  // namespace burnish::ops
