#pragma once

// A checkpoint is a folder whose manifest lists each of its files, with a size and a checksum.
// docs/checkpoints.md describes the format.

#include <filesystem>
#include <vector>

#include "burnish/core/archive.h"

namespace burnish {

/// Version 2 stores which tokens of a saved rollout are trained on. In version 1 they are all of a
/// completion's.
inline constexpr int64_t checkpoint_version = 2;

struct CheckpointPaths {
  /// A temporary folder beside `folder`. Files that are already in it become part of the checkpoint.
  std::filesystem::path staging;
  std::filesystem::path folder;
  std::vector<std::filesystem::path> obsolete;  ///< Removed once the new checkpoint is safe.
};

struct Manifest {
  struct File {
    uint64_t bytes = 0;
    uint32_t crc32 = 0;
  };

  std::map<std::string, File> files;
  Json values;
};

Manifest parse_manifest(std::string_view text);

/// Flushes a file to the disk, and gives its entry in a manifest.
Manifest::File sync_and_checksum(const std::filesystem::path& file);

/// Writes the files and the manifest, flushes them to disk, and commits by a rename. A failure removes this
/// checkpoint and leaves the others intact. `synced` lists the files that other ranks have put in the staging
/// folder.
void write_checkpoint(const CheckpointPaths& paths, const std::vector<PendingFile>& files, const Json& values,
                      const std::map<std::string, Manifest::File>& synced = {});

/// Selects the files that one rank verifies, so that the ranks share that work.
struct RankShare {
  int64_t rank = 0;
  int64_t ranks = 1;
};

/// Throws, saying what is wrong, unless each file is as it was written.
void verify_checkpoint(const std::filesystem::path& folder, RankShare share = {});

/// Verifies it, and gives its values and the tensors of all its files.
StateDict read_checkpoint(const std::filesystem::path& folder, RankShare share = {});

}  // namespace burnish
