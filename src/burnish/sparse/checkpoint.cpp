// A file of rows holds each row's `Layout::stored_words` words, or a tombstone, back to back. docs/sparse.md
// describes the format.

#include "burnish/sparse/checkpoint.h"

#include <c10/util/accumulate.h>

#include <bit>
#include <fstream>
#include <istream>
#include <ostream>
#include <random>
#include <sstream>
#include <string>

#include "burnish/core/error.h"
#include "burnish/core/file.h"
#include "burnish/parallel/checkpoint.h"
#include "burnish/sparse/sharding.h"
#include "burnish/sparse/store/store.h"

namespace burnish::sparse {
namespace {

/// Loads a stream's rows into a store, where they replace any rows with the same keys.
struct RowLoader {
  Store& store;
  /// The layouts of the stream's rows, which may lack the optimizer state.
  std::vector<Layout> layouts;
  std::function<bool(const RowHeader&)> is_wanted;
  /// Receives the wanted tombstones, which come before all rows in the stream.
  std::function<void(std::vector<RowHeader>)> on_tombstones;

  void load(std::istream& stream, const std::string& name) const;
};

static_assert(std::endian::native == std::endian::little && sizeof(RowHeader) == 28,
              "The file format is little-endian, with a header of 28 bytes.");

constexpr size_t max_buffered_words = 1 << 18;

void write_words(std::ostream& stream, const void* words, int64_t count) {
  stream.write(static_cast<const char*>(words), count * std::streamsize{sizeof(float)});
}

bool read_words(std::istream& stream, void* words, int64_t count) {
  return !stream.read(static_cast<char*>(words), count * std::streamsize{sizeof(float)}).fail();
}

/// Puts rows of one slot in the store. Rows that it already has keep their `stored` flag, so that they are
/// not counted twice.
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

/// Writes a row of layout `from` in layout `to`. If `to` has no optimizer state, the state is left out.
void write_row(std::ostream& stream, const float* row, const Layout& from, const Layout& to) {
  if (from.size == to.size) return write_words(stream, row, from.stored_words(header_of(row)));
  write_words(stream, row, header_words);
  write_words(stream, row + from.values_at, from.stored_values(header_of(row)));
}

void write_tombstones(std::ostream& stream, std::span<const RowHeader> tombstones) {
  write_words(stream, tombstones.data(), std::ssize(tombstones) * header_words);
}

void RowLoader::load(std::istream& stream, const std::string& name) const {
  std::vector<RowHeader> tombstones;
  std::vector<float> rows;
  const auto flush_tombstones = [&] {
    if (!tombstones.empty()) on_tombstones(std::exchange(tombstones, {}));
  };
  for (RowHeader header{}; stream.peek() != EOF;) {
    if (!read_words(stream, &header, header_words) || header.slot >= layouts.size()) {
      fail("{} is damaged: a row's header is incomplete or names a slot that does not exist.", name);
    }
    if (header.is(RowHeader::deleted)) {
      if (is_wanted(header)) tombstones.push_back(header);
      continue;
    }
    flush_tombstones();
    if (!rows.empty() && (rows.size() >= max_buffered_words || header_of(rows.data()).slot != header.slot)) {
      replace_rows(store, rows);
    }
    const Layout& from = layouts[header.slot];
    const Layout& to = store.layout(header.slot);
    rows.resize(rows.size() + to.size);
    float* const row = &rows[rows.size() - to.size];
    header_of(row) = header;
    const bool is_whole =
        from.size == to.size
            ? read_words(stream, row + header_words, from.stored_words(header) - header_words)
            : read_words(stream, row + to.values_at, from.stored_values(header));
    if (!is_whole) fail("{} is damaged: it ends in the middle of a row.", name);
    if (!is_wanted(header)) rows.resize(rows.size() - to.size);
  }
  require(!stream.bad(), "{} cannot be read.", name);
  flush_tombstones();
  replace_rows(store, rows);
}

namespace fs = std::filesystem;

std::string rows_name(int64_t rank) {
  return fmt::format("rows-{:05}.bin", rank);
}

/// The layouts of an export's rows, which have no optimizer state.
std::vector<Layout> export_layouts(TableOptions options) {
  options.sparse_optimizer = "sgd";
  return options.layouts();
}

Json describe_table(const Table& table, Json description) {
  description["version"] = table_version;
  description["widths"] = table.options().widths;
  description["first_order"] = table.options().first_order;
  description["steps"] = table.steps();
  description["ranks"] = table.world().size();
  return description;
}

Json describe_checkpoint(Table& table) {
  return {{"kind", "checkpoint"},
          {"sparse_optimizer", table.options().sparse_optimizer},
          {"last_export", table.export_state().written_id}};
}

void write_all_rows(Table& table, std::ostream& stream) {
  write_tombstones(stream, table.export_state().deleted);
  // The store is not trimmed here, so a table that has outgrown its budget or its disk can still be saved.
  Store& store = table.cache().flush();
  store.visit([&](float* row) {
    const Layout& layout = store.layout(header_of(row).slot);
    write_row(stream, row, layout, layout);
    return Store::RowChange::unchanged;
  });
}

void check_compatible(Table& table, const Json& saved, const std::string& name) {
  require(saved.is_object(), "{} holds no table.", name);
  require(key_or(saved, "version", 0) == table_version,
          "{} has a table of version {}, and this Burnish reads version {}.", name,
          key_or(saved, "version", 0), table_version);
  const Json own = describe_table(table, describe_checkpoint(table));
  for (const char* option : {"widths", "first_order", "sparse_optimizer"}) {
    require(!saved.contains(option) || saved[option] == own[option],
            "{} was saved with {} {}, but this table has {}.", name, option,
            saved.value(option, Json()).dump(), own[option].dump());
  }
  const std::string& loaded_id = table.export_state().loaded_id;
  const auto parent = key_or<std::string>(saved, "parent", "");
  require(saved.at("kind") != "delta" || parent == loaded_id,
          "{} is a delta on the export {}, but the table holds {}. Load the base, then each delta in order.",
          name, parent, loaded_id.empty() ? "no export" : "the export " + loaded_id);
}

/// Only an earlier save of the same kind may be replaced.
void check_replaceable(const fs::path& folder, const Destination& destination, const std::string& kind) {
  constexpr std::string_view manifest = "checkpoint.json";
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool is_ours = name == manifest || (name.starts_with("rows-") && name.ends_with(".bin")) ||
                         std::any_of(destination.files.begin(), destination.files.end(),
                                     [&](const PendingFile& file) { return file.name == name; });
    require(is_ours,
            "{} holds something other than a table ({}), which saving would replace. Name a new folder.",
            folder.string(), name);
  }
  std::string earlier = kind;
  try {
    std::ifstream stream(folder / manifest);
    earlier =
        parse_manifest(std::string(std::istreambuf_iterator<char>(stream), {})).values.at("table").at("kind");
  } catch (const std::exception&) {
    return;  // The earlier save is damaged, so replacing it loses nothing.
  }
  require(earlier == kind, "{} holds a {}, which a {} would replace. Name a new folder.", folder.string(),
          earlier, kind);
}

void delete_rows(Store& store, std::vector<RowHeader> tombstones) {
  const auto by_key = [](const RowHeader& a, const RowHeader& b) {
    return std::pair(a.slot, a.key()) < std::pair(b.slot, b.key());
  };
  std::sort(tombstones.begin(), tombstones.end(), by_key);
  store.visit([&](float* row) {
    const bool is_listed = std::binary_search(tombstones.begin(), tombstones.end(), header_of(row), by_key);
    return is_listed ? Store::RowChange::deleted : Store::RowChange::unchanged;
  });
}

/// `read` passes each file of rows to the loader.
void load_rows(Table& table, const Json& saved, const std::function<void(const RowLoader&)>& read) {
  const bool is_checkpoint = saved.at("kind") == "checkpoint";
  Store& store = saved.at("kind") == "delta" ? table.cache().flush_and_invalidate() : table.cache().clear();
  ExportState& export_state =
      table.export_state() = {.written_id = key_or<std::string>(saved, "last_export", "")};
  const auto is_own = [&world = table.world()](const RowHeader& row) {
    return owner_of(row.slot, row.key(), world.size()) == world.rank();
  };
  const auto on_tombstones = [&](std::vector<RowHeader> tombstones) {
    if (!is_checkpoint) return delete_rows(store, std::move(tombstones));
    export_state.deleted.insert(export_state.deleted.end(), tombstones.begin(), tombstones.end());
  };
  read({store, is_checkpoint ? table.options().layouts() : export_layouts(table.options()), is_own,
        on_tombstones});
  store.reset_fetch_counts();
  table.cache().flush_and_trim();
  table.set_steps(saved.at("steps"));
  export_state.loaded_id = key_or<std::string>(saved, "id", "");
}

/// Writes a checkpoint or an export. `description` names its kind, and `write` writes this rank's rows.
void write_table_folder(Table& table, const Destination& destination, const Json& description,
                        const std::function<void(std::ostream&)>& write) try {
  constexpr std::string_view operation = "saving a table";
  const World& world = table.world();
  const fs::path folder = (fs::weakly_canonical(fs::absolute(destination.folder)) / "").parent_path();
  const fs::path staging = folder.parent_path() / fmt::format(".{}.partial", folder.filename().string());
  world.run_synchronized(operation, [&] {
    if (world.rank() != 0) return;
    if (fs::exists(folder)) check_replaceable(folder, destination, description.at("kind"));
    fs::remove_all(staging);
  });
  const auto write_own = [&] {
    const std::string name = rows_name(world.rank());
    world.run_synchronized(operation, [&] { replace_file(staging / name, write); });
    return std::vector{name};
  };
  Json values = destination.values;
  values["table"] = describe_table(table, description);
  commit_distributed_checkpoint(world, {staging, folder, destination.obsolete}, write_own, destination.files,
                                values);
} catch (const fs::filesystem_error& error) {
  fail("{} could not be saved: {}.", destination.folder.string(), error.code().message());
}

constexpr std::string_view exporting = "exporting a table";

/// The id is random, because a resumed run may write different rows under the same folder name.
std::string new_export_id(const World& world) {
  std::random_device random;
  return world.all().gather(fmt::format("{:08x}{:08x}", random(), random()), exporting).front();
}

/// Returns the lowest show count among the most shown `cache_rate` fraction of the rows. Non-negative floats
/// sort like their bits, so a radix selection with two 16-bit histograms finds it in fixed memory.
float cache_threshold(Table& table) {
  uint32_t found = 0;
  int64_t remaining = 0;
  for (const int shift : {16, 0}) {
    std::vector<int64_t> histogram(1 << 16);
    table.world().run_synchronized(exporting, [&] {
      table.cache().flush_and_trim().visit([&](float* row) {
        const auto bits = std::bit_cast<uint32_t>(header_of(row).show);
        if (shift > 0 || bits >> 16 == found >> 16) ++histogram[bits >> shift & 0xffff];
        return Store::RowChange::unchanged;
      });
    });
    histogram = table.world().all().reduce(histogram, exporting, Reduction::sum);
    if (shift > 0)
      remaining = std::ceil(table.options().cache_rate * static_cast<double>(c10::sum_integers(histogram)));
    if (remaining == 0) return INFINITY;
    uint32_t digit = 0xffff;
    for (; histogram[digit] < remaining; --digit) remaining -= histogram[digit];
    found |= digit << shift;
  }
  return std::bit_cast<float>(found);
}

/// Decides which rows an export holds.
struct ExportFilter {
  const TableOptions& options;
  bool is_delta;
  float min_shows;
  OptimizerArgs args = options.optimizer_args();

