#include "burnish/parallel/group.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "burnish/core/error.h"
#include "burnish/parallel/watch.h"

namespace burnish {
namespace {

using namespace std::chrono_literals;
using Work = c10::intrusive_ptr<c10d::Work>;

// A transport's own clock must never run out before ours, which knows who is alive.
constexpr std::chrono::milliseconds forever = 24h * 365;
constexpr auto between_checks = 100ms;

template <typename Options>
Options unhurried(const Tensor& tensor, Options options = {}) {
  if (tensor.is_cpu()) options.timeout = forever;
  return options;
}

c10d::ReduceOp reduce_op(Reduction reduction) {
  if (reduction == Reduction::sum) return c10d::ReduceOp::SUM;
  return reduction == Reduction::least ? c10d::ReduceOp::MIN : c10d::ReduceOp::MAX;
}

std::string first_line(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, message.find('\n'));
}

}  // namespace

/// A process group under a watch.
class Group::Link : public std::enable_shared_from_this<Link> {
 public:
  /// How the host can wait for a piece of work. Gloo closes a connection whose message is given up on.
  enum class Waiting { in_slices, endlessly, at_once };

  Link(c10::intrusive_ptr<c10d::ProcessGroup> group, std::shared_ptr<Watch> watch)
      : group_(std::move(group)), watch_(std::move(watch)) {
    watch_->on_failure([group = group_] {
      // Its destructor would wait for collectives that will never end, so it is given a lasting reference.
      c10::raw::intrusive_ptr::incref(group.get());
      const auto devices = group->getDeviceTypes();
      const auto is_gpu = [](c10::Device device) { return device.is_cuda(); };
      if (std::none_of(devices.begin(), devices.end(), is_gpu)) return;
      // This frees a stream that waits for a dead rank.
      group->getBackend(at::kCUDA)->abort();
    });
  }

  Transfer start(std::vector<Tensor> tensors, std::string_view operation, Waiting waiting,
                 const std::function<Work(c10d::Backend&, std::vector<Tensor>&)>& launch) const {
    watch_->check(operation);
    Work work;
    try {
      work = launch(*group_->getBackend(tensors.front().device().type()), tensors);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception& error) {
      watch_->blame(operation, first_line(error));
    }
    return Transfer([link = shared_from_this(), work, tensors = std::move(tensors), operation, waiting] {
      link->finish(*work, tensors.front().is_cpu(), operation, waiting);
    });
  }

 private:
  void finish(c10d::Work& work, bool on_host, std::string_view operation, Waiting waiting) const {
    watch_->set_operation(operation);
    const auto done = c10::make_scope_exit([&] { watch_->set_operation({}); });
    if (on_host && waiting != Waiting::at_once) await(work, operation, waiting == Waiting::endlessly);
    try {
      work.wait(on_host ? std::chrono::ceil<std::chrono::milliseconds>(watch_->timeout()) : kNoTimeout);
    } catch (const std::exception& error) {
      watch_->blame(operation, first_line(error));
    }
  }

