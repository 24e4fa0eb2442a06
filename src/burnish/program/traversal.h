#pragma once

#include "burnish/program/executor.h"

namespace burnish {

/// One micro-batch on its way through one model's blocks.
class Traversal {
 public:
  Traversal(const Pass& pass, int64_t micro_batch);

  /// Any action but a transfer.
  void perform(const Action& action);

  /// Gives up the hidden state or the gradient, for another rank, as one float32 tensor.
  Tensor hand_over(Cargo cargo);

  /// Takes one from another rank, as the input of `action`.
  void accept(const Action& action, const Tensor& cargo);

 private:
  void forward(Range blocks, Keep keep);
  void store(Range blocks);

  const Pass& pass_;
  int64_t micro_batch_;
  BlockContext context_;
  std::vector<Record> records_;
  Hidden hidden_;
  Tensor gradient_;
};

}  // namespace burnish
