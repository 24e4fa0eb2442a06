#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// A dense feed-forward: a norm, the input projection, the activation and the output projection.
std::unique_ptr<Block> make_block(const MlpSpec& spec, BlockBuilder& builder);

}  // namespace burnish
