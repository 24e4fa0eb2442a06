// The emulation of a thread block must expose a kernel's synchronisation bugs.

#include "cuda/host/block.h"

#include <gtest/gtest.h>

#include <stdexcept>

namespace burnish::on_host {
namespace {

TEST(HostBlock, RefusesABarrierOrShuffleThatSomeThreadsMiss) {
  const auto half_wait = [] {
    if (thread_index() < 32) wait_for_block(1);
  };
  const auto odd_lanes_exchange = [] {
    if (thread_index() % 2 == 1) exchange_in_warp(1, {});
  };
  EXPECT_THROW(run_block(64, half_wait), std::logic_error);
  EXPECT_THROW(run_block(64, odd_lanes_exchange), std::logic_error);
}

TEST(HostBlock, GivesStaleValuesWithoutABarrier) {
  for (const bool has_barrier : {false, true}) {
    int stale_reads = 0;
    for (int block = 0; block < 2; ++block) {
      bool is_written = false;
      run_block(64, [&] {
        if (thread_index() == 0) is_written = true;
        if (has_barrier) wait_for_block(1);
        stale_reads += is_written ? 0 : 1;
      });
    }
    EXPECT_EQ(stale_reads, has_barrier ? 0 : 63);
  }
}

}  // namespace
}  // namespace burnish::on_host
