#include "burnish/core/checkpoint.h"

#include <c10/util/ScopeExit.h>
#include <caffe2/serialize/crc_alt.h>

#include <fstream>

#include "burnish/core/file.h"

namespace burnish {
namespace {

namespace fs = std::filesystem;

constexpr const char* manifest_name = "checkpoint.json";
constexpr const char* format_name = "burnish-checkpoint";
constexpr uint64_t max_manifest_bytes = 100'000'000;

Manifest::File describe_file(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  require(stream.good(), "{} is missing or cannot be read", file.filename().string());
  Manifest::File found;
  std::vector<char> block(1 << 20);
  while (stream.read(block.data(), std::ssize(block)).gcount() > 0) {
    found.bytes += stream.gcount();
    found.crc32 = crc32_fast(block.data(), stream.gcount(), found.crc32);
  }
  return found;
}

void write_manifest(const fs::path& folder, const Json& values,
                    std::map<std::string, Manifest::File> synced) {
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    if (entry.is_directory()) {
      flush_to_disk(entry);
    } else if (!synced.contains(name)) {
      synced[name] = sync_and_checksum(entry);
    }
  }
  Json files = Json::object();
  for (const auto& [name, file] : synced) files[name] = {{"bytes", file.bytes}, {"crc32", file.crc32}};
  const std::string state = values.dump();
  const Json manifest{{"format", format_name},
                      {"version", checkpoint_version},
                      {"files", files},
                      {"state", state},
                      {"state_crc32", crc32_fast(state.data(), state.size())}};
  replace_file(folder / manifest_name, [&](std::ostream& stream) { stream << manifest.dump(2) << '\n'; });
  flush_to_disk(folder / manifest_name);
  flush_to_disk(folder);
}

/// Renames a folder before it is deleted, so that a kill cannot leave half of it under its name.
fs::path rename_for_removal(const fs::path& folder) {
  fs::path hidden = folder.parent_path() / fmt::format(".{}.removing", folder.filename().string());
  fs::remove_all(hidden);
  if (fs::exists(folder)) fs::rename(folder, hidden);
  return hidden;
}

/// Returns the old folder's new path. On failure the old folder is put back.
fs::path replace_folder(const fs::path& folder, const fs::path& replacement) {
  fs::path hidden = rename_for_removal(folder);
  try {
    fs::rename(replacement, folder);
  } catch (const fs::filesystem_error&) {
    if (fs::exists(hidden)) fs::rename(hidden, folder);
    throw;
  }
  return hidden;
}

Manifest verified_manifest(const fs::path& folder, RankShare share) {
  const fs::path file = folder / manifest_name;
  require(fs::is_regular_file(file), "it has no {}", manifest_name);
  require(fs::file_size(file) <= max_manifest_bytes, "its {} is over {} bytes", manifest_name,
          max_manifest_bytes);
  std::ifstream stream(file);
  Manifest manifest = parse_manifest(std::string(std::istreambuf_iterator<char>(stream), {}));
  int64_t index = 0;
  for (const auto& [name, expected] : manifest.files) {
    if (index++ % share.ranks != share.rank) continue;
    const Manifest::File found = describe_file(folder / name);
    require(found.bytes == expected.bytes, "{} has {} bytes, and was written with {}", name, found.bytes,
            expected.bytes);
    require(found.crc32 == expected.crc32, "{} has changed since it was written", name);
  }
  return manifest;
}

Manifest open_checkpoint(const fs::path& folder, RankShare share) {
  try {
    return verified_manifest(folder, share);
  } catch (const std::exception& error) {
    fail("{} cannot be used as a checkpoint: {}.", folder.string(), error.what());
  }
}

}  // namespace

Manifest parse_manifest(std::string_view text) try {
  const Json json = parse_json(text);
  require(json.at("format") == format_name, "its {} is not Burnish's", manifest_name);
  require(json.at("version").is_number_integer() && json.at("version") >= 1 &&
              json.at("version") <= checkpoint_version,
          "its format is version {}, and this Burnish reads up to version {}", json.at("version").dump(),
          checkpoint_version);
  const std::string state = json.at("state");
  require(json.at("state_crc32") == crc32_fast(state.data(), state.size()),
          "its {} has changed since it was written", manifest_name);
  Manifest manifest{.values = parse_json(state)};
  for (const auto& item : json.at("files").items()) {
    const fs::path name = fs::path(item.key()).lexically_normal();
    require(!name.empty() && name.is_relative() && *name.begin() != "..",
            "it lists a file outside its folder");
    const Json& bytes = item.value().at("bytes");
    const Json& checksum = item.value().at("crc32");
    require(bytes.is_number_unsigned() && checksum.is_number_unsigned(), "its {} is damaged", manifest_name);
    manifest.files[item.key()] = {bytes, checksum};
  }
  return manifest;
} catch (const Json::exception& error) {
  fail("its {} is damaged ({})", manifest_name, error.what());
}

Manifest::File sync_and_checksum(const fs::path& file) {
  flush_to_disk(file);
  return describe_file(file);
}

void write_checkpoint(const CheckpointPaths& paths, const std::vector<PendingFile>& files, const Json& values,
                      const std::map<std::string, Manifest::File>& synced) {
  std::vector<fs::path> to_remove{paths.staging};
  const auto cleanup = c10::make_scope_exit([&] {
    std::error_code ignored;
    for (const fs::path& folder : to_remove) fs::remove_all(folder, ignored);
  });
  try {
    fs::create_directories(paths.staging);
    write_files(paths.staging, files);
    write_manifest(paths.staging, values, synced);
    to_remove.push_back(replace_folder(paths.folder, paths.staging));
    flush_to_disk(fs::absolute(paths.folder).parent_path());
  } catch (const std::exception& error) {
    fail("{} could not be saved, and the earlier checkpoints are intact. {}", paths.folder.string(),
         error.what());
  }
  for (const fs::path& folder : paths.obsolete) {
    try {
      to_remove.push_back(rename_for_removal(folder));
    } catch (const fs::filesystem_error& error) {
      fail("{} is saved, but {} could not be removed: {}.", paths.folder.string(), folder.string(),
           error.code().message());
    }
  }
}

void verify_checkpoint(const fs::path& folder, RankShare share) {
  open_checkpoint(folder, share);
}

StateDict read_checkpoint(const fs::path& folder, RankShare share) {
  const Manifest manifest = open_checkpoint(folder, share);
  std::vector<fs::path> files;
  for (const auto& [name, file] : manifest.files) {
    if (name.ends_with(".safetensors")) files.push_back(folder / name);
  }
  return {manifest.values, read_safetensors(files)};
}

}  // namespace burnish
