#pragma once

namespace burnish::ops {

/// Ends the calling thread's OpenMP workers, which start again when it next needs them. Call it before
/// another thread computes: with more workers than cores, OpenMP stops spinning, and each operator waits to
/// wake them.
void release_worker_threads();

}  // namespace burnish::ops
