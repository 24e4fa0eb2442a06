// Tests the store in a build without RocksDB.

#include "burnish/sparse/store/store.h"

#include "engine/refusal.h"

namespace burnish::sparse {
namespace {

const Layout layout(Optimizer::sgd, /*has_first_order=*/false, 4);

TEST(WithoutRocksDb, DiskPathIsRefusedWithInstallInstructions) {
  EXPECT_FALSE(has_disk_tier());
  EXPECT_TRUE(
      refuses([] { Store({layout}, 1000, "rows"); }, {"disk_path", "apt-get install librocksdb-dev"}));
}

TEST(WithoutRocksDb, RowsAreKeptInRam) {
  Store store({layout}, INT64_MAX, {});
  std::vector<float> row(layout.size, 0.5F);
  header_of(row.data()) = blank_header(0, UINT64_MAX);
  header_of(row.data()).flags = RowHeader::admitted | RowHeader::changed;
  store.put(0, row, nullptr);
  store.trim();
  std::vector<float> found(layout.size);
  store.fetch(0, std::array{UINT64_MAX}, nullptr, nullptr, found.data());
  EXPECT_EQ(found.back(), 0.5F);
}

}  // namespace
}  // namespace burnish::sparse
