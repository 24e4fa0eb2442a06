#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "burnish/sparse/row.h"

namespace burnish::sparse {

/// The rows that RAM has no room for. It is scratch: a checkpoint holds its own copy of them.
class Disk {
 public:
  virtual ~Disk() = default;

  /// `rows` are of one slot, and have only their keys. Fills those that it holds. Threads may share it.
  virtual void read(std::span<float*> rows) const = 0;

  /// Distinct rows, slot after slot in order. One that is marked as deleted is removed.
  virtual void write(std::span<const float*> rows) = 0;

  /// Shows a copy of each row of a slot, as it was when the call began.
  virtual void scan(int64_t slot, const std::function<void(float* row)>& visit) const = 0;

  /// The RAM that it takes, for buffers, indices and filters.
  virtual int64_t memory() const = 0;
};

/// Whether this build has RocksDB.
bool has_disk_tier();

/// Makes a folder of its own in `path`, and removes it at the end.
std::unique_ptr<Disk> open_disk(const std::filesystem::path& path, std::span<const Layout> layouts);

}  // namespace burnish::sparse
