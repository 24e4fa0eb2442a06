#pragma once

// A table as a checkpoint folder, which has a file of rows from each rank. Any number of ranks can load it.

#include "burnish/core/checkpoint.h"
#include "burnish/sparse/table.h"

namespace burnish::sparse {

inline constexpr int64_t table_version = 1;

/// Where a table is saved, and what rank 0 saves beside it.
struct Destination {
  std::filesystem::path folder;
  std::vector<std::filesystem::path> obsolete;  ///< Removed once it is safe.
  std::vector<PendingFile> files;
  Json values = Json::object();
};

/// Every row, with its optimizer state. A failure leaves the folder as it was.
void save_table(Table& table, const Destination& destination);

/// Loads a checkpoint or an export in place of the table's rows, or applies a delta to those of its parent.
/// Gives what was saved beside the table.
Archived load_table(Table& table, const std::filesystem::path& folder);

/// This rank's share of a checkpoint, in memory: the description of the table, and its file of rows.
std::pair<Json, std::string> dump_table(Table& table);
void restore_table(Table& table, const Json& description, const std::string& rows);

/// For exports. `description` says what kind it is, and `write` gives this rank's rows.
void write_table_folder(Table& table, const Destination& destination, const Json& description,
                        const std::function<void(std::ostream&)>& write);

/// The layouts of an export's rows, which have no optimizer state.
std::vector<Layout> export_layouts(TableOptions options);

}  // namespace burnish::sparse
