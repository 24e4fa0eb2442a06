#include "burnish/sparse/store/store.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "burnish/core/error.h"

namespace burnish::sparse {
namespace {

/// The eviction policy of Paddle's cache table: a row stays in RAM if it is frequently shown or recently
/// used. The two thresholds are estimated from a sample of the rows, so that about `kept_fraction` of them
/// stay and at least one is evicted.
class EvictionPolicy {
 public:
  EvictionPolicy(const std::deque<HashTable>& hash_tables, double kept_fraction);

  bool keeps(const RowHeader& row) const {
    return recency(row) > recency_threshold_ || frequency(row) > frequency_threshold_;
  }

 private:
  using Frequency = std::pair<float, uint64_t>;

  /// The key's hash breaks ties between rows last used in the same step.
  static uint64_t recency(const RowHeader& row) {
    return static_cast<uint64_t>(row.last_step) << 32 | derive_key(~uint64_t{row.slot}, row.key()) >> 32;
  }
  static Frequency frequency(const RowHeader& row) { return {row.show, recency(row)}; }

  uint64_t recency_threshold_ = UINT64_MAX;
  Frequency frequency_threshold_;
};

constexpr int64_t sample_size = 8192;
/// The fraction of the kept rows that are chosen by recency, since a new row has had no time to collect
/// shows.
constexpr double recent_fraction = 0.125;

std::vector<RowHeader> sample_of(const std::deque<HashTable>& hash_tables) {
  int64_t rows = 0;
  for (const HashTable& hash_table : hash_tables) rows += hash_table.size();
  const int64_t stride = rows / sample_size + 1;
  std::vector<RowHeader> sample;
  int64_t number = 0;
  for (const HashTable& hash_table : hash_tables) {
    for (; number < hash_table.size(); number += stride) sample.push_back(header_of(hash_table.row(number)));
    number -= hash_table.size();
  }
  return sample;
}

EvictionPolicy::EvictionPolicy(const std::deque<HashTable>& hash_tables, double kept_fraction)
    : frequency_threshold_(INFINITY, UINT64_MAX) {
  std::vector<RowHeader> sample = sample_of(hash_tables);
  const auto kept_rows = static_cast<int64_t>(kept_fraction * static_cast<double>(sample.size()));
  if (kept_rows == 0) return;
  const auto last_recent =
      sample.begin() + static_cast<int64_t>(recent_fraction * static_cast<double>(kept_rows));
  std::nth_element(sample.begin(), last_recent, sample.end(),
                   [](const RowHeader& a, const RowHeader& b) { return recency(a) > recency(b); });
  recency_threshold_ = recency(*last_recent);
  std::nth_element(last_recent, sample.begin() + kept_rows, sample.end(),
                   [](const RowHeader& a, const RowHeader& b) { return frequency(a) > frequency(b); });
  frequency_threshold_ = frequency(sample[kept_rows]);
}

/// The fraction of the budget that stays in use after an eviction. Evicting reads every row in RAM, so it
/// frees enough room for many passes.
constexpr double fraction_after_eviction = 0.8;
// With a smaller budget, evictions are too frequent to call malloc_trim after each.
constexpr int64_t min_budget_for_malloc_trim = 16 << 20;
constexpr size_t max_pending_words = 1 << 18;
constexpr int64_t prefetch_distance = 24;  // In rows.

/// Returns the indices below `count` for which `is_chosen` is true.
template <typename Test>
std::vector<int64_t> indices_where(int64_t count, Test is_chosen) {
  std::vector<int64_t> indices(count);
  int64_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    indices[size] = i;
    size += is_chosen(i) ? 1 : 0;
  }
  indices.resize(size);
  return indices;
}

/// Calls `work` for each index, and calls `prefetch` for it `prefetch_distance` iterations earlier.
template <typename Prefetch, typename Work>
[[gnu::flatten]] void for_each_prefetched(const std::vector<int64_t>& indices, Prefetch prefetch, Work work) {
  for (int64_t at = -prefetch_distance; at < std::ssize(indices); ++at) {
    if (at + prefetch_distance < std::ssize(indices)) prefetch(indices[at + prefetch_distance]);
    if (at >= 0) work(indices[at]);
  }
}

}  // namespace

