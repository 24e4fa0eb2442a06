#pragma once

#include "burnish/program/program.h"

namespace burnish {

struct ShardingPolicy {
  bool has_tied_head = false;
  bool gathers = false;          ///< False if the weights are not sharded or offloaded.
  bool keeps_weights = false;    ///< Keep gathered weights from their first use to their last.
  bool keeps_gradients = false;  ///< Keep unsharded gradients likewise, and reduce each once.
};

/// Adds gathers, releases and reductions to a program of one-block actions. Each block is prefetched while
/// the previous one computes. A tied embedding stays gathered, because the head also uses it.
///
/// The order of the collectives depends only on the order in which blocks are visited, so replicas that
/// recompute different layers agree on it.
Program with_sharding(const Program& program, const ShardingPolicy& policy);

}  // namespace burnish
