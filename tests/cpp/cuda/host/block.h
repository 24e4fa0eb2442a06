#pragma once

// Runs a CUDA block on the host, with a fiber for each thread.
//
// A warp runs until it reaches a barrier before the next one starts, and successive blocks take their threads
// in opposite orders, so a missing barrier gives wrong values. It is an error if only some threads reach a
// barrier.

#include <array>
#include <cstdint>
#include <functional>

namespace burnish::on_host {

/// Calls `thread` once for each of the block's threads, which are a multiple of 32 and at most 1024.
void run_block(int threads, const std::function<void()>& thread);

// Those threads call the functions below. `site` identifies a barrier or a shuffle in the source.

unsigned thread_index();

/// Differs for every block that has run.
uint64_t block_serial();

void wait_for_block(int site);

/// The values that a lane exchanges with the rest of its warp.
using Offer = std::array<uint32_t, 6>;

/// Waits for the whole warp. The result is valid until the lane's next call.
const std::array<Offer, 32>& exchange_in_warp(int site, const Offer& offer);

}  // namespace burnish::on_host
