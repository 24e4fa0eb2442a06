#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "burnish/sparse/row.h"

namespace burnish::sparse {

/// The disk tier, which holds the rows that do not fit in RAM. Its files are temporary, because a checkpoint
/// has its own copy of every row.
class Disk {
 public:
  virtual ~Disk() = default;

  /// Fills in those `rows` that are on disk. They belong to one slot and arrive with only their keys set.
  /// This is thread-safe.
  virtual void read(std::span<float*> rows) const = 0;

  /// Writes unique rows, sorted by slot. A row that is flagged as deleted is removed.
  virtual void write(std::span<const float*> rows) = 0;

  /// Calls `visit` with a copy of each row of a slot, from a snapshot taken at the start of the call.
  virtual void scan(int64_t slot, const std::function<void(float* row)>& visit) const = 0;

  /// The bytes of RAM used for buffers, indices and filters.
  virtual int64_t memory() const = 0;
};

/// Whether this build has RocksDB.
bool has_disk_tier();

/// Opens a disk tier in a new folder under `path`. The folder is removed when the tier is destroyed.
std::unique_ptr<Disk> open_disk(const std::filesystem::path& path, std::span<const Layout> layouts);

}  // namespace burnish::sparse
