#pragma once

#include <functional>

#include "burnish/core/checkpoint.h"
#include "burnish/parallel/mesh.h"
#include "burnish/parallel/world.h"

namespace burnish {

/// How many ranks share the writing of a model's files.
int64_t writers_of(const Mesh& mesh);

/// Writes files into a shared folder, and returns the names of those that this rank wrote. A writer holds one
/// full tensor at a time. If any rank fails, all throw.
std::vector<std::string> write_distributed(const Mesh& mesh, const std::filesystem::path& folder,
                                           const std::vector<SlicedFile>& files);

/// Writes this rank's files into the staging folder, and returns their names. It must throw on all ranks or
/// on none.
using WriteRankFiles = std::function<std::vector<std::string>()>;

/// Saves a checkpoint of which every rank writes a part. Rank 0 adds `files` and commits it. A failure
/// removes the checkpoint and is thrown on all ranks.
void commit_distributed_checkpoint(const World& world, const CheckpointPaths& paths,
                                   const WriteRankFiles& write_local, const std::vector<PendingFile>& files,
                                   const Json& values);

}  // namespace burnish
