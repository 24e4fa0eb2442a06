#include "burnish/sparse/exports.h"

#include <c10/util/accumulate.h>

#include <bit>
#include <random>

#include "burnish/sparse/row_stream.h"

namespace burnish::sparse {
namespace {

constexpr std::string_view exporting = "exporting a table";

/// Random, since a resumed run may write other rows under the same name.
std::string new_export_id(const World& world) {
  std::random_device random;
  return world.all().gather(fmt::format("{:08x}{:08x}", random(), random()), exporting).front();
}

/// The shows of the last row among the `cache_rate` most shown. Floats that are not negative sort as their
/// bits do, so two counts of 16 bits each find it in any number of rows.
float cache_threshold(Table& table) {
  uint32_t found = 0;
  int64_t wanted = 0;
  for (const int shift : {16, 0}) {
    std::vector<int64_t> tallies(1 << 16);
    table.world().together(exporting, [&] {
      table.tiers().settle().visit([&](float* row) {
        const auto bits = std::bit_cast<uint32_t>(header_of(row).show);
        if (shift > 0 || bits >> 16 == found >> 16) ++tallies[bits >> shift & 0xffff];
        return Store::Fate::same;
      });
    });
    tallies = table.world().all().reduce(tallies, exporting, Reduction::sum);
    if (shift > 0)
      wanted = std::ceil(table.options().cache_rate * static_cast<double>(c10::sum_integers(tallies)));
    if (wanted == 0) return INFINITY;
    uint32_t digit = 0xffff;
    for (; tallies[digit] < wanted; --digit) wanted -= tallies[digit];
    found |= digit << shift;
  }
  return std::bit_cast<float>(found);
}

/// Which rows an export holds.
struct Selection {
  const TableOptions& options;
  bool is_delta;
  float least_shows;
  Rule rule = options.rule();

  bool is_worthy(const RowHeader& row) const {
    return rule.score(row.show, row.click) >= options.base_threshold &&
           row.unseen_days <= options.export_unseen_days && row.show >= least_shows;
  }
  bool writes(const RowHeader& row) const {
    return is_worthy(row) &&
           (!is_delta || !row.is(RowHeader::exported) || row.delta_score >= options.delta_threshold);
  }
  bool withdraws(const RowHeader& row) const { return row.is(RowHeader::exported) && !is_worthy(row); }
};

int64_t write_selected(Table& table, const Selection& selection, std::ostream& stream) {
  Store& store = table.tiers().settle();
  if (selection.is_delta) {
    write_tombstones(stream, table.lineage().deleted);
    store.visit([&](float* row) {
      if (selection.withdraws(header_of(row)))
        write_tombstones(stream, std::array{tombstone_of(header_of(row))});
      return Store::Fate::same;
    });
  }
  const std::vector<Layout> layouts = export_layouts(table.options());
  int64_t written = 0;
  store.visit([&](float* row) {
    const RowHeader& header = header_of(row);
    if (selection.writes(header)) {
      write_row(stream, row, store.layout(header.slot), layouts[header.slot]);
      ++written;
    }
    return Store::Fate::same;
  });
  return written;
}

void mark_exported(Store& store, const Selection& selection) {
  store.visit([&](float* row) {
    RowHeader& header = header_of(row);
    if (selection.writes(header)) {
      header.delta_score = 0;
      header.flags |= RowHeader::exported;
    } else if (selection.withdraws(header)) {
      header.flags &= ~RowHeader::exported;
    } else {
      return Store::Fate::same;
    }
    return Store::Fate::changed;
  });
}

}  // namespace

int64_t export_table(Table& table, std::string_view kind, const Destination& destination) {
  require_one_of("An export's kind", kind, {"base", "delta", "cache"});
  Lineage& lineage = table.lineage();
  const Selection selection{table.options(), kind == "delta", kind == "cache" ? cache_threshold(table) : 0};
  require(!selection.is_delta || !lineage.written.empty(), "A delta needs a base: export one first.");
  const std::string id = new_export_id(table.world());
  Json description{{"kind", kind}, {"id", id}};
  if (selection.is_delta) description["parent"] = lineage.written;

  int64_t written = 0;
  write_table_folder(table, destination, description,
                     [&](std::ostream& stream) { written = write_selected(table, selection, stream); });
  // Only now, so that an export which fails leaves its rows to the next.
  if (kind != "cache") {
    lineage.written.clear();
    table.world().together(exporting, [&] { mark_exported(table.tiers().vacate(), selection); });
    lineage = {.written = id, .followed = lineage.followed};
  }
  return table.world().all().reduce<int64_t>({written}, exporting, Reduction::sum).front();
}

}  // namespace burnish::sparse
