#pragma once

#include "burnish/core/archive.h"
#include "burnish/ops/adamw.h"
#include "burnish/sparse/clicks/options.h"

namespace burnish::sparse {

/// The dense part of a click model, with its AdamW. Every rank holds all of it. The logit is a sum:
///
///   lr       a linear term in the numbers, and each slot's first-order weight;
///   fm       those, and the dot product of each pair of slots' vectors;
///   dnn      a ReLU network over the vectors and the numbers;
///   deepfm   fm's terms, and a network that also sees the first-order weights;
///   dcnv2    a linear term in the outputs of the network and of full-rank cross layers beside it.
class ClickModel {
 public:
  ClickModel(const ClickOptions& options, at::Device device);

  /// From what the table pooled, [examples, columns], and `numbers` [examples, numerics], to [examples].
  /// Autograd leaves the gradient in `weights().grad()`.
  Tensor logits(const Tensor& pooled, const Tensor& numbers) const;

  /// All of them, as one vector.
  const Tensor& weights() const { return weights_; }

  /// Views of them. A layer's weight is [outputs, inputs].
  NamedTensors parameters() const;

  void update(const Tensor& gradient);

  void carry_weights(const Archive& archive) const;
  void carry_optimizer(const Archive& archive);

 private:
  struct Layer {
    std::string name;
    int64_t inputs;
    int64_t outputs;
  };

  Tensor by_slot(const Tensor& pooled) const;

  ClickOptions options_;
  ops::Backend backend_;
  std::vector<Layer> layers_;
  Tensor padding_;  ///< Where the widths differ, the column that each of a padded slot's values comes from.
  Tensor weights_;
  Tensor first_moment_;
  Tensor second_moment_;
  int64_t updates_ = 0;
};

}  // namespace burnish::sparse
