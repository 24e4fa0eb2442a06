#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "burnish/core/tensor.h"

namespace burnish {

class Watch;

/// Communication that is under way. It holds its tensors, which must not be changed until it has ended.
class Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void()> finish) : finish_(std::move(finish)) {}

  /// On a GPU it is the stream that waits. A failure names the rank at fault and the operation.
  void wait() {
    if (finish_) std::exchange(finish_, {})();
  }

 private:
  std::function<void()> finish_;
};

enum class Reduction { sum, least, most };

/// How long a collective may wait for a rank that is alive.
enum class Patience { timeout, endless };

/// Some ranks and their collectives, which all of them must start in one order. A default group is this
/// process alone. Tensors are contiguous. An `operation` is a literal that completes "while ...".
class Group {
 public:
  Group() = default;

  /// Of a process group that torch.distributed has opened.
  Group(const std::string& name, std::shared_ptr<Watch> watch);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

  /// In place. Every rank gets the same bits.
  [[nodiscard]] Transfer all_reduce(const Tensor& values, std::string_view operation,
                                    Reduction reduction = Reduction::sum,
                                    Patience patience = Patience::timeout) const;

  /// Fills `whole` [size * n], in which this rank's own n elements are already in their place.
  [[nodiscard]] Transfer all_gather(const Tensor& whole, std::string_view operation) const;

  /// Sums `whole` [size * n] over the ranks, and leaves this rank's n elements of the sum in their place.
  [[nodiscard]] Transfer reduce_scatter(const Tensor& whole, std::string_view operation) const;

  /// The counts are of rows, for each rank.
  [[nodiscard]] Transfer all_to_all(const Tensor& received, std::vector<int64_t> received_counts,
                                    const Tensor& sent, std::vector<int64_t> sent_counts,
                                    std::string_view operation) const;

  [[nodiscard]] Transfer broadcast(const Tensor& values, int64_t root, std::string_view operation) const;

  /// Messages between two ranks are matched by their order.
  [[nodiscard]] Transfer send(const Tensor& values, int64_t peer, std::string_view operation) const;
  [[nodiscard]] Transfer receive(const Tensor& values, int64_t peer, std::string_view operation) const;

  /// Every rank's host vector, of any length, in the ranks' order.
  std::vector<Tensor> gather(const Tensor& own, std::string_view operation) const;
  std::vector<std::string> gather(const std::string& own, std::string_view operation) const;

  /// The same, end to end, on `root` alone.
  Tensor gather_to(const Tensor& own, int64_t root, std::string_view operation) const;

  /// A few numbers, reduced on the host.
  template <typename T>
  std::vector<T> reduce(const std::vector<T>& own, std::string_view operation, Reduction reduction,
                        Patience patience = Patience::timeout) const {
    if (size_ == 1) return own;
    const Tensor values = to_tensor(own);
    all_reduce(values, operation, reduction, patience).wait();
    return to_vector<T>(values);
  }

 private:
  class Link;

  std::vector<int64_t> lengths_of(const Tensor& own, std::string_view operation) const;

  std::shared_ptr<const Link> link_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace burnish
