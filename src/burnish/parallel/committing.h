#pragma once

#include <functional>

#include "burnish/core/checkpoint.h"
#include "burnish/parallel/world.h"

namespace burnish {

/// Writes this rank's files in a staging folder, and gives their names. It must throw on all ranks or none.
using OwnFiles = std::function<std::vector<std::string>()>;

/// A checkpoint of which every rank writes and seals a part. The first adds `files` and commits it. A failure
/// leaves nothing of it, and is thrown on all.
void commit_together(const World& world, const CheckpointPlace& place, const OwnFiles& write_own,
                     const std::vector<PendingFile>& files, const Json& values);

}  // namespace burnish
