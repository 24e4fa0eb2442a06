#include "burnish/parallel/committing.h"

namespace burnish {
namespace {

/// All ranks' files.
std::map<std::string, Manifest::File> stage_together(const World& world, const std::filesystem::path& staging,
                                                     const OwnFiles& write_own) {
  constexpr std::string_view operation = "saving";
  world.together(operation, [&] { std::filesystem::create_directories(staging); });
  const std::vector<std::string> names = write_own();
  Json own = Json::array();
  world.together(operation, [&] {
    for (const std::string& name : names) {
      const Manifest::File file = seal_file(staging / name);
      own.push_back({name, file.bytes, file.crc32});
    }
  });
  std::map<std::string, Manifest::File> sealed;
  for (const std::string& text : world.all().gather(own.dump(), operation)) {
    for (const Json& file : parse_json(text)) sealed[file[0]] = {file[1], file[2]};
  }
  return sealed;
}

}  // namespace

void commit_together(const World& world, const CheckpointPlace& place, const OwnFiles& write_own,
                     const std::vector<PendingFile>& files, const Json& values) {
  std::map<std::string, Manifest::File> sealed;
  try {
    sealed = stage_together(world, place.staging, write_own);
  } catch (const std::exception& error) {
    std::error_code ignored;
    if (world.rank() == 0) std::filesystem::remove_all(place.staging, ignored);
    fail("{} could not be saved, and the earlier checkpoints are whole. {}", place.folder.string(),
         error.what());
  }
  world.together("committing a checkpoint", [&] {
    if (world.rank() == 0) write_checkpoint(place, files, values, sealed);
  });
}

}  // namespace burnish
