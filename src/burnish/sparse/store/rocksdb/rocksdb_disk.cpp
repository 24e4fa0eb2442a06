#include <rocksdb/db.h>
#include <rocksdb/file_system.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>
#include <rocksdb/version.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>

#include "burnish/core/error.h"
#include "burnish/sparse/store/disk.h"
#include "burnish/sparse/store/scratch_folder.h"

namespace burnish::sparse {
namespace {

/// A value is the row after its key.
constexpr int key_words = 2;
constexpr size_t rows_at_once = 1024;
constexpr size_t least_rows_in_file = 1 << 14;
constexpr size_t most_readers = 8;  // Of one slot.

/// The slot, then the key, both big-endian so that bytes sort as numbers do.
struct DiskKey {
  std::array<char, 10> bytes{};

  DiskKey() = default;
  DiskKey(int64_t slot, uint64_t key) {
    bytes[0] = static_cast<char>(slot >> 8);
    bytes[1] = static_cast<char>(slot);
    for (int i = 0; i < 8; ++i) bytes[2 + i] = static_cast<char>(key >> (56 - 8 * i));
  }

  rocksdb::Slice slice() const { return {bytes.data(), bytes.size()}; }

  static uint64_t key_in(const rocksdb::Slice& slice) {
    uint64_t key = 0;
    for (int i = 0; i < 8; ++i) key = key << 8 | static_cast<uint8_t>(slice[2 + i]);
    return key;
  }
};

/// RocksDB is quickest with neighbours together. The keys are copied out so that sorting reads no rows.
template <typename Row>
std::vector<std::pair<uint64_t, Row*>> in_key_order(std::span<Row*> rows) {
  std::vector<std::pair<uint64_t, Row*>> keyed(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) keyed[i] = {header_of(rows[i]).key(), rows[i]};
  std::sort(keyed.begin(), keyed.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  return keyed;
}

class SilentLogger : public rocksdb::Logger {
 public:
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
  void Logv(rocksdb::InfoLogLevel /*level*/, const char* /*format*/, va_list /*arguments*/) override {}
};

/// Never waits for data to reach the disk, because the files do not outlive the process. Most of them are
/// merged and deleted before the system writes them back.
class UnsyncedFileSystem : public rocksdb::FileSystemWrapper {
 public:
  UnsyncedFileSystem() : FileSystemWrapper(Default()) {}

  const char* Name() const override { return "UnsyncedFileSystem"; }

  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override {
    rocksdb::IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (status.ok()) *file = std::make_unique<File>(std::move(*file));
    return status;
  }

  /// RocksDB reopens an ingested file only to sync it, and skips that if it is not supported.
  rocksdb::IOStatus ReopenWritableFile(const std::string& /*path*/, const rocksdb::FileOptions& /*options*/,
                                       std::unique_ptr<rocksdb::FSWritableFile>* /*file*/,
                                       rocksdb::IODebugContext* /*debug*/) override {
    return rocksdb::IOStatus::NotSupported();
  }

  rocksdb::IOStatus NewDirectory(const std::string& /*path*/, const rocksdb::IOOptions& /*options*/,
                                 std::unique_ptr<rocksdb::FSDirectory>* directory,
                                 rocksdb::IODebugContext* /*debug*/) override {
    *directory = std::make_unique<Directory>();
    return {};
  }

 private:
  struct File : rocksdb::FSWritableFileOwnerWrapper {
    using FSWritableFileOwnerWrapper::FSWritableFileOwnerWrapper;
    rocksdb::IOStatus Sync(const rocksdb::IOOptions& /*options*/,
                           rocksdb::IODebugContext* /*debug*/) override {
      return {};
    }
  };

  struct Directory : rocksdb::FSDirectory {
    rocksdb::IOStatus Fsync(const rocksdb::IOOptions& /*options*/,
                            rocksdb::IODebugContext* /*debug*/) override {
      return {};
    }
  };
};

rocksdb::Options scratch_options(rocksdb::Env* environment) {
  rocksdb::BlockBasedTableOptions files;
  // The hash tables in RAM are the cache. A block is read for one row, so it is small.
  files.no_block_cache = true;
  files.block_size = 2048;
  files.block_restart_interval = 4;
  files.index_block_restart_interval = 8;
  files.checksum = rocksdb::kXXH3;
  files.filter_policy.reset(rocksdb::NewBloomFilterPolicy(8));

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(files));
  options.env = environment;
  options.create_if_missing = true;
  options.info_log = std::make_shared<SilentLogger>();
  options.compression = rocksdb::kNoCompression;
  options.write_buffer_size = 2 << 20;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  // It rewrites a row a third as often as levels do.
  options.compaction_style = rocksdb::kCompactionStyleUniversal;
  options.compaction_options_universal.max_size_amplification_percent = 100;
  options.compaction_options_universal.size_ratio = 20;
  options.level0_file_num_compaction_trigger = 8;
  // A run in level 0 is one file however large, and the writer of a file holds 8 bytes for each of its keys.
  options.num_levels = 16;
  options.target_file_size_base = 128 << 20;
  options.compaction_readahead_size = 256 << 10;
  options.avoid_flush_during_shutdown = true;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  return options;
}

class RocksDisk : public Disk {
 public:
  RocksDisk(const std::filesystem::path& path, std::span<const Layout> layouts)
      : folder_(path), layouts_(layouts.begin(), layouts.end()) {
#if ROCKSDB_MAJOR >= 10
    check(rocksdb::DB::Open(options_, folder_.path(), &database_));
#else
    rocksdb::DB* opened = nullptr;
    check(rocksdb::DB::Open(options_, folder_.path(), &opened));
    database_.reset(opened);
#endif
  }

