#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// A feed-forward of experts: a norm, the router, the experts that each token picks and any shared expert.
std::unique_ptr<Block> make_block(const ExpertsSpec& spec, BlockBuilder& builder);

}  // namespace burnish
