#pragma once

#include <future>

#include "burnish/core/checkpoint.h"
#include "burnish/parallel/mesh.h"

namespace burnish {

struct CheckpointRequest {
  CheckpointPlace place;
  bool only_model = false;
  bool waits = false;  ///< Whether to write it before returning, which needs no copy of the tensors.
};

/// Writes a run's checkpoints, one at a time, while training goes on.
class Saver {
 public:
  /// Copies the tensors to the host and returns, unless the copy would take more than `spare_bytes`. Rank 0
  /// does that alone. But if the weights are spread, all ranks write their share, and return when it is done.
  void save(const CheckpointRequest& request, const Model& policy, const Archived& state, const Mesh& mesh,
            int64_t spare_bytes);

  /// Waits for the checkpoint that is being written, and throws if it failed.
  void finish();

  /// Only waits, and leaves a failure for `finish`.
  void wait() const;

  /// Throws if a checkpoint has failed, and does not wait.
  void poll();

 private:
  void save_alone(const CheckpointRequest& request, std::vector<PendingFile> files, const Json& values,
                  int64_t spare_bytes);

  std::future<void> writing_;
};

}  // namespace burnish