Store::Store(std::vector<Layout> layouts, int64_t budget,
             const std::optional<std::filesystem::path>& disk_path)
    : layouts_(std::move(layouts)), budget_(budget) {
  for (const Layout& layout : layouts_) hash_tables_.emplace_back(layout);
  if (disk_path) disk_ = open_disk(*disk_path, layouts_);
}

void Store::fetch(int64_t slot, std::span<const uint64_t> keys, const bool* skipped,
                  const OptimizerArgs* args, float* rows, HashTable::Hint* hints) {
  const Layout layout = layouts_[slot];
  const HashTable& hash_table = hash_tables_[slot];
  std::vector<HashTable::Hint> own_hints(hints == nullptr ? keys.size() : 0);
  if (hints == nullptr) hints = own_hints.data();
  const auto requested =
      indices_where(std::ssize(keys), [&](int64_t i) { return skipped == nullptr || !skipped[i]; });
  for_each_prefetched(
      requested, [&](int64_t i) { hash_table.prefetch_index(keys[i]); },
      [&](int64_t i) { hints[i] = hash_table.probe(keys[i]); });
  std::vector<float*> missing;
  for_each_prefetched(
      requested, [&](int64_t i) { hash_table.prefetch_row(hints[i]); },
      [&](int64_t i) {
        float* row = rows + i * layout.size;
        const float* found = hash_table.row_at_hint(hints[i], keys[i]);
        if (found == nullptr && hints[i] != 0) found = hash_table.find(keys[i]);
        int filled = header_words;
        if (found != nullptr) {
          filled = layout.stored_words(header_of(found));
          std::memcpy(row, found, filled * sizeof(float));
        } else {
          header_of(row) = blank_header(slot, keys[i]);
          missing.push_back(row);
        }
        std::fill(row + filled, row + layout.size, 0.0F);
      });
  if (disk_) disk_->read(missing);

  int64_t on_disk = 0;
  for (float* row : missing) {
    RowHeader& header = header_of(row);
    if (header.is(RowHeader::stored)) {
      ++on_disk;
    } else if (args != nullptr && args->admission_threshold <= 0) {
      header.flags |= RowHeader::admitted;
      initialise_vector(SingleThread(), *args, header, row + layout.vector_at, layout.width());
    }
  }
  requested_ += std::ssize(requested);
  found_in_ram_ += std::ssize(requested) - std::ssize(missing);
  found_on_disk_ += on_disk;
}

void Store::put(int64_t slot, std::span<float> rows, const bool* skipped, const HashTable::Hint* hints) {
  const Layout layout = layouts_[slot];
  HashTable& hash_table = hash_tables_[slot];
  const auto row_of = [&](int64_t i) { return &rows[i * layout.size]; };
  const auto hint_of = [&](int64_t i) { return hints != nullptr ? hints[i] : 0; };
  const auto given = indices_where(std::ssize(rows) / layout.size,
                                   [&](int64_t i) { return skipped == nullptr || !skipped[i]; });
  std::vector<int64_t> unplaced;
  int64_t added = 0;
  for_each_prefetched(
      given, [&](int64_t i) { hash_table.prefetch_row(hint_of(i)); },
      [&](int64_t i) {
        RowHeader& header = header_of(row_of(i));
        if (!header.is(RowHeader::changed)) return;
        added += header.is(RowHeader::stored) ? 0 : 1;
        header.flags = (header.flags | RowHeader::stored) & ~RowHeader::changed;
        float* const found = hash_table.row_at_hint(hint_of(i), header.key());
        if (found == nullptr || header_of(found).is(RowHeader::admitted) != header.is(RowHeader::admitted))
          return unplaced.push_back(i);
        std::memcpy(found, row_of(i), layout.stored_words(header) * sizeof(float));
      });
  for_each_prefetched(
      unplaced, [&](int64_t i) { hash_table.prefetch_index(header_of(row_of(i)).key()); },
      [&](int64_t i) { hash_table.put(row_of(i)); });
  rows_ += added;
}

