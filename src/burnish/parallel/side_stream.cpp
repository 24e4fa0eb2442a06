#include "burnish/parallel/side_stream.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace burnish {

SideStream::SideStream(c10::Device device) {
  if (device.is_cuda()) stream_ = c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device);
}

Transfer SideStream::start(Waiter waiter, const std::function<Transfer()>& work) const {
  if (!stream_) return work();
  const c10::Stream main = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(stream_->device());
  // The work's buffers may be memory that the main stream has not finished with.
  c10::Event issued(at::kCUDA);
  issued.record(main);
  issued.block(*stream_);
  const c10::StreamGuard on_side_stream(*stream_);
  Transfer rest = work();
  const auto done = std::make_shared<c10::Event>(at::kCUDA);
  done->record(*stream_);
  return Transfer([done, main, waiter, rest]() mutable {
    waiter == Waiter::host ? done->synchronize() : done->block(main);
    rest.wait();
  });
}

void SideStream::join() const noexcept try {
  start(Waiter::device, [] { return Transfer(); }).wait();
} catch (const std::exception&) {
  // The device has failed, and reports that at its next use.
  return;
}

Transfer SideStream::to_host(const Tensor& values, Tensor& copy) const {
  copy = at::empty(values.sizes(), at::dtype(values.dtype()).pinned_memory(values.is_cuda()));
  return start(Waiter::host, [&] {
    copy.copy_(values, /*non_blocking=*/values.is_cuda());
    return Transfer([values] {});
  });
}

}  // namespace burnish
