#pragma once

#include "burnish/parallel/mesh.h"
#include "burnish/train/memory_plan.h"

namespace burnish {

/// The fastest schedule for a model that is about to be loaded on the mesh, within the memory that its state
/// will leave free. All ranks must call it.
std::string choose_schedule(const Mesh& mesh, const ModelConfig& config, ModelOptions model,
                            const MemoryOptions& memory);

}  // namespace burnish