  static bool reaches(float score, float threshold) { return threshold == 0 || score >= threshold; }
  bool is_eligible(const RowHeader& row) const {
    return reaches(args.score(row.show, row.click), options.base_threshold) &&
           row.unseen_days <= options.export_unseen_days.value_or(UINT8_MAX) && row.show >= min_shows;
  }
  /// Each update adds to the score, unless shows or clicks have no weight.
  bool may_have_changed(const RowHeader& row) const {
    return row.delta_score != 0 || options.nonclick_weight == 0 || options.click_weight == 0;
  }
  bool writes(const RowHeader& row) const {
    const bool has_gained = may_have_changed(row) && reaches(row.delta_score, options.delta_threshold);
    return is_eligible(row) && (!is_delta || !row.is(RowHeader::exported) || has_gained);
  }
  bool deletes(const RowHeader& row) const { return row.is(RowHeader::exported) && !is_eligible(row); }
};

int64_t write_selected(Table& table, const ExportFilter& filter, std::ostream& stream) {
  Store& store = table.cache().flush_and_trim();
  if (filter.is_delta) {
    write_tombstones(stream, table.export_state().deleted);
    store.visit([&](float* row) {
      if (filter.deletes(header_of(row))) write_tombstones(stream, std::array{tombstone_of(header_of(row))});
      return Store::RowChange::unchanged;
    });
  }
  const std::vector<Layout> layouts = export_layouts(table.options());
  int64_t written = 0;
  store.visit([&](float* row) {
    const RowHeader& header = header_of(row);
    if (filter.writes(header)) {
      write_row(stream, row, store.layout(header.slot), layouts[header.slot]);
      ++written;
    }
    return Store::RowChange::unchanged;
  });
  return written;
}

void mark_exported(Store& store, const ExportFilter& filter) {
  store.visit([&](float* row) {
    RowHeader& header = header_of(row);
    if (filter.writes(header)) {
      header.delta_score = 0;
      header.flags |= RowHeader::exported;
    } else if (filter.deletes(header)) {
      header.flags &= ~RowHeader::exported;
    } else {
      return Store::RowChange::unchanged;
    }
    return Store::RowChange::changed;
  });
}

}  // namespace

