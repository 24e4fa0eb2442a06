#pragma once

// A checkpoint is a folder whose manifest lists each of its files, with a size and a checksum.
// docs/checkpoints.md describes the format.

#include <filesystem>
#include <vector>

#include "burnish/core/archive.h"

namespace burnish {

inline constexpr int64_t checkpoint_version = 1;

struct CheckpointPlace {
  /// A folder beside `folder`. What it holds already becomes part of the checkpoint.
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
Manifest::File seal_file(const std::filesystem::path& file);

/// Writes the files and the manifest, flushes all to the disk, and commits by a rename. A failure leaves
/// nothing of this checkpoint, and all of the others. `sealed` are files that other ranks have put in the
/// staging folder.
void write_checkpoint(const CheckpointPlace& place, const std::vector<PendingFile>& files, const Json& values,
                      const std::map<std::string, Manifest::File>& sealed = {});

/// Which of a checkpoint's files one of several ranks verifies.
struct FileShare {
  int64_t rank = 0;
  int64_t ranks = 1;
};

/// Throws, saying what is wrong, unless each file is as it was written.
void verify_checkpoint(const std::filesystem::path& folder, FileShare share = {});

/// Verifies it, and gives its values and the tensors of all its files.
Archived read_checkpoint(const std::filesystem::path& folder, FileShare share = {});

}  // namespace burnish
