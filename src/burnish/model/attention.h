#pragma once

#include "burnish/model/builder.h"

namespace burnish {

/// A mixer: a norm, the QKV projection, optional query and key norms, RoPE, attention, an optional gate and
/// the output projection.
std::unique_ptr<Block> make_block(const AttentionSpec& spec, BlockBuilder& builder);

}  // namespace burnish
