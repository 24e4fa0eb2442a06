#pragma once

#include <deque>
#include <map>

#include "burnish/core/profiler.h"
#include "burnish/parallel/mesh.h"
#include "burnish/parallel/side_stream.h"

namespace burnish {

/// Gathers a model's sharded or offloaded weights before use, and reduces its gradients afterwards, as FSDP
/// does. All replicas of a block must gather and reduce in the same order. The destructor frees all unsharded
/// buffers.
class ShardManager {
 public:
  ShardManager(const Weights& weights, const Mesh& mesh, Profiler* profiler = nullptr);
  ShardManager(const ShardManager&) = delete;
  ShardManager& operator=(const ShardManager&) = delete;
  ~ShardManager();

  /// Allocates a block's unsharded weights ahead of `gather`.
  void reserve(int64_t block) const;

  /// Starts gathering a block's weights. `await` waits for them.
  void gather(int64_t block);
  void await(int64_t block);
  void release(int64_t block);

  /// Call this before a pass adds gradients. Gradients that are already reduced are kept on one rank only, so
  /// that the next reduction counts them once.
  void begin_gradients() const;

  /// Allocates the block's unsharded gradient, unless it exists.
  void allocate_gradient(int64_t block) const;

  /// Starts reducing the block's unsharded gradient into its shard.
  void reduce(int64_t block);

  /// Waits for all reductions, and sums a tied embedding's gradient over the first and last stages.
  void end_gradients();

 private:
  /// A gradient that is being reduced. Each phase overlaps with the next block's compute.
  struct PendingReduce {
    enum class Phase { reduce_scatter, all_reduce, to_host };

    int64_t block = 0;
    Tensor gradient;
    Transfer transfer;
    Phase phase = Phase::reduce_scatter;
  };

  /// Waits for the current phase and starts the next. Returns false if that was the last.
  bool advance(PendingReduce& pending) const;
  void advance_all();

  /// Wraps a transfer so that a trace shows it.
  Transfer traced(std::string_view name, int64_t block, Transfer transfer) const;

  const Weights& weights_;
  const Mesh& mesh_;
  Profiler* profiler_;
  SideStream side_;
  std::map<int64_t, std::vector<Transfer>> gathering_;
  std::deque<PendingReduce> pending_;
  std::vector<Transfer> all_reduces_;
};

}  // namespace burnish
