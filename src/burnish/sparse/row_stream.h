#pragma once

// Rows end to end, as a file holds them: each one's `Layout::kept` words, or a header that says it is
// deleted. docs/sparse.md describes the format.

#include <iosfwd>
#include <string>

#include "burnish/sparse/store/store.h"

namespace burnish::sparse {

/// `from` is the row's layout. Where `to` has no optimizer state, that is left out.
void write_row(std::ostream& stream, const float* row, const Layout& from, const Layout& to);

void write_tombstones(std::ostream& stream, std::span<const RowHeader> tombstones);

/// Gives the stream's rows to a store, in which they replace any with the same keys.
struct RowLoader {
  Store& store;
  std::vector<Layout> layouts;  ///< Of the stream's rows. They may lack the store's optimizer state.
  std::function<bool(const RowHeader&)> is_wanted;
  /// Gets the wanted tombstones, which come before any row.
  std::function<void(std::vector<RowHeader>)> bury;

  void load(std::istream& stream, const std::string& name) const;
};

}  // namespace burnish::sparse
