#pragma once

#include <map>

#include "burnish/parallel/side_stream.h"

namespace burnish {

/// Keeps the inputs of a micro-batch's recomputed layers on the host, between its forward and backward
/// passes. The copies overlap with compute, and at most two inputs are on the device at once.
class OffloadedInputs {
 public:
  explicit OffloadedInputs(at::Device device) : device_(device), side_(device) {}
  ~OffloadedInputs() { side_.join(); }
  OffloadedInputs(const OffloadedInputs&) = delete;
  OffloadedInputs& operator=(const OffloadedInputs&) = delete;

  void store(int64_t block, const Tensor& input);

  /// Returns a block's input on the device, and starts to fetch that of the block before it.
  Tensor take(int64_t block);

 private:
  struct Input {
    std::vector<int64_t> shape;
    /// The allocator of pinned memory rounds each size up to a power of two, so large inputs are split.
    std::vector<Tensor> chunks;
    Tensor on_device;
    Transfer transfer;
  };

  void fetch(Input& input) const;

  at::Device device_;
  SideStream side_;
  std::map<int64_t, Input> inputs_;
};

}  // namespace burnish
