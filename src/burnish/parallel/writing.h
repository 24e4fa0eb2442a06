#pragma once

#include "burnish/parallel/mesh.h"

namespace burnish {

/// How many ranks share the writing of a model's files.
int64_t writers_of(const Mesh& mesh);

/// Writes files into a folder that all ranks see, and returns the names of those that this rank wrote. A
/// writer holds one whole tensor at a time. If any rank fails, all throw.
std::vector<std::string> write_together(const Mesh& mesh, const std::filesystem::path& folder,
                                        const std::vector<SlicedFile>& files);

}  // namespace burnish
