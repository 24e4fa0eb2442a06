#include "burnish/sparse/saving.h"

#include <fstream>
#include <sstream>

#include "burnish/core/file.h"
#include "burnish/parallel/committing.h"
#include "burnish/sparse/exchange.h"
#include "burnish/sparse/row_stream.h"

namespace burnish::sparse {
namespace {

namespace fs = std::filesystem;

std::string rows_name(int64_t rank) {
  return fmt::format("rows-{:05}.bin", rank);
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
          {"last_export", table.lineage().written}};
}

void write_all_rows(Table& table, std::ostream& stream) {
  write_tombstones(stream, table.lineage().deleted);
  // Not settled, so that a table which has outgrown its budget or its disk can still be saved.
  Store& store = table.tiers().flush();
  store.visit([&](float* row) {
    const Layout& layout = store.layout(header_of(row).slot);
    write_row(stream, row, layout, layout);
    return Store::Fate::same;
  });
}

void check_fit(Table& table, const Json& saved, const std::string& name) {
  require(saved.is_object(), "{} holds no table.", name);
  require(key_or(saved, "version", 0) == table_version,
          "{} has a table of version {}, and this Burnish reads version {}.", name,
          key_or(saved, "version", 0), table_version);
  const Json own = describe_table(table, describe_checkpoint(table));
  for (const char* option : {"widths", "first_order", "sparse_optimizer"}) {
    require(!saved.contains(option) || saved[option] == own[option],
            "{} was saved with {} {}, and here that is {}.", name, option, saved.value(option, Json()).dump(),
            own[option].dump());
  }
  const std::string& followed = table.lineage().followed;
  const auto parent = key_or<std::string>(saved, "parent", "");
  require(saved.at("kind") != "delta" || parent == followed,
          "{} is a delta on the export {}, but the table holds {}. Load the base, then each delta in order.",
          name, parent, followed.empty() ? "no export" : "the export " + followed);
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
    return;  // It is damaged, so nothing is lost.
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
    return is_listed ? Store::Fate::deleted : Store::Fate::same;
  });
}

/// `read` gives each file of rows to the loader.
void load_rows(Table& table, const Json& saved, const std::function<void(const RowLoader&)>& read) {
  const bool is_checkpoint = saved.at("kind") == "checkpoint";
  Store& store = saved.at("kind") == "delta" ? table.tiers().vacate() : table.tiers().clear();
  Lineage& lineage = table.lineage() = {.written = key_or<std::string>(saved, "last_export", "")};
  const auto is_own = [&world = table.world()](const RowHeader& row) {
    return owner_of(row.slot, row.key(), world.size()) == world.rank();
  };
  const auto bury = [&](std::vector<RowHeader> tombstones) {
    if (!is_checkpoint) return delete_rows(store, std::move(tombstones));
    lineage.deleted.insert(lineage.deleted.end(), tombstones.begin(), tombstones.end());
  };
  read({store, is_checkpoint ? table.options().layouts() : export_layouts(table.options()), is_own, bury});
  store.forget_fetches();
  table.tiers().settle();
  table.set_steps(saved.at("steps"));
  lineage.followed = key_or<std::string>(saved, "id", "");
}

}  // namespace

std::vector<Layout> export_layouts(TableOptions options) {
  options.sparse_optimizer = "sgd";
  return options.layouts();
}

void write_table_folder(Table& table, const Destination& destination, const Json& description,
                        const std::function<void(std::ostream&)>& write) try {
  constexpr std::string_view operation = "saving a table";
  const World& world = table.world();
  const fs::path folder = (fs::weakly_canonical(fs::absolute(destination.folder)) / "").parent_path();
  const fs::path staging = folder.parent_path() / fmt::format(".{}.partial", folder.filename().string());
  world.together(operation, [&] {
    if (world.rank() != 0) return;
    if (fs::exists(folder)) check_replaceable(folder, destination, description.at("kind"));
    fs::remove_all(staging);
  });
  const auto write_own = [&] {
    const std::string name = rows_name(world.rank());
    world.together(operation, [&] { replace_file(staging / name, write); });
    return std::vector{name};
  };
  Json values = destination.values;
  values["table"] = describe_table(table, description);
  commit_together(world, {staging, folder, destination.obsolete}, write_own, destination.files, values);
} catch (const fs::filesystem_error& error) {
  fail("{} could not be saved: {}.", destination.folder.string(), error.code().message());
}

void save_table(Table& table, const Destination& destination) {
  write_table_folder(table, destination, describe_checkpoint(table),
                     [&](std::ostream& stream) { write_all_rows(table, stream); });
}

Archived load_table(Table& table, const fs::path& folder) {
  const World& world = table.world();
  Archived contents;
  world.together("checking a saved table", [&] {
    contents = read_checkpoint(folder, {world.rank(), world.size()});
    check_fit(table, contents.values["table"], folder);
  });
  const Json& saved = contents.values["table"];
  const int64_t ranks = saved.at("ranks");
  world.together("loading a table", [&] {
    load_rows(table, saved, [&](const RowLoader& loader) {
      for (int64_t rank = 0; rank < ranks; ++rank) {
        if (ranks == world.size() && rank != world.rank()) continue;
        std::ifstream stream(folder / rows_name(rank), std::ios::binary);
        require(stream.good(), "{} cannot be read.", (folder / rows_name(rank)).string());
        loader.load(stream, folder / rows_name(rank));
      }
    });
  });
  return contents;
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
  check_fit(table, description, name);
  const int64_t rank = description.at("rank");
  const int64_t ranks = description.at("ranks");
  require(ranks == 1 || (ranks == table.world().size() && rank == table.world().rank()),
          "{} has only the rows of rank {} of {}. The table's save and load carry them all.", name, rank,
          ranks);
  std::istringstream stream(rows);
  load_rows(table, description, [&](const RowLoader& loader) { loader.load(stream, name); });
}

}  // namespace burnish::sparse
