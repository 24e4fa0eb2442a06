#pragma once

#include "burnish/sparse/table.h"

namespace burnish::sparse {

/// This rank's rows of a slot, on the host, in the order of their keys as int64: `keys`, `values`
/// [rows, layout.values()], `shows`, `clicks` and `admitted`.
NamedTensors read_rows(Table& table, int64_t slot);

/// Sets the `values` [keys, layout.values()] of those `keys` that this rank owns. Their rows are created if
/// need be, and admitted. Counts and optimizer state stay as they are.
void assign_rows(Table& table, int64_t slot, const Tensor& keys, const Tensor& values);

}  // namespace burnish::sparse
