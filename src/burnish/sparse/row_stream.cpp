#include "burnish/sparse/row_stream.h"

#include <bit>
#include <istream>
#include <ostream>

#include "burnish/core/error.h"

namespace burnish::sparse {
namespace {

static_assert(std::endian::native == std::endian::little && sizeof(RowHeader) == 28, "The format says so.");

constexpr size_t most_loaded_words = 1 << 18;

void write_words(std::ostream& stream, const void* words, int64_t count) {
  stream.write(static_cast<const char*>(words), count * std::streamsize{sizeof(float)});
}

bool read_words(std::istream& stream, void* words, int64_t count) {
  return !stream.read(static_cast<char*>(words), count * std::streamsize{sizeof(float)}).fail();
}

/// Puts rows of one slot in the store, which must be told which of them it has counted.
void replace_rows(Store& store, std::vector<float>& rows) {
  if (rows.empty()) return;
  const int64_t slot = header_of(rows.data()).slot;
  const size_t size = store.layout(slot).size;
  std::vector<uint64_t> keys(rows.size() / size);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = header_of(&rows[i * size]).key();
  std::vector<float> present(rows.size());
  store.fetch(slot, keys, nullptr, nullptr, present.data());
  for (size_t at = 0; at < rows.size(); at += size) {
    uint8_t& flags = header_of(&rows[at]).flags;
    flags = (flags & ~RowHeader::stored) | RowHeader::changed |
            (header_of(&present[at]).flags & RowHeader::stored);
  }
  store.put(slot, rows, nullptr);
  store.trim();
  rows.clear();
}

}  // namespace

void write_row(std::ostream& stream, const float* row, const Layout& from, const Layout& to) {
  if (from.size == to.size) return write_words(stream, row, from.kept(header_of(row)));
  write_words(stream, row, header_words);
  write_words(stream, row + from.values_at, from.values_kept(header_of(row)));
}

void write_tombstones(std::ostream& stream, std::span<const RowHeader> tombstones) {
  write_words(stream, tombstones.data(), std::ssize(tombstones) * header_words);
}

void RowLoader::load(std::istream& stream, const std::string& name) const {
  std::vector<RowHeader> tombstones;
  std::vector<float> rows;
  const auto bury_all = [&] {
    if (!tombstones.empty()) bury(std::exchange(tombstones, {}));
  };
  for (RowHeader header{}; stream.peek() != EOF;) {
    if (!read_words(stream, &header, header_words) || header.slot >= layouts.size()) {
      fail("{} is damaged: it has a row of no slot.", name);
    }
    if (header.is(RowHeader::deleted)) {
      if (is_wanted(header)) tombstones.push_back(header);
      continue;
    }
    bury_all();
    if (!rows.empty() && (rows.size() >= most_loaded_words || header_of(rows.data()).slot != header.slot)) {
      replace_rows(store, rows);
    }
    const Layout& from = layouts[header.slot];
    const Layout& to = store.layout(header.slot);
    rows.resize(rows.size() + to.size);
    float* const row = &rows[rows.size() - to.size];
    header_of(row) = header;
    const bool is_whole = from.size == to.size
                              ? read_words(stream, row + header_words, from.kept(header) - header_words)
                              : read_words(stream, row + to.values_at, from.values_kept(header));
    if (!is_whole) fail("{} is damaged: it ends within a row.", name);
    if (!is_wanted(header)) rows.resize(rows.size() - to.size);
  }
  require(!stream.bad(), "{} cannot be read.", name);
  bury_all();
  replace_rows(store, rows);
}

}  // namespace burnish::sparse
