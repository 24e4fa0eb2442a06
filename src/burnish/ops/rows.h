#pragma once

#include <vector>

#include "burnish/core/tensor.h"

namespace burnish::ops {

/// Computes destination[rows[i]] += source[i] deterministically. `rows` is int64 and may contain duplicates.
void add_rows(const Tensor& destination, const Tensor& rows, const Tensor& source);

/// destination[s][rows[i]] = sources[s][i], for destination [sources, capacity, width].
void store_rows(const Tensor& destination, const Tensor& rows, const std::vector<Tensor>& sources);

}  // namespace burnish::ops
