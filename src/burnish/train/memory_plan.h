#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/core/archive.h"
#include "burnish/core/memory.h"
#include "burnish/model/footprint.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/limits.h"
#include "burnish/train/options.h"

namespace burnish {

/// What a run needs memory for.
struct MemoryNeeds {
  std::vector<const Model*> models;  ///< The first is the policy.
  int64_t optimizer_bytes = 0;       ///< 0 if nothing trains.
  int64_t generated_tokens = 0;      ///< The maximum in a rollout.
  int64_t generated_sequences = 0;
  bool fills_tape = false;
  std::optional<at::Device> device;  ///< The device to plan for, if the models are on `meta`.
  int64_t reward_model_bytes = 0;    ///< On the device.
  int64_t allocated_optimizer_bytes =
      0;  ///< The part of `optimizer_bytes` that earlier steps have allocated on the device.
};

struct MemoryPlan {
  MemoryLimits limits;
  int64_t budget_bytes = 0;
  StateBytes state;  ///< Of all models, on the rank that holds most. It includes what is offloaded.
  int64_t reward_model_bytes = 0;  ///< On this rank.

  void serialize(const Archive& archive);
  std::map<std::string, int64_t> report() const;
};

/// What the weights and gradients of some models take on a device.
int64_t bytes_on_device(const std::vector<const Model*>& models, at::Device device);

/// Plans a run, or throws with its memory by purpose if it cannot fit. All ranks get the plan of the one with
/// the least free memory.
MemoryPlan plan_memory(const MemoryNeeds& needs, const MemoryOptions& options, const Mesh& mesh = {});

/// Chooses the fastest pipeline schedule that fits in memory, for a model that is not loaded yet. All ranks
/// must call it.
std::string choose_schedule(const Mesh& mesh, const ModelConfig& config, ModelOptions model,
                            const MemoryOptions& memory);

}  // namespace burnish
