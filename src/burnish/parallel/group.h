#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/core/tensor.h"

namespace burnish {

class Watchdog;

/// An asynchronous operation, like c10d's `Work`. Its tensors must not be changed until `wait` returns.
class Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void()> finish) : finish_(std::move(finish)) {}

  /// On a GPU the stream waits, not the host. An error names the operation and the rank that failed.
  void wait() {
    if (finish_) std::exchange(finish_, {})();
  }

 private:
  std::function<void()> finish_;
};

enum class Reduction { sum, min, max };

/// Whether a collective gives up on a slow rank after `ddp_timeout`, or waits as long as that rank is alive.
enum class Timeout { limited, while_alive };

/// A process group. All its ranks must start their collectives in the same order, on contiguous tensors. A
/// default group is this process alone. `operation` is a string literal for error messages, which completes
/// "while ...".
class Group {
 public:
  Group() = default;

  /// Wraps the process group that torch.distributed has registered under `name`.
  Group(const std::string& name, std::shared_ptr<Watchdog> watchdog);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  /// In place. Every rank gets the same bits.
  [[nodiscard]] Transfer all_reduce(const Tensor& values, std::string_view operation,
                                    Reduction reduction = Reduction::sum,
                                    Timeout timeout = Timeout::limited) const;

  /// Fills `full` [size * n], in which this rank's own n elements are already in their place.
  [[nodiscard]] Transfer all_gather(const Tensor& full, std::string_view operation) const;

  /// Sums `full` [size * n] over the ranks, and leaves this rank's n elements of the sum in their place.
  [[nodiscard]] Transfer reduce_scatter(const Tensor& full, std::string_view operation) const;

  /// The counts give the number of rows for each rank.
  [[nodiscard]] Transfer all_to_all(const Tensor& received, std::vector<int64_t> received_counts,
                                    const Tensor& sent, std::vector<int64_t> sent_counts,
                                    std::string_view operation) const;

  [[nodiscard]] Transfer broadcast(const Tensor& values, int64_t root, std::string_view operation) const;

  /// Messages between two ranks are matched by their order.
  [[nodiscard]] Transfer send(const Tensor& values, int64_t peer, std::string_view operation) const;
  [[nodiscard]] Transfer receive(const Tensor& values, int64_t peer, std::string_view operation) const;

  /// Returns every rank's host vector, in rank order. Their lengths may differ.
  std::vector<Tensor> gather(const Tensor& local, std::string_view operation) const;
  std::vector<std::string> gather(const std::string& local, std::string_view operation) const;

  /// Concatenates the ranks' host vectors on `root`.
  Tensor gather_to(const Tensor& local, int64_t root, std::string_view operation) const;

  /// All-reduces a few numbers on the host.
  template <typename T>
  std::vector<T> reduce(const std::vector<T>& local, std::string_view operation, Reduction reduction,
                        Timeout timeout = Timeout::limited) const {
    if (size_ == 1) return local;
    const Tensor values = to_tensor(local);
    all_reduce(values, operation, reduction, timeout).wait();
    return to_vector<T>(values);
  }

  /// The same for a fixed number of values, which the caller can unpack by name.
  template <typename T, size_t Count>
  std::array<T, Count> reduce(std::array<T, Count> values, std::string_view operation,
                              Reduction reduction) const {
    std::ranges::copy(reduce(std::vector<T>(values.begin(), values.end()), operation, reduction),
                      values.begin());
    return values;
  }

  /// Sums several tensors of one dtype in place, in one collective.
  void all_reduce_coalesced(const std::vector<Tensor>& tensors, std::string_view operation) const;

 private:
  class Backend;

  std::vector<int64_t> lengths_of(const Tensor& local, std::string_view operation) const;

  std::shared_ptr<const Backend> backend_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace burnish