void save_table(Table& table, const Destination& destination) {
  write_table_folder(table, destination, describe_checkpoint(table),
                     [&](std::ostream& stream) { write_all_rows(table, stream); });
}

StateDict load_table(Table& table, const fs::path& folder) {
  const World& world = table.world();
  StateDict loaded;
  world.run_synchronized("checking a saved table", [&] {
    loaded = read_checkpoint(folder, {world.rank(), world.size()});
    check_compatible(table, loaded.values["table"], folder);
  });
  const Json& saved = loaded.values["table"];
  const int64_t ranks = saved.at("ranks");
  world.run_synchronized("loading a table", [&] {
    load_rows(table, saved, [&](const RowLoader& loader) {
      for (int64_t rank = 0; rank < ranks; ++rank) {
        if (ranks == world.size() && rank != world.rank()) continue;
        std::ifstream stream(folder / rows_name(rank), std::ios::binary);
        require(stream.good(), "{} cannot be read.", (folder / rows_name(rank)).string());
        loader.load(stream, folder / rows_name(rank));
      }
    });
  });
  return loaded;
}

std::pair<Json, std::string> dump_table(Table& table) {
  Json description = describe_table(table, describe_checkpoint(table));
  description["rank"] = table.world().rank();
  std::ostringstream stream;
  write_all_rows(table, stream);
  return {description, std::move(stream).str()};
}

