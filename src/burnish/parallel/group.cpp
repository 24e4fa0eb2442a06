#include "burnish/parallel/group.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "burnish/core/error.h"
#include "burnish/parallel/watchdog.h"

namespace burnish {
namespace {

using namespace std::chrono_literals;
using Work = c10::intrusive_ptr<c10d::Work>;

// The backend's timeout must never expire before ours, because only the watchdog knows which rank failed.
constexpr std::chrono::milliseconds forever = 24h * 365;
constexpr auto poll_interval = 100ms;

template <typename Options>
Options without_timeout(const Tensor& tensor, Options options = {}) {
  if (tensor.is_cpu()) options.timeout = forever;
  return options;
}

c10d::ReduceOp reduce_op(Reduction reduction) {
  if (reduction == Reduction::sum) return c10d::ReduceOp::SUM;
  return reduction == Reduction::min ? c10d::ReduceOp::MIN : c10d::ReduceOp::MAX;
}

std::string first_line(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, message.find('\n'));
}

}  // namespace

/// A process group whose failures the watchdog explains.
class Group::Backend : public std::enable_shared_from_this<Backend> {
 public:
  /// How the host waits. Gloo closes the connection when a send or receive times out, so those cannot be
  /// polled.
  enum class WaitMode { poll, poll_forever, block };

  Backend(c10::intrusive_ptr<c10d::ProcessGroup> group, std::shared_ptr<Watchdog> watchdog)
      : group_(std::move(group)), watchdog_(std::move(watchdog)) {
    watchdog_->on_failure([group = group_] {
      // The destructor would wait for collectives that can never finish, so the group is leaked on purpose.
      c10::raw::intrusive_ptr::incref(group.get());
      const auto devices = group->getDeviceTypes();
      const auto is_gpu = [](c10::Device device) { return device.is_cuda(); };
      if (std::none_of(devices.begin(), devices.end(), is_gpu)) return;
      // This frees a stream that waits for a dead rank.
      group->getBackend(at::kCUDA)->abort();
    });
  }

  Transfer start(std::vector<Tensor> tensors, std::string_view operation, WaitMode mode,
                 const std::function<Work(c10d::Backend&, std::vector<Tensor>&)>& launch) const {
    watchdog_->check(operation);
    Work work;
    try {
      work = launch(*group_->getBackend(tensors.front().device().type()), tensors);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception& error) {
      watchdog_->fail_with_diagnosis(operation, first_line(error));
    }
    return Transfer([self = shared_from_this(), work, tensors = std::move(tensors), operation, mode] {
      self->finish(*work, tensors.front().is_cpu(), operation, mode);
    });
  }

 private:
  void finish(c10d::Work& work, bool on_host, std::string_view operation, WaitMode mode) const {
    watchdog_->set_operation(operation);
    const auto done = c10::make_scope_exit([&] { watchdog_->set_operation({}); });
    if (on_host && mode != WaitMode::block) poll_until_done(work, operation, mode == WaitMode::poll_forever);
    try {
      work.wait(on_host ? std::chrono::ceil<std::chrono::milliseconds>(watchdog_->timeout()) : kNoTimeout);
    } catch (const std::exception& error) {
      watchdog_->fail_with_diagnosis(operation, first_line(error));
    }
  }

  void poll_until_done(c10d::Work& work, std::string_view operation, bool never_times_out) const {
    const auto start = std::chrono::steady_clock::now();
    while (!work.isCompleted()) {
      watchdog_->check(operation);
      if (!never_times_out && std::chrono::steady_clock::now() - start > watchdog_->timeout()) {
        watchdog_->fail_with_diagnosis(operation,
                                       fmt::format("ddp_timeout is {} s", watchdog_->timeout().count()));
      }
      try {
        work.wait(poll_interval);
      } catch (const std::exception&) {
        // Either the polling interval is over, or the work has failed and the final wait will throw again.
      }
    }
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::shared_ptr<Watchdog> watchdog_;
};

Group::Group(const std::string& name, std::shared_ptr<Watchdog> watchdog) {
  auto group = c10d::resolve_process_group(name);
  rank_ = group->getRank();
  size_ = group->getSize();
  backend_ = std::make_shared<Backend>(std::move(group), std::move(watchdog));
}

Transfer Group::all_reduce(const Tensor& values, std::string_view operation, Reduction reduction,
                           Timeout timeout) const {
  if (size_ == 1) return {};
  const auto mode =
      timeout == Timeout::while_alive ? Backend::WaitMode::poll_forever : Backend::WaitMode::poll;
  return backend_->start({values}, operation, mode, [&](c10d::Backend& backend, std::vector<Tensor>& held) {
    return backend.allreduce(
        held, without_timeout(values, c10d::AllreduceOptions{.reduceOp = reduce_op(reduction)}));
  });
}

void Group::all_reduce_coalesced(const std::vector<Tensor>& tensors, std::string_view operation) const {
  if (size_ == 1) return;
  const Tensor flat = at::flatten_dense_tensors(tensors);
  all_reduce(flat, operation).wait();
  const std::vector<Tensor> sums = at::unflatten_dense_tensors(flat, tensors);
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].numel() > 0) tensors[index].copy_(sums[index]);
  }
}

