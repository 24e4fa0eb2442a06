#pragma once

// Runs a CUDA block on the host, with a fiber for each thread.
//
// A warp runs until it reaches a barrier before the next one starts, and successive blocks take their threads
// in opposite orders, so a missing barrier gives wrong values. Threads that should meet and do not are an
// error.

#include <array>
#include <cstdint>
#include <functional>

namespace burnish::on_host {

/// Calls `thread` once for each of the block's threads, which are a multiple of 32 and at most 1024.
void run_block(int threads, const std::function<void()>& thread);

// The rest is for those threads. `site` tells one meeting place in the source from another.

unsigned thread_index();

/// Differs for every block that has run.
uint64_t block_serial();

void wait_for_block(int site);

/// What a lane shows the rest of its warp.
using Offer = std::array<uint32_t, 6>;

/// Waits for the whole warp. The result holds until the lane's next call.
const std::array<Offer, 32>& exchange_in_warp(int site, const Offer& offer);

}  // namespace burnish::on_host
