#pragma once

#include <vector>

#include "burnish/core/tensor.h"

namespace burnish::ops {

/// destination[rows[i]] += source[i], in an order that is the same on every run. `rows` is int64 and may
/// repeat.
void add_rows(const Tensor& destination, const Tensor& rows, const Tensor& source);

/// destination[s][rows[i]] = sources[s][i], for destination [sources, capacity, width].
void store_rows(const Tensor& destination, const Tensor& rows, const std::vector<Tensor>& sources);

}  // namespace burnish::ops