Transfer Group::all_gather(const Tensor& full, std::string_view operation) const {
  if (size_ == 1) return {};
  const Tensor parts = full.view({size_, -1});
  if (!full.is_cpu()) {
    return backend_->start({full, parts[rank_]}, operation, Backend::WaitMode::block,
                           [](c10d::Backend& backend, std::vector<Tensor>& held) {
                             return backend._allgather_base(held[0], held[1]);
                           });
  }
  // Gloo's all-gather makes two more copies of the full tensor.
  std::vector<Transfer> broadcasts(size_);
  for (int64_t root = 0; root < size_; ++root) broadcasts[root] = broadcast(parts[root], root, operation);
  return Transfer([broadcasts = std::move(broadcasts)]() mutable {
    for (Transfer& one : broadcasts) one.wait();
  });
}

Transfer Group::reduce_scatter(const Tensor& full, std::string_view operation) const {
  if (size_ == 1) return {};
  const Tensor parts = full.view({size_, -1});
  if (!full.is_cpu()) {
    return backend_->start({parts[rank_], full}, operation, Backend::WaitMode::block,
                           [](c10d::Backend& backend, std::vector<Tensor>& held) {
                             return backend._reduce_scatter_base(held[0], held[1]);
                           });
  }
  // Gloo's reduce-scatter is an all-reduce of a copy, which moves twice as much data.
  const Tensor terms = at::empty_like(parts);
  const std::vector<int64_t> ones(size_, 1);
  return Transfer([exchange = all_to_all(terms, ones, parts, ones, operation), terms, sum = parts[rank_],
                   local = rank_]() mutable {
    exchange.wait();
    for (int64_t rank = 0; rank < terms.size(0); ++rank) {
      if (rank != local) sum.add_(terms[rank]);
    }
  });
}

Transfer Group::all_to_all(const Tensor& received, std::vector<int64_t> received_counts, const Tensor& sent,
                           std::vector<int64_t> sent_counts, std::string_view operation) const {
  if (size_ == 1) {
    received.copy_(sent);
    return {};
  }
  return backend_->start({received, sent}, operation, Backend::WaitMode::poll,
                         [&](c10d::Backend& backend, std::vector<Tensor>& held) {
                           return backend.alltoall_base(held[0], held[1], received_counts, sent_counts,
                                                        without_timeout<c10d::AllToAllOptions>(sent));
                         });
}

Transfer Group::broadcast(const Tensor& values, int64_t root, std::string_view operation) const {
  if (size_ == 1) return {};
  return backend_->start(
      {values}, operation, Backend::WaitMode::poll, [&](c10d::Backend& backend, std::vector<Tensor>& held) {
        return backend.broadcast(held, without_timeout(values, c10d::BroadcastOptions{.rootRank = root}));
      });
}

Transfer Group::send(const Tensor& values, int64_t peer, std::string_view operation) const {
  return backend_->start({values}, operation, Backend::WaitMode::block,
                         [&](c10d::Backend& backend, std::vector<Tensor>& held) {
                           return backend.send(held, static_cast<int>(peer), /*tag=*/0);
                         });
}

Transfer Group::receive(const Tensor& values, int64_t peer, std::string_view operation) const {
  return backend_->start({values}, operation, Backend::WaitMode::block,
                         [&](c10d::Backend& backend, std::vector<Tensor>& held) {
                           return backend.recv(held, static_cast<int>(peer), /*tag=*/0);
                         });
}

std::vector<int64_t> Group::lengths_of(const Tensor& local, std::string_view operation) const {
  std::vector<int64_t> lengths(size_);
  lengths[rank_] = local.numel();
  return reduce(lengths, operation, Reduction::sum);
}

Tensor Group::gather_to(const Tensor& local, int64_t root, std::string_view operation) const {
  std::vector<int64_t> received = lengths_of(local, operation);
  if (rank_ != root) received.assign(size_, 0);
  std::vector<int64_t> sent(size_);
  sent[root] = local.numel();
  Tensor all = local.new_empty({c10::sum_integers(received)});
  all_to_all(all, received, local, sent, operation).wait();
  return all;
}

std::vector<Tensor> Group::gather(const Tensor& local, std::string_view operation) const {
  if (size_ == 1) return {local};
  const std::vector<int64_t> lengths = lengths_of(local, operation);
  const Tensor all = local.new_empty({c10::sum_integers(lengths)});
  all_to_all(all, lengths, local.repeat({size_}), std::vector<int64_t>(size_, local.numel()), operation)
      .wait();
  return all.split_with_sizes(lengths);
}

std::vector<std::string> Group::gather(const std::string& local, std::string_view operation) const {
  std::vector<std::string> texts;
  for (const Tensor& bytes : gather(to_tensor(std::vector<uint8_t>(local.begin(), local.end())), operation)) {
    texts.emplace_back(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
  }
  return texts;
}

}  // namespace burnish
