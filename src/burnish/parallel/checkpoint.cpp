#include "burnish/parallel/checkpoint.h"

namespace burnish {
namespace {

/// Gathers tensors in rounds. Each round gives every writer its next tensor, so that they all write at once.
class GatherRounds {
 public:
  GatherRounds(const Mesh& mesh, const std::vector<SlicedFile>& files)
      : mesh_(mesh), queues_(writers_of(mesh)) {
    for (size_t index = 0; index < files.size(); ++index) {
      std::vector<const SlicedTensor*>& queue = queues_[index % queues_.size()];
      for (const SlicedTensor& tensor : files[index].tensors) queue.push_back(&tensor);
      count_ = std::max(count_, queue.size());
    }
  }

  /// Returns the gathered inputs of this rank's next tensor.
  std::vector<Tensor> next() {
    std::vector<Tensor> local;
    for (int64_t writer = 0; writer < std::ssize(queues_); ++writer) {
      if (round_ >= queues_[writer].size()) continue;
      for (const Slice& slice : queues_[writer][round_]->slices) {
        const Tensor full = mesh_.gather(slice, writer);
        if (writer == mesh_.world.rank()) local.push_back(full);
      }
    }
    ++round_;
    return local;
  }

  /// Takes part in the rounds that other writers still need.
  void finish() {
    while (round_ < count_) next();
  }

 private:
  const Mesh& mesh_;
  std::vector<std::vector<const SlicedTensor*>> queues_;
  size_t count_ = 0;
  size_t round_ = 0;
};

/// Returns the manifest entries of all ranks' files.
std::map<std::string, Manifest::File> write_to_staging(const World& world,
                                                       const std::filesystem::path& staging,
                                                       const WriteRankFiles& write_local) {
  constexpr std::string_view operation = "saving";
  world.run_synchronized(operation, [&] { std::filesystem::create_directories(staging); });
  const std::vector<std::string> names = write_local();
  Json local = Json::array();
  world.run_synchronized(operation, [&] {
    for (const std::string& name : names) {
      const Manifest::File file = sync_and_checksum(staging / name);
      local.push_back({name, file.bytes, file.crc32});
    }
  });
  std::map<std::string, Manifest::File> synced;
  for (const std::string& text : world.all().gather(local.dump(), operation)) {
    for (const Json& file : parse_json(text)) synced[file[0]] = {file[1], file[2]};
  }
  return synced;
}

}  // namespace

int64_t writers_of(const Mesh& mesh) {
  return mesh.partition().is_distributed() ? mesh.world.size() : 1;
}

std::vector<std::string> write_distributed(const Mesh& mesh, const std::filesystem::path& folder,
                                           const std::vector<SlicedFile>& files) {
  GatherRounds rounds(mesh, files);
  std::vector<PendingFile> local;
  std::vector<std::string> names;
  for (int64_t index = 0; index < std::ssize(files); ++index) {
    if (index % writers_of(mesh) != mesh.world.rank()) continue;
    local.push_back({.name = names.emplace_back(files[index].name), .text = files[index].text});
    for (const SlicedTensor& tensor : files[index].tensors) {
      local.back().tensors.push_back(
          {tensor.name, tensor.shape, tensor.dtype, [&] { return tensor.make(rounds.next()); }});
    }
  }
  mesh.world.barrier("starting to save");
  mesh.world.run_synchronized("saving", [&] {
    try {
      write_files(folder, local);
    } catch (const std::exception&) {
      if (!mesh.world.has_failed()) rounds.finish();
      throw;
    }
    rounds.finish();
  });
  return names;
}

void commit_distributed_checkpoint(const World& world, const CheckpointPaths& paths,
                                   const WriteRankFiles& write_local, const std::vector<PendingFile>& files,
                                   const Json& values) {
  std::map<std::string, Manifest::File> synced;
  try {
    synced = write_to_staging(world, paths.staging, write_local);
  } catch (const std::exception& error) {
    std::error_code ignored;
    if (world.rank() == 0) std::filesystem::remove_all(paths.staging, ignored);
    fail("{} could not be saved, and the earlier checkpoints are intact. {}", paths.folder.string(),
         error.what());
  }
  world.run_synchronized("committing a checkpoint", [&] {
    if (world.rank() == 0) write_checkpoint(paths, files, values, synced);
  });
}

}  // namespace burnish
