#include "burnish/sparse/store/store.h"

#include <algorithm>
#include <cstring>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "burnish/core/error.h"
#include "burnish/sparse/store/keep_rule.h"

namespace burnish::sparse {
namespace {

/// Of the room, after a spill. Spilling reads every row in RAM, so it makes room for many passes.
constexpr double share_after_spill = 0.8;
constexpr int64_t least_trimmed_budget = 16 << 20;  // A smaller one spills too often.
constexpr size_t most_waiting_words = 1 << 18;
constexpr int64_t lead = 24;  // How many rows ahead memory is asked for.

/// The numbers below `count` that are chosen.
template <typename Test>
std::vector<int64_t> chosen(int64_t count, Test is_chosen) {
  std::vector<int64_t> numbers(count);
  int64_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    numbers[size] = i;
    size += is_chosen(i) ? 1 : 0;
  }
  numbers.resize(size);
  return numbers;
}

/// Calls `work` for each of the numbers, and `prefetch` some time before.
template <typename Prefetch, typename Work>
[[gnu::flatten]] void sweep(const std::vector<int64_t>& numbers, Prefetch prefetch, Work work) {
  for (int64_t at = -lead; at < std::ssize(numbers); ++at) {
    if (at + lead < std::ssize(numbers)) prefetch(numbers[at + lead]);
    if (at >= 0) work(numbers[at]);
  }
}

}  // namespace

Store::Store(std::vector<Layout> layouts, int64_t budget,
             const std::optional<std::filesystem::path>& disk_path)
    : layouts_(std::move(layouts)), budget_(budget) {
  for (const Layout& layout : layouts_) shelves_.emplace_back(layout);
  if (disk_path) disk_ = open_disk(*disk_path, layouts_);
}

