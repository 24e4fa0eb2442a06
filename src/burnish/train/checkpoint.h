#pragma once

#include <future>

#include "burnish/core/archive.h"
#include "burnish/core/checkpoint.h"
#include "burnish/parallel/mesh.h"

namespace burnish {

struct CheckpointRequest {
  CheckpointPaths paths;
  bool only_model = false;
  bool waits = false;  ///< Whether to write it before returning, which needs no copy of the tensors.
};

/// Writes a run's checkpoints, one at a time, while training goes on.
class CheckpointWriter {
 public:
  /// Rank 0 copies the tensors to the host and writes them in the background. It writes them at once if the
  /// copy would exceed `spare_bytes`. With a sharded or pipelined model, every rank writes its part before
  /// returning.
  void save(const CheckpointRequest& request, const Model& policy, const StateDict& state, const Mesh& mesh,
            int64_t spare_bytes);

  /// Waits for the checkpoint that is being written, and throws if it failed.
  void finish();

  /// Waits, and leaves any error for `finish` to throw.
  void wait() const;

  /// Throws if a checkpoint has failed, and does not wait.
  void poll();

 private:
  void save_on_one_rank(const CheckpointRequest& request, std::vector<PendingFile> files, const Json& values,
                        int64_t spare_bytes);

  std::future<void> writing_;
};

/// A LoRA checkpoint of release 0.1.0 lacks the embedding and the head if its added tokens fitted in their
/// spare rows, because they did not train. This adds them from the untrained `policy`, with empty optimizer
/// state.
void add_untrained_vocabulary(StateDict& checkpoint, const Model& policy, const Mesh& mesh);

}  // namespace burnish
