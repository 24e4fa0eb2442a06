#pragma once

#include "burnish/core/archive.h"
#include "burnish/parallel/mesh.h"

namespace burnish {

/// A LoRA checkpoint of release 0.1.0 lacks the embedding and the head if its added tokens fitted in their
/// spare rows, because they did not train. This adds them as they are in the untrained `policy`, with no
/// updates yet.
void add_untrained_vocabulary(Archived& checkpoint, const Model& policy, const Mesh& mesh);

}  // namespace burnish