  void read(std::span<float*> rows) const override {
    if (is_empty_ || rows.empty()) return;
    const int64_t slot = header_of(rows.front()).slot;
    const auto keyed = in_key_order(rows);
    // A read that misses the system's cache blocks, and an SSD is quick only with many at once.
    const size_t shares = std::clamp<size_t>(keyed.size() / rows_at_once, 1, most_readers);
    std::vector<std::future<void>> readers;
    for (size_t share = 0; share < shares; ++share) {
      const std::span own(keyed.begin() + keyed.size() * share / shares,
                          keyed.begin() + keyed.size() * (share + 1) / shares);
      readers.push_back(std::async(share == 0 ? std::launch::deferred : std::launch::async,
                                   [this, slot, own] { read_in_order(slot, own); }));
    }
    for (std::future<void>& reader : readers) reader.get();
  }

  void write(std::span<const float*> rows) override {
    if (rows.empty()) return;
    is_empty_ = false;
    rows.size() < least_rows_in_file ? write_to_buffer(rows) : write_as_file(rows);
  }

  void scan(int64_t slot, const std::function<void(float*)>& visit) const override {
    if (is_empty_) return;
    rocksdb::ReadOptions options;
    options.readahead_size = 256 << 10;
    const std::unique_ptr<rocksdb::Iterator> cursor(database_->NewIterator(options));
    const DiskKey first(slot, 0);
    const rocksdb::Slice prefix(first.bytes.data(), 2);
    std::vector<float> row(layouts_[slot].size);
    for (cursor->Seek(first.slice()); cursor->Valid() && cursor->key().starts_with(prefix); cursor->Next()) {
      header_of(row.data()) = blank_header(slot, DiskKey::key_in(cursor->key()));
      unpack(cursor->value(), slot, row.data());
      visit(row.data());
    }
    check(cursor->status());
  }

  int64_t memory() const override {
    if (is_empty_) return 0;
    uint64_t readers = 0;
    database_->GetIntProperty(rocksdb::DB::Properties::kEstimateTableReadersMem, &readers);
    // A compaction holds the new files' indices and filters beside the old ones'.
    return static_cast<int64_t>(options_.write_buffer_size * options_.max_write_buffer_number + 2 * readers);
  }

