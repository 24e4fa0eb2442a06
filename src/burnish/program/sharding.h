#pragma once

#include "burnish/program/program.h"

namespace burnish {

struct ShardingRule {
  bool has_tied_head = false;
  bool gathers = false;          ///< Otherwise the weights are always whole.
  bool keeps_weights = false;    ///< From their first use to their last.
  bool keeps_gradients = false;  ///< Likewise, so that each is reduced once.
};

/// Adds the gathers, releases and reductions that a program of one-block actions needs. A block is gathered
/// while the one before it computes. A tied embedding, which both ends use, is always kept.
///
/// Their order depends only on the order in which blocks are visited, so replicas that recompute different
/// layers agree on it.
Program with_sharding(const Program& program, const ShardingRule& rule);

}  // namespace burnish
