// The implementation of disk.h for builds without RocksDB.

#include "burnish/core/error.h"
#include "burnish/sparse/store/disk.h"

namespace burnish::sparse {

bool has_disk_tier() {
  return false;
}

std::unique_ptr<Disk> open_disk(const std::filesystem::path& /*path*/, std::span<const Layout> /*layouts*/) {
  fail(
      "disk_path needs RocksDB, and Burnish was built without it. Install it, and build again:\n"
      "  sudo apt-get install librocksdb-dev && make build");
}

}  // namespace burnish::sparse
