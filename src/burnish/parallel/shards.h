#pragma once

#include <deque>
#include <map>

#include "burnish/core/meter.h"
#include "burnish/parallel/mesh.h"
#include "burnish/parallel/side_stream.h"

namespace burnish {

/// Moves a model's blocks between where they rest and the whole buffers that they compute with. All of a
/// block's replicas must gather and reduce in one order. It releases everything when it ends.
class Shards {
 public:
  Shards(const Weights& weights, const Mesh& mesh, Meter* meter = nullptr);
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;
  ~Shards();

  /// Takes the memory for a block's whole weights, which `gather` would otherwise do.
  void reserve(int64_t block) const;

  /// Starts to fetch a block's weights, which `await` waits for.
  void gather(int64_t block);
  void await(int64_t block);
  void release(int64_t block);

  /// Must come before a pass adds gradients. Those that are summed already are then kept on one rank only.
  void begin_gradients() const;

  /// Makes the block's whole gradient, if it is not there.
  void open_gradient(int64_t block) const;

  /// Starts to add the replicas' whole gradients of a block into its resting one.
  void reduce(int64_t block);

  /// Waits for all reductions, and sums a tied embedding's gradient over the pipeline's ends.
  void end_gradients();

 private:
  /// A gradient on its way to rest. Each leg runs under the next block's compute.
  struct Journey {
    enum class Leg { among_shards, among_copies, to_host };

    int64_t block = 0;
    Tensor gradient;
    Transfer transfer;
    Leg leg = Leg::among_shards;
  };

  /// Waits for the leg that is under way and starts the next. Returns false if there is none.
  bool advance(Journey& journey) const;
  void advance_all();

  /// The same transfer, which a trace will show.
  Transfer traced(std::string_view name, int64_t block, Transfer transfer) const;

  const Weights& weights_;
  const Mesh& mesh_;
  Meter* meter_;
  SideStream side_;
  std::map<int64_t, std::vector<Transfer>> gathering_;
  std::deque<Journey> journeys_;
  std::vector<Transfer> sums_in_place_;
};

}  // namespace burnish
