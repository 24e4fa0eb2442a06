#pragma once

#include "streams.h"

namespace stand_in {

/// Queues a library's kernel, which is counted and computes nothing: values.py supplies its results.
cudaError_t launch_library_kernel(cudaStream_t stream, const char* name);

/// Whether the sampler has been launched, eagerly or in a graph, since the last call.
bool take_has_sampled();

}  // namespace stand_in
