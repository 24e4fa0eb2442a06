#pragma once

#include "burnish/sparse/saving.h"

namespace burnish::sparse {

/// Writes rows for serving, without optimizer state, and gives their number. Only a row whose score has
/// reached `base_threshold`, and that was seen within `export_unseen_days`, is worth exporting. The `kind` is
/// one of:
///
///   base    all such rows;
///   delta   those that are new or have gained `delta_threshold` since, and deletions of the rest;
///   cache   those that are among the `cache_rate` most shown of the table.
int64_t export_table(Table& table, std::string_view kind, const Destination& destination);

}  // namespace burnish::sparse
