#pragma once

#include <c10/core/Stream.h>

#include <optional>

#include "burnish/parallel/group.h"

namespace burnish {

/// A CUDA stream for copies that overlap with compute. On other devices the work is done at once.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  enum class Waiter { device, host };

  /// Queues `work` after everything on the main stream so far. Wait for the transfer before freeing its
  /// tensors.
  [[nodiscard]] Transfer start(Waiter waiter, const std::function<Transfer()>& work) const;

  /// Starts a copy of `values` to pinned memory on the host, which it puts in `copy`.
  [[nodiscard]] Transfer to_host(const Tensor& values, Tensor& copy) const;

  /// Makes the main stream wait for all started work, so that its buffers can be reused.
  void join() const noexcept;

 private:
  std::optional<c10::Stream> stream_;
};

}  // namespace burnish
