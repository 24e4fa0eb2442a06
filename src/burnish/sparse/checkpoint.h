#pragma once

// Checkpoints and exports of a table. Each is a folder with one file of rows from each rank, and any number
// of ranks can load it.

#include "burnish/core/checkpoint.h"
#include "burnish/sparse/table.h"

namespace burnish::sparse {

inline constexpr int64_t table_version = 1;

/// Where a table is saved, and what rank 0 saves beside it.
struct Destination {
  std::filesystem::path folder;
  std::vector<std::filesystem::path> obsolete;  ///< Older folders, removed after the save succeeds.
  std::vector<PendingFile> files;
  Json values = Json::object();
};

/// Saves every row with its optimizer state. If saving fails, the folder is left as it was.
void save_table(Table& table, const Destination& destination);

/// Replaces the table's rows with a checkpoint or an export, or applies a delta on top of its parent. Returns
/// the other tensors and values that were saved in the folder.
StateDict load_table(Table& table, const std::filesystem::path& folder);

/// Serialises this rank's shard in memory, for `state_dict`. Returns the table's description and the bytes of
/// its rows.
std::pair<Json, std::string> dump_table(Table& table);
void restore_table(Table& table, const Json& description, const std::string& rows);

/// Writes rows for serving, without optimizer state, and returns how many it wrote. A row is eligible if its
/// score has reached `base_threshold` and it was seen within `export_unseen_days`. `kind` is one of:
///
///   base    all eligible rows;
///   delta   eligible rows that are new, or have changed and gained `delta_threshold` since the last export,
///           and a deletion for each exported row that is no longer eligible;
///   cache   eligible rows that are in the most shown `cache_rate` fraction of the table.
int64_t export_table(Table& table, std::string_view kind, const Destination& destination);

}  // namespace burnish::sparse
