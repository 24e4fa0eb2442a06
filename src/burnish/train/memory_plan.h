#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "burnish/core/archive.h"
#include "burnish/core/memory.h"
#include "burnish/parallel/mesh.h"
#include "burnish/program/limits.h"

namespace burnish {

/// Each is worked out from the device if it is unset.
struct MemoryOptions {
  std::optional<int64_t> memory_budget;  ///< Bytes, for all of the engine's tensors.
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> max_live_sequences;
  std::optional<bool> activation_checkpointing;

  void visit(OptionVisitor& visit);
  void check() const;
};

/// What a run will hold.
struct MemoryNeeds {
  std::vector<const Model*> models;  ///< The one that is trained, or generates, first.
  bool trains = true;
  int64_t generated_tokens = 0;  ///< The most in a rollout.
  bool fills_tape = false;
  std::optional<at::Device> device;       ///< For models that are only outlined, on `meta`.
  int64_t reward_model_bytes = 0;         ///< On the device.
  int64_t allocated_optimizer_bytes = 0;  ///< On the device already, from earlier steps.
};

struct MemoryPlan {
  Limits limits;
  int64_t budget_bytes = 0;
  StateBytes state;                ///< Of all models, on the fullest rank, wherever they rest.
  int64_t reward_model_bytes = 0;  ///< On this rank.

  void carry(const Archive& archive);
  std::map<std::string, int64_t> report() const;
};

/// What the weights and gradients of some models take on a device.
int64_t bytes_on_device(const std::vector<const Model*>& models, at::Device device);

/// Refuses, with memory by purpose, a run that cannot fit. All ranks get the plan of the one with least room.
MemoryPlan plan_memory(const MemoryNeeds& needs, const MemoryOptions& options, const Mesh& mesh = {});

}  // namespace burnish