void Store::fetch(int64_t slot, std::span<const uint64_t> keys, const bool* skipped, const Rule* rule,
                  float* rows, Shelf::Hint* hints) {
  const Layout layout = layouts_[slot];
  const Shelf& shelf = shelves_[slot];
  std::vector<Shelf::Hint> own_hints(hints == nullptr ? keys.size() : 0);
  if (hints == nullptr) hints = own_hints.data();
  const auto asked = chosen(std::ssize(keys), [&](int64_t i) { return skipped == nullptr || !skipped[i]; });
  sweep(
      asked, [&](int64_t i) { shelf.prefetch_index(keys[i]); },
      [&](int64_t i) { hints[i] = shelf.guess(keys[i]); });
  std::vector<float*> missing;
  sweep(
      asked, [&](int64_t i) { shelf.prefetch_row(hints[i]); },
      [&](int64_t i) {
        float* row = rows + i * layout.size;
        const float* found = shelf.follow(hints[i], keys[i]);
        if (found == nullptr && hints[i] != 0) found = shelf.find(keys[i]);
        int filled = header_words;
        if (found != nullptr) {
          filled = layout.kept(header_of(found));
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
    } else if (rule != nullptr && rule->admission_threshold <= 0) {
      header.flags |= RowHeader::admitted;
      start_vector(Alone(), *rule, header, row + layout.vector_at, layout.width());
    }
  }
  asked_ += std::ssize(asked);
  found_in_ram_ += std::ssize(asked) - std::ssize(missing);
  found_on_disk_ += on_disk;
}

void Store::put(int64_t slot, std::span<float> rows, const bool* skipped, const Shelf::Hint* hints) {
  const Layout layout = layouts_[slot];
  Shelf& shelf = shelves_[slot];
  const auto row_of = [&](int64_t i) { return &rows[i * layout.size]; };
  const auto hint_of = [&](int64_t i) { return hints != nullptr ? hints[i] : 0; };
  const auto given =
      chosen(std::ssize(rows) / layout.size, [&](int64_t i) { return skipped == nullptr || !skipped[i]; });
  std::vector<int64_t> unplaced;
  int64_t added = 0;
  sweep(
      given, [&](int64_t i) { shelf.prefetch_row(hint_of(i)); },
      [&](int64_t i) {
        RowHeader& header = header_of(row_of(i));
        if (!header.is(RowHeader::changed)) return;
        added += header.is(RowHeader::stored) ? 0 : 1;
        header.flags = (header.flags | RowHeader::stored) & ~RowHeader::changed;
        float* const found = shelf.follow(hint_of(i), header.key());
        if (found == nullptr || header_of(found).is(RowHeader::admitted) != header.is(RowHeader::admitted))
          return unplaced.push_back(i);
        std::memcpy(found, row_of(i), layout.kept(header) * sizeof(float));
      });
  sweep(
      unplaced, [&](int64_t i) { shelf.prefetch_index(header_of(row_of(i)).key()); },
      [&](int64_t i) { shelf.put(row_of(i)); });
  rows_ += added;
}

void Store::trim(int64_t spare) {
  const int64_t least_room = budget_ / 5 * 2;
  for (int64_t bytes = tally().bytes_in_ram; bytes > least_room; bytes = tally().bytes_in_ram) {
    const int64_t room = std::max(budget_ - (disk_ ? disk_->memory() + spare : 0), least_room);
    if (bytes <= room) return;
    require(
        disk_ != nullptr,
        "The table's rows take {} bytes, and host_memory is {}. Raise it, or give a disk_path for the rest.",
        bytes, budget_);
    spill(share_after_spill * static_cast<double>(room) / static_cast<double>(bytes));
  }
}

void Store::spill(double staying_share) {
  const KeepRule rule(shelves_, staying_share);
  std::vector<const float*> leaving;
  for (const Shelf& shelf : shelves_) {
    for (int64_t number = 0; number < shelf.size(); ++number) {
      if (!rule.keeps(header_of(shelf.row(number)))) leaving.push_back(shelf.row(number));
    }
  }
  disk_->write(leaving);
  for (Shelf& shelf : shelves_) shelf.filter([&](float* row) { return rule.keeps(header_of(row)); });
#ifdef __GLIBC__
  // What RocksDB has freed would otherwise stay resident, outside any budget.
  if (budget_ >= least_trimmed_budget) malloc_trim(0);
#endif
}

void Store::visit(const std::function<Fate(float*)>& decide) {
  for (int64_t slot = 0; slot < std::ssize(shelves_); ++slot) visit(slot, decide);
}

void Store::visit(int64_t slot, const std::function<Fate(float*)>& decide) {
  // First, while the shelf still tells which of the disk's rows are out of date.
  if (disk_) visit_disk(slot, decide);
  Shelf& shelf = shelves_[slot];
  std::vector<const float*> deleted;
  for (int64_t number = 0; number < shelf.size(); ++number) {
    float* row = shelf.row(number);
    if (decide(row) != Fate::deleted) continue;
    header_of(row).flags |= RowHeader::deleted;
    deleted.push_back(row);
  }
  if (deleted.empty()) return;
  if (disk_ && disk_->memory() > 0) disk_->write(deleted);
  rows_ -= std::ssize(deleted);
  shelf.filter([](float* row) { return !header_of(row).is(RowHeader::deleted); });
}

void Store::visit_disk(int64_t slot, const std::function<Fate(float*)>& decide) {
  const int64_t size = layouts_[slot].size;
  std::vector<float> waiting;
  const auto write_waiting = [&] {
    std::vector<const float*> rows;
    for (size_t at = 0; at < waiting.size(); at += size) rows.push_back(&waiting[at]);
    disk_->write(rows);
    waiting.clear();
  };
  disk_->scan(slot, [&](float* row) {
    if (shelves_[slot].find(header_of(row).key()) != nullptr) return;
    const Fate fate = decide(row);
    if (fate == Fate::same) return;
    if (fate == Fate::deleted) {
      header_of(row).flags |= RowHeader::deleted;
      --rows_;
    }
    waiting.insert(waiting.end(), row, row + size);
    if (waiting.size() >= most_waiting_words) write_waiting();
  });
  write_waiting();
}

Store::Tally Store::tally() const {
  Tally tally{rows_, 0, 0, asked_, found_in_ram_, found_on_disk_};
  for (const Shelf& shelf : shelves_) {
    tally.in_ram += shelf.size();
    tally.bytes_in_ram += shelf.bytes();
  }
  return tally;
}

}  // namespace burnish::sparse
