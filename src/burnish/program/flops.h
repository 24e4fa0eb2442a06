#pragma once

#include "burnish/program/executor.h"

namespace burnish {

/// The arithmetic in the program's matrix products, attention's aside.
double count_flops(const Program& program, std::span<const Pass> passes);

}  // namespace burnish