  void await(c10d::Work& work, std::string_view operation, bool is_endless) const {
    const auto start = std::chrono::steady_clock::now();
    while (!work.isCompleted()) {
      watch_->check(operation);
      if (!is_endless && std::chrono::steady_clock::now() - start > watch_->timeout()) {
        watch_->blame(operation, fmt::format("ddp_timeout is {} s", watch_->timeout().count()));
      }
      try {
        work.wait(between_checks);
      } catch (const std::exception&) {
        // The slice of time is over, or the work has failed, which the next wait throws again.
      }
    }
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::shared_ptr<Watch> watch_;
};

Group::Group(const std::string& name, std::shared_ptr<Watch> watch) {
  auto group = c10d::resolve_process_group(name);
  rank_ = group->getRank();
  size_ = group->getSize();
  link_ = std::make_shared<Link>(std::move(group), std::move(watch));
}

Transfer Group::all_reduce(const Tensor& values, std::string_view operation, Reduction reduction,
                           Patience patience) const {
  if (size_ == 1) return {};
  const auto waiting = patience == Patience::endless ? Link::Waiting::endlessly : Link::Waiting::in_slices;
  return link_->start({values}, operation, waiting, [&](c10d::Backend& backend, std::vector<Tensor>& held) {
    return backend.allreduce(held,
                             unhurried(values, c10d::AllreduceOptions{.reduceOp = reduce_op(reduction)}));
  });
}

Transfer Group::all_gather(const Tensor& whole, std::string_view operation) const {
  if (size_ == 1) return {};
  const Tensor parts = whole.view({size_, -1});
  if (!whole.is_cpu()) {
    return link_->start({whole, parts[rank_]}, operation, Link::Waiting::at_once,
                        [](c10d::Backend& backend, std::vector<Tensor>& held) {
                          return backend._allgather_base(held[0], held[1]);
                        });
  }
  // Gloo's own all-gather goes through two more copies of the whole.
  std::vector<Transfer> broadcasts(size_);
  for (int64_t root = 0; root < size_; ++root) broadcasts[root] = broadcast(parts[root], root, operation);
  return Transfer([broadcasts = std::move(broadcasts)]() mutable {
    for (Transfer& one : broadcasts) one.wait();
  });
}

Transfer Group::reduce_scatter(const Tensor& whole, std::string_view operation) const {
  if (size_ == 1) return {};
  const Tensor parts = whole.view({size_, -1});
  if (!whole.is_cpu()) {
    return link_->start({parts[rank_], whole}, operation, Link::Waiting::at_once,
                        [](c10d::Backend& backend, std::vector<Tensor>& held) {
                          return backend._reduce_scatter_base(held[0], held[1]);
                        });
  }
  // Gloo's own is an all-reduce of a copy, which moves twice as much.
  const Tensor terms = at::empty_like(parts);
  const std::vector<int64_t> ones(size_, 1);
  return Transfer([exchange = all_to_all(terms, ones, parts, ones, operation), terms, sum = parts[rank_],
                   own = rank_]() mutable {
    exchange.wait();
    for (int64_t rank = 0; rank < terms.size(0); ++rank) {
      if (rank != own) sum.add_(terms[rank]);
    }
  });
}

Transfer Group::all_to_all(const Tensor& received, std::vector<int64_t> received_counts, const Tensor& sent,
                           std::vector<int64_t> sent_counts, std::string_view operation) const {
  if (size_ == 1) {
    received.copy_(sent);
    return {};
  }
  return link_->start({received, sent}, operation, Link::Waiting::in_slices,
                      [&](c10d::Backend& backend, std::vector<Tensor>& held) {
                        return backend.alltoall_base(held[0], held[1], received_counts, sent_counts,
                                                     unhurried<c10d::AllToAllOptions>(sent));
                      });
}

Transfer Group::broadcast(const Tensor& values, int64_t root, std::string_view operation) const {
  if (size_ == 1) return {};
  return link_->start(
      {values}, operation, Link::Waiting::in_slices, [&](c10d::Backend& backend, std::vector<Tensor>& held) {
        return backend.broadcast(held, unhurried(values, c10d::BroadcastOptions{.rootRank = root}));
      });
}

Transfer Group::send(const Tensor& values, int64_t peer, std::string_view operation) const {
  return link_->start({values}, operation, Link::Waiting::at_once,
                      [&](c10d::Backend& backend, std::vector<Tensor>& held) {
                        return backend.send(held, static_cast<int>(peer), /*tag=*/0);
                      });
}

Transfer Group::receive(const Tensor& values, int64_t peer, std::string_view operation) const {
  return link_->start({values}, operation, Link::Waiting::at_once,
                      [&](c10d::Backend& backend, std::vector<Tensor>& held) {
                        return backend.recv(held, static_cast<int>(peer), /*tag=*/0);
                      });
}

std::vector<int64_t> Group::lengths_of(const Tensor& own, std::string_view operation) const {
  std::vector<int64_t> lengths(size_);
  lengths[rank_] = own.numel();
  return reduce(lengths, operation, Reduction::sum);
}

Tensor Group::gather_to(const Tensor& own, int64_t root, std::string_view operation) const {
  std::vector<int64_t> received = lengths_of(own, operation);
  if (rank_ != root) received.assign(size_, 0);
  std::vector<int64_t> sent(size_);
  sent[root] = own.numel();
  Tensor all = own.new_empty({c10::sum_integers(received)});
  all_to_all(all, received, own, sent, operation).wait();
  return all;
}

std::vector<Tensor> Group::gather(const Tensor& own, std::string_view operation) const {
  if (size_ == 1) return {own};
  const std::vector<int64_t> lengths = lengths_of(own, operation);
  const Tensor all = own.new_empty({c10::sum_integers(lengths)});
  all_to_all(all, lengths, own.repeat({size_}), std::vector<int64_t>(size_, own.numel()), operation).wait();
  return all.split_with_sizes(lengths);
}

std::vector<std::string> Group::gather(const std::string& own, std::string_view operation) const {
  std::vector<std::string> texts;
  for (const Tensor& bytes : gather(to_tensor(std::vector<uint8_t>(own.begin(), own.end())), operation)) {
    texts.emplace_back(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
  }
  return texts;
}

}  // namespace burnish
