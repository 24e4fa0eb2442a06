#pragma once

#include <c10/core/Stream.h>

#include <optional>

#include "burnish/parallel/group.h"

namespace burnish {

/// Copies between the host and a GPU while that computes. On any other device the work is done at once.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  enum class Waiter { device, host };

  /// Queues `work` behind what the device has been given so far. The transfer must be waited for before the
  /// work's tensors are freed.
  [[nodiscard]] Transfer start(Waiter waiter, const std::function<Transfer()>& work) const;

  /// Starts a copy of `values` to pinned memory on the host, which it puts in `copy`.
  [[nodiscard]] Transfer to_host(const Tensor& values, Tensor& copy) const;

  /// Has the device wait for all the work that was started, as it must before their buffers are used again.
  void join() const noexcept;

 private:
  std::optional<c10::Stream> stream_;
};

}  // namespace burnish