 private:
  /// To a batch or a file.
  template <typename Writer>
  void add_in_order(std::span<const float*> rows, Writer& writer) const {
    for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
      const int64_t slot = header_of(*first).slot;
      end = std::partition_point(first, rows.end(), [&](auto* row) { return header_of(row).slot == slot; });
      const auto keyed = in_key_order(std::span(first, end));
      for (size_t i = 0; i < keyed.size(); ++i) {
        if (i + 8 < keyed.size()) __builtin_prefetch(keyed[i + 8].second);
        const float* row = keyed[i].second;
        const DiskKey key(slot, keyed[i].first);
        const rocksdb::Slice value(reinterpret_cast<const char*>(row + key_words),
                                   (layouts_[slot].stored_words(header_of(row)) - key_words) * sizeof(float));
        check(header_of(row).is(RowHeader::deleted) ? writer.Delete(key.slice())
                                                    : writer.Put(key.slice(), value));
      }
    }
  }

  void write_to_buffer(std::span<const float*> rows) {
    rocksdb::WriteBatch batch;
    add_in_order(rows, batch);
    rocksdb::WriteOptions options;
    options.disableWAL = true;
    options.memtable_insert_hint_per_batch = true;
    check(database_->Write(options, &batch));
  }

  /// Rows that come sorted need not pass through RocksDB's buffer, which would sort and copy them again.
  void write_as_file(std::span<const float*> rows) {
    const std::string path = folder_.path() / "arriving";
    rocksdb::SstFileWriter file({}, options_, nullptr, /*invalidate_page_cache=*/false);
    check(file.Open(path));
    add_in_order(rows, file);
    check(file.Finish());
    rocksdb::IngestExternalFileOptions options;
    options.move_files = true;
    options.write_global_seqno = false;
    check(database_->IngestExternalFile({path}, options));
  }

  void read_in_order(int64_t slot, std::span<const std::pair<uint64_t, float*>> keyed) const {
    constexpr size_t batch = 32;  // RocksDB's own.
    std::array<DiskKey, batch> keys;
    std::array<rocksdb::Slice, batch> slices;
    std::array<rocksdb::PinnableSlice, batch> values;
    std::array<rocksdb::Status, batch> statuses;
    for (size_t first = 0; first < keyed.size(); first += batch) {
      const size_t count = std::min(batch, keyed.size() - first);
      for (size_t i = 0; i < count; ++i) slices[i] = (keys[i] = {slot, keyed[first + i].first}).slice();
      database_->MultiGet({}, database_->DefaultColumnFamily(), count, slices.data(), values.data(),
                          statuses.data(), /*sorted_input=*/true);
      for (size_t i = 0; i < count; ++i) {
        if (statuses[i].IsNotFound()) continue;
        check(statuses[i]);
        unpack(values[i], slot, keyed[first + i].second);
        values[i].Reset();
      }
    }
  }

  void check(const rocksdb::Status& status) const {
    if (status.ok()) return;
    fail("The rows in {} cannot be written or read ({}). Checkpoints are whole: make room there, and resume.",
         folder_.path().parent_path().string(), status.ToString());
  }

  void unpack(const rocksdb::Slice& value, int64_t slot, float* row) const {
    const size_t most = (layouts_[slot].size - key_words) * sizeof(float);
    if (value.size() > most) check(rocksdb::Status::Corruption("a row is too long"));
    std::memcpy(row + key_words, value.data(), value.size());
  }

  ScratchFolder folder_;
  std::unique_ptr<rocksdb::Env> environment_ =
      rocksdb::NewCompositeEnv(std::make_shared<UnsyncedFileSystem>());
  rocksdb::Options options_ = scratch_options(environment_.get());
  std::vector<Layout> layouts_;
  std::unique_ptr<rocksdb::DB> database_;
  bool is_empty_ = true;
};

}  // namespace

bool has_disk_tier() {
  return true;
}

std::unique_ptr<Disk> open_disk(const std::filesystem::path& path, std::span<const Layout> layouts) {
  return std::make_unique<RocksDisk>(path, layouts);
}

}  // namespace burnish::sparse
