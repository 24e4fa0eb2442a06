#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// A decoder layer: a mixer and then a feed-forward. Each is a block that adds to the residual stream.
std::unique_ptr<Block> make_block(const LayerSpec& spec, BlockBuilder& builder);

}  // namespace burnish
