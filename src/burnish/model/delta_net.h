#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// A mixer: a norm, the input projection, a causal convolution, the gated delta rule, a gated norm of each
/// head and the output projection.
std::unique_ptr<Block> make_block(const DeltaNetSpec& spec, BlockBuilder& builder);

}  // namespace burnish