void restore_table(Table& table, const Json& description, const std::string& rows) {
  const std::string name = "The state_dict";
  check_compatible(table, description, name);
  const int64_t rank = description.at("rank");
  const int64_t ranks = description.at("ranks");
  require(
      ranks == 1 || (ranks == table.world().size() && rank == table.world().rank()),
      "{} has only the rows of rank {} of {}. Use the table's save and load methods, which cover all ranks.",
      name, rank, ranks);
  std::istringstream stream(rows);
  load_rows(table, description, [&](const RowLoader& loader) { loader.load(stream, name); });
}

int64_t export_table(Table& table, std::string_view kind, const Destination& destination) {
  require_one_of("An export's kind", kind, {"base", "delta", "cache"});
  ExportState& export_state = table.export_state();
  const ExportFilter filter{table.options(), kind == "delta", kind == "cache" ? cache_threshold(table) : 0};
  require(!filter.is_delta || !export_state.written_id.empty(), "A delta needs a base: export one first.");
  const std::string id = new_export_id(table.world());
  Json description{{"kind", kind}, {"id", id}};
  if (filter.is_delta) description["parent"] = export_state.written_id;

  int64_t written = 0;
  write_table_folder(table, destination, description,
                     [&](std::ostream& stream) { written = write_selected(table, filter, stream); });
  // Mark the rows only after the export is written, so that the next export includes them if this one fails.
  if (kind != "cache") {
    export_state.written_id.clear();
    table.world().run_synchronized(exporting,
                                   [&] { mark_exported(table.cache().flush_and_invalidate(), filter); });
    export_state = {.written_id = id, .loaded_id = export_state.loaded_id};
  }
  return table.world().all().reduce<int64_t>({written}, exporting, Reduction::sum).front();
}

}  // namespace burnish::sparse