void Store::trim(int64_t spare) {
  const int64_t min_room = budget_ / 5 * 2;
  for (int64_t bytes = stats().bytes_in_ram; bytes > min_room; bytes = stats().bytes_in_ram) {
    const int64_t room = std::max(budget_ - (disk_ ? disk_->memory() + spare : 0), min_room);
    if (bytes <= room) return;
    require(
        disk_ != nullptr,
        "The table's rows take {} bytes, and host_memory is {}. Raise it, or give a disk_path for the rest.",
        bytes, budget_);
    evict(fraction_after_eviction * static_cast<double>(room) / static_cast<double>(bytes));
  }
}

void Store::evict(double kept_fraction) {
  const EvictionPolicy policy(hash_tables_, kept_fraction);
  std::vector<const float*> evicted;
  for (const HashTable& hash_table : hash_tables_) {
    for (int64_t number = 0; number < hash_table.size(); ++number) {
      if (!policy.keeps(header_of(hash_table.row(number)))) evicted.push_back(hash_table.row(number));
    }
  }
  disk_->write(evicted);
  for (HashTable& hash_table : hash_tables_)
    hash_table.filter([&](float* row) { return policy.keeps(header_of(row)); });
#ifdef __GLIBC__
  // Memory that RocksDB has freed would otherwise stay resident, outside any budget.
  if (budget_ >= min_budget_for_malloc_trim) malloc_trim(0);
#endif
}

void Store::visit(const std::function<RowChange(float*)>& visitor) {
  for (int64_t slot = 0; slot < std::ssize(hash_tables_); ++slot) visit(slot, visitor);
}

void Store::visit(int64_t slot, const std::function<RowChange(float*)>& visitor) {
  // Visit the disk first, while the hash table still shows which of the disk's rows are stale.
  if (disk_) visit_disk(slot, visitor);
  HashTable& hash_table = hash_tables_[slot];
  std::vector<const float*> deleted;
  for (int64_t number = 0; number < hash_table.size(); ++number) {
    float* row = hash_table.row(number);
    if (visitor(row) != RowChange::deleted) continue;
    header_of(row).flags |= RowHeader::deleted;
    deleted.push_back(row);
  }
  if (deleted.empty()) return;
  if (disk_ && disk_->memory() > 0) disk_->write(deleted);
  rows_ -= std::ssize(deleted);
  hash_table.filter([](float* row) { return !header_of(row).is(RowHeader::deleted); });
}

void Store::visit_disk(int64_t slot, const std::function<RowChange(float*)>& visitor) {
  const int64_t size = layouts_[slot].size;
  std::vector<float> pending;
  const auto write_pending = [&] {
    std::vector<const float*> rows;
    for (size_t at = 0; at < pending.size(); at += size) rows.push_back(&pending[at]);
    disk_->write(rows);
    pending.clear();
  };
  disk_->scan(slot, [&](float* row) {
    if (hash_tables_[slot].find(header_of(row).key()) != nullptr) return;
    const RowChange result = visitor(row);
    if (result == RowChange::unchanged) return;
    if (result == RowChange::deleted) {
      header_of(row).flags |= RowHeader::deleted;
      --rows_;
    }
    pending.insert(pending.end(), row, row + size);
    if (pending.size() >= max_pending_words) write_pending();
  });
  write_pending();
}

Store::Stats Store::stats() const {
  Stats stats{rows_, 0, 0, requested_, found_in_ram_, found_on_disk_};
  for (const HashTable& hash_table : hash_tables_) {
    stats.in_ram += hash_table.size();
    stats.bytes_in_ram += hash_table.bytes();
  }
  return stats;
}

}  // namespace burnish::sparse
