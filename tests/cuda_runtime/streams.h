#pragma once

// A stream's work runs only when the host, another stream or another rank has to wait for it, and then as
// late as its events allow. So work that lacks a wait reads memory before it is written, or overwrites it
// before it is read.

#include <functional>

#include "state.h"

namespace stand_in {

/// Returns false if it has to be tried again later, because it needs another rank.
using Work = std::function<bool()>;

/// The first `length` pieces of work that a stream was given.
struct Position {
  cudaStream_t stream = nullptr;
  int64_t length = 0;
};

/// Queues the work, or adds it to the graph that is being captured. Either `kernel` or `work` may be null.
cudaError_t enqueue(cudaStream_t stream, const char* kernel, Work work);

Position end_of(cudaStream_t stream);

/// Runs work up to the position, and returns whether it got there.
bool try_to_reach(Position position);

/// Blocks the host until the stream has reached the position.
cudaError_t synchronize(Position position);
cudaError_t synchronize_device();

/// Whether this thread is capturing a graph in a mode that forbids calls such as cudaMalloc.
bool forbids_unsafe_calls();
bool is_capturing();

/// Polls until another rank has done its part. It ends the process if that seems to be a deadlock.
void wait_until(const std::function<bool()>& is_done);

}  // namespace stand_in
